"""`inferq models`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inferq.display import printable, size
from inferq_ops.cli import common
from inferq_ops.cli.options import Json, read_tensors

if TYPE_CHECKING:
    from inferq.aio import AsyncClient
    from inferq.specs import ModelSpec

_LABELS_SHOWN = 20
app = typer.Typer(help="Add, inspect, download, alias and remove models.", no_args_is_help=True)

Precisions = StrEnum("Precisions", ["auto", "fp32", "fp16", "int8"])
Poolings = StrEnum("Poolings", ["cls", "mean", "none"])
Ref = Annotated[str, typer.Argument(help="A name, NAME:VERSION or an alias.", metavar="MODEL")]


def _embedding(spec: ModelSpec) -> str | None:
    from inferq.tensors import show_shape

    if not spec.embedding:
        return None
    if spec.embedding.output is None:
        return f"one of {', '.join(spec.embedding.shapes)}"
    return f"{spec.embedding.output} {show_shape(spec.embedding_shape())}"


def _text(spec: ModelSpec) -> str | None:
    if (text := (spec.tower or spec).text) is None:
        return None
    prompts = f"; prompts: {', '.join(text.prompts)}" if text.prompts else ""
    return f"{'reranks' if text.reranks else 'embeds'} up to {text.max_tokens:,} tokens{prompts}"


def _precision(spec: ModelSpec) -> str:
    return "auto" if spec.auto_precision else spec.precision


def _bytes(spec: ModelSpec) -> str:

    return size(sum(file.size for file in spec.files.values()))


def _describe(spec: ModelSpec) -> None:
    from inferq.tensors import show_shape

    agreed = spec.agreement
    lines = [
        ("model", f"{spec.ref} ({spec.platform}, {_precision(spec)}, {_bytes(spec)})"),
        *(
            (side, f"{each.name} {each.datatype} {show_shape(each.shape)}" + " (optional)" * each.optional)
            for side, tensors in (("input", spec.inputs), ("output", spec.outputs))
            for each in tensors
        ),
        ("embedding", _embedding(spec)),
        ("text", _text(spec)),
        ("max batch", spec.max_batch or "not batched"),
        ("steps", ", ".join(step.model for step in spec.steps)),
        ("agreement", agreed and f"cosine to fp32: mean {agreed.mean:.4f}, lowest {agreed.lowest:.4f}"),
        ("pool", spec.pool),
        ("fingerprint", spec.fingerprint),
        ("added", common.show_time(spec.created)),
    ]
    for label, value in lines:
        if value:
            common.out.print(f"{label:12} {printable(str(value))}")


@app.command()
def add(
    name: str,
    source: Annotated[str, typer.Argument(help="hf:REPO, an .onnx or PyTorch file, a folder, or a .tar.gz.")],
    version: Annotated[int | None, typer.Option(min=1, help="By default, the next free one.")] = None,
    preprocess: Annotated[Path | None, typer.Option(help="A preprocessor_config.json, for an image model.")] = None,
    precision: Annotated[
        Precisions | None, typer.Option(help="By default auto if inferq builds the graph, and else the file's own.")
    ] = None,
    samples: Annotated[Path | None, typer.Option(help="Pictures, .txt lines or .npz inputs for the trial run.")] = None,
    max_batch: Annotated[int | None, typer.Option(min=0, help="Join jobs along the first axis, up to this.")] = None,
    embedding_output: Annotated[str | None, typer.Option(help="The output that is the embedding.")] = None,
    pooling: Annotated[Poolings | None, typer.Option(help="How an output of tokens becomes one vector.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale embeddings to length 1.")] = False,
    pool: Annotated[str | None, typer.Option(help="The pool of workers that serves it.")] = None,
    trust_pickle: Annotated[bool, typer.Option("--trust-pickle", help="Load a pickle, which runs its code.")] = False,
    example_input: Annotated[list[str] | None, typer.Option(help="NAME=FILE.npy, to convert a PyTorch file.")] = None,
    as_json: Json = False,
) -> None:
    """Upload a model. A worker checks it and makes a trial run before the version exists."""

    choices: dict[str, Any] = {"precision": precision and precision.value, "pooling": pooling and pooling.value}
    examples = read_tensors(example_input) if example_input else None

    async def call(q: AsyncClient) -> list[ModelSpec]:
        job = await q.models.upload(
            name,
            source,
            version=version,
            preprocess=preprocess,
            samples=samples,
            max_batch=max_batch,
            embedding_output=embedding_output,
            normalize=normalize or None,
            pool=pool,
            trust_pickle=trust_pickle,
            example_inputs=examples,
            **choices,
        )
        return [await q.models.get(ref) for ref in (await common.waited(job, "Checking the model...")).models]

    specs = common.ask(call, workers=True, gpus=False)
    if as_json:
        return common.print_json(specs[0].model_dump(mode="json") | {"models": [spec.ref for spec in specs]})
    common.out.print(f"Added {', '.join(spec.ref for spec in specs)}.")
    _describe(specs[0])


@app.command("list")
def list_models(as_json: Json = False) -> None:
    """List every version of every model, with its aliases."""

    specs, aliases = common.ask(lambda q: q.deployment.catalog.contents())
    newest = {spec.name: spec.ref for spec in specs}
    named = [(spec, [name for name, to in aliases.items() if newest.get(to, to) == spec.ref]) for spec in specs]
    if as_json:
        return common.print_json([spec.model_dump(mode="json") | {"aliases": names} for spec, names in named])
    if not specs:
        return common.out.print("There are no models yet. Add one with `inferq models add NAME SOURCE`.")
    common.print_table(
        ("MODEL", "PRECISION", "SIZE", "EMBEDDING", "ADDED", "ALIASES"),
        [(s.ref, _precision(s), _bytes(s), _embedding(s), common.show_time(s.created), ", ".join(n)) for s, n in named],
    )


@app.command()
def show(model: Ref, as_json: Json = False) -> None:
    """Show a model's inputs, outputs and settings."""

    async def call(q: AsyncClient) -> tuple[ModelSpec, dict[str, list[str]]]:
        return (spec := await q.models.get(model)), await q.models.labels(spec.ref)

    spec, labels = common.ask(call)
    if as_json:
        return common.print_json(spec.model_dump(mode="json") | {"labels": labels})
    _describe(spec)
    for output, names in labels.items():
        more = f" and {len(names) - _LABELS_SHOWN:,} more, which --json lists" if names[_LABELS_SHOWN:] else ""
        common.out.print(
            f"{'labels':12} {printable(output)}: {printable('; '.join(names[:_LABELS_SHOWN]), 2000)}{more}"
        )
    return None


@app.command()
def get(
    model: Ref,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write in.")] = Path(),
    extract: Annotated[bool, typer.Option("--extract", help="Write the folder NAME, not an archive of it.")] = False,
) -> None:
    """Download a version as NAME.tar.gz, which uploads again unchanged."""

    common.out.print(f"Wrote {common.ask(lambda q: q.models.download(model, out, extract=extract))}.")


@app.command()
def alias(name: str, model: Ref) -> None:
    """Make NAME mean MODEL for jobs submitted from now on. This is also how to roll back."""

    async def call(q: AsyncClient) -> ModelSpec:
        await q.models.alias(name, model)
        return await q.models.get(name)

    common.out.print(f"{name} now means {common.ask(call).ref}.")


@app.command()
def remove(model: Ref) -> None:
    """Remove an alias, NAME:VERSION, or all versions of NAME. Their embeddings stay."""

    common.ask(lambda q: q.models.remove(model))
    common.out.print(f"Removed {model}.")
