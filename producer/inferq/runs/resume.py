"""Decides what an output already holds, and whether a call may add to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs import sharding
from inferq.runs.input.rows import CHUNK_BYTES
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output import failures
from inferq.runs.output.folder import EMBEDDINGS, METADATA, Folder
from inferq.runs.output.state import Finished, RunFile, find_run, finished_parts
from inferq.runs.sharding import Shard, Sharder
from inferq.specs import ModelSpec, Shape, split_ref
from inferq.submission.texts import prompt_for

Resolve = Callable[[str | None], Awaitable[ModelSpec]]


def refusal(folder: Folder, difference: str, *, or_update: bool = False) -> InferqError:
    remedy = (
        "add --update to bring it up to date, or choose another output"
        if or_update
        else "choose another output, or remove it"
    )
    return InferqError("conflict", f"{printable(folder.where, 300)} holds {difference}. Nothing was changed: {remedy}.")


async def binding_run(folder: Folder) -> RunFile | None:
    """An attempt that stopped before it had anything to show binds nobody."""
    run = await find_run(folder)
    return run if run and (run.input_digest or await finished_parts(folder)) else None


def inherited(options: Options, run: RunFile | None) -> Options:
    """What the call leaves unsaid about its input is as the run has it."""
    if run is None:
        return options
    names = ["key", "box_column"]
    if options.update and options.column is None and options.text_column is None:
        names += ["column", "text_column"]
    return options.but(**{name: getattr(run, name) for name in names if getattr(options, name) is None})


def input_fields(sources: Sources, options: Options) -> dict[str, Any]:
    return {
        "sources": sources.label,
        "manifest_folders": tuple(sources.manifest_folders),
        "key_column": sources.key_column,
        "box_column": sources.box_column,
        **options.model_dump(include={"column", "text_column", "key"}),
    }


def _answers(spec: ModelSpec, options: Options) -> dict[str, Any]:
    """Those of --top-k and --detect that the model can give."""
    return {
        "top_k": options.top_k if spec.classes_output else None,
        "detect": options.detect if spec.is_detector else None,
    }


def check_answers(runs: Sequence[RunFile], options: Options) -> None:
    refs = " and ".join(run.ref for run in runs)
    if options.top_k and not any(run.top_k for run in runs):
        raise InferqError("bad_input", f"--top-k needs an output with labels or called logits, unlike those of {refs}.")
    if options.detect is not None and all(run.detect is None for run in runs):
        raise InferqError("bad_input", f"--detect needs the outputs logits and pred_boxes, unlike those of {refs}.")


def _prompt(spec: ModelSpec, options: Options) -> str | None:
    if options.text_column is None:
        if spec.text and not spec.image:
            raise InferqError("bad_input", f"{spec.ref} takes text, not images. Name the texts with --text-column.")
        return None
    return prompt_for(spec.text_half(), options.prompt)


def new_run(run_id: str, sources: Sources, spec: ModelSpec, options: Options) -> RunFile:
    prompt = _prompt(spec, options)
    half = spec if prompt is None else spec.text_half()
    answers, embedding = _answers(spec, options), half.embedding
    output: str | None = None
    shape: Shape | None = (0,)  # for a model that only gives answers
    if options.output or not (spec.image and embedding) or embedding.output or {*answers.values()} == {None}:
        output = spec.image_output(options.output) if prompt is None else half.embedding_output(options.output)
        shape = half.embedding_shape(output)
    if not options.per_image and (shape is None or -1 in shape):
        raise InferqError(
            "bad_input", f"The embeddings of {spec.ref} vary in shape, so they cannot share a file. Use --per-image."
        )
    first, most = sharding.part_rows(half, shape)
    return RunFile(
        id=run_id,
        model=spec.name,
        version=spec.version,
        fingerprint=spec.fingerprint,
        output=output,
        prompt=prompt,
        per_image=options.per_image,
        shape=shape,
        first_part_rows=first,
        max_part_rows=most,
        chunk_bytes=CHUNK_BYTES,
        created=time.time(),
        **answers,
        **input_fields(sources, options),
    )


async def check_unused(folder: Folder) -> None:
    if await folder.names(EMBEDDINGS) or await folder.names(METADATA) or await finished_parts(folder):
        raise refusal(folder, f"files in {EMBEDDINGS}/ or {METADATA}/, but no run.json that says what they are")
    await failures.check_replaceable(folder, has_run=False)


async def same_model(folder: Folder, run: RunFile, options: Options, resolve: Resolve) -> ModelSpec:
    """The version that began the run, even if a newer one has been added since."""
    if (options.text_column is None) != (run.prompt is None):
        raise refusal(folder, f"a run of {run.noun}s")
    if (model := options.models[0]) not in (None, run.model, run.ref):
        asked = await resolve(model)
        if asked.name != run.model or (split_ref(model or "")[1] and asked.version != run.version):
            raise refusal(folder, f"a run of {run.ref}, not of {asked.ref}")
    try:
        spec = await resolve(run.ref)
    except InferqError as error:
        raise (
            refusal(folder, f"a run of {run.ref}, which this deployment lacks")
            if error.code == "unknown_model"
            else error
        ) from None
    if spec.fingerprint != run.fingerprint:
        raise refusal(folder, f"a run of another {run.ref}, with other weights, preprocessing or precision")
    if options.output not in (None, run.output):
        raise refusal(folder, f"a run of the model's output {run.output}")
    if not (options.update and options.prompt is None) and _prompt(spec, options) != run.prompt:
        raise refusal(folder, f"a run with the prompt {printable(run.prompt or '', 200)!r}")
    for name, value in _answers(spec, options).items():
        if value not in (None, own := getattr(run, name)):
            option = "--" + name.replace("_", "-")
            raise refusal(folder, f"a run made {f'without {option}' if own is None else f'with {option} {own}'}")
    if options.per_image != run.per_image and (options.per_image or not options.update):
        raise refusal(folder, f"a run made {'with' if run.per_image else 'without'} --per-image")
    return spec


def same_columns(folder: Folder, run: RunFile, sources: Sources) -> None:
    pairs = {"--key": (run.key_column, sources.key_column), "--box-column": (run.box_column, sources.box_column)}
    for option, (own, given) in pairs.items():
        if own != given:
            made = f"with {option} {printable(own, 80)}" if own else f"without {option}"
            raise refusal(folder, f"a run made {made}", or_update=True)


def check_shard(folder: Folder, run: RunFile, shard: Shard, finished: Mapping[int, Finished]) -> None:
    if shard.part in finished and not shard.matches(finished[shard.part]):
        last = shard.first + max(len(shard.entries), finished[shard.part].rows) - 1
        raise refusal(
            folder,
            f"a run of other input ({run.sources}): something in rows {shard.first:,} to {last:,} differs",
            or_update=True,
        )


async def check_input(
    folder: Folder, run: RunFile, sources: Sources, finished: Mapping[int, Finished]
) -> dict[int, int]:
    """Reads the input as far as the output has a record of it, and raises unless they agree.

    Answers the parts that must be written again, each with the number of its vectors that still hold.
    """
    shards, last = Sharder(sources.chunks(run.chunk_bytes), run, finished), max(finished, default=-1)
    outdated = {}
    while (run.input_digest or shards.parts <= last) and (shard := await asyncio.to_thread(shards.next)):
        check_shard(folder, run, shard, finished)
        if (own := finished.get(shard.part)) and shard.outdates(own, run):
            outdated[shard.part] = len(shard.unchanged_rows(own, run))
    if shards.parts <= last or run.input_digest not in (None, shards.digest):
        count = f"{run.counts.rows:,} rows" if run.counts.rows else "more rows"
        difference = "other rows" if run.counts.rows == shards.rows else f"{count}, and this input has {shards.rows:,}"
        raise refusal(folder, f"a run of other input ({run.sources}): it had {difference}", or_update=True)
    return outdated
