"""`inferq embed`: one image as a job, or any number of images or texts as a bulk run."""

import asyncio
import functools
import importlib
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from inferq.display import no_such_source, printable
from inferq.errors import InferqError
from inferq.host.home import write_whole
from inferq.locations import is_data_uri, is_remote
from inferq.policy import file_rule, path_of
from inferq_ops.cli import common
from inferq_ops.cli.options import Json
from inferq_ops.cli.runs import see_through

_MOST_TARS = 256


def embed(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="Images, URLs, folders, s3:// prefixes, tars, zips or manifests (text, CSV, TSV, JSON, xlsx, "
            "Parquet). - reads a manifest from standard input.",
        ),
    ],
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="OUT", help="A folder or an s3:// prefix, or x.npy for one image.")
    ],
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="NAME or NAME:VERSION. Default: dinov2-small, or all-MiniLM-L6-v2 for text. "
            "With several, each has its run in OUT/NAME.",
        ),
    ] = None,
    allow_fetch: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="A private host, range or prefix that this command's own workers may read."),
    ] = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The manifest's column of images.")] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="That of text files which are not UTF-8, such as cp1252.")
    ] = None,
    text_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Embed this column's texts, not images.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="One of the model's prompts, or a text to put before each.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="The column by which updates match rows.")] = None,
    update: Annotated[bool, typer.Option("--update", help="Bring the run in OUT up to date with this input.")] = False,
    trust_urls: Annotated[
        bool, typer.Option("--trust-urls", help="In an update, do not ask whether a known URL has changed.")
    ] = False,
    allow_shrink: Annotated[
        bool, typer.Option("--allow-shrink", help="Let an update drop over half of the rows.")
    ] = False,
    top_k: Annotated[
        int | None, typer.Option(metavar="N", help="Write a classifier's N best labels and scores.")
    ] = None,
    detect: Annotated[
        float | None, typer.Option(metavar="SCORE", help="Write what a detector finds with at least this score.")
    ] = None,
    box_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Embed this column's box: left, top, right, bottom.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the run is queued.")] = False,
    per_image: Annotated[bool, typer.Option("--per-image", help="Write one .npy file for each image.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try the rows that failed in OUT again.")
    ] = False,
    embedding_output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's output to use, if it has several.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Embed images or texts. The same command again resumes a run that was cut short."""
    from inferq_ops.cli import connection

    single, model = out.lower().endswith(".npy"), models[0] if models else None
    chosen = {"column": column, "text_column": text_column, "prompt": prompt, "per_image": per_image, "key": key}
    chosen |= {"retry_failed": retry_failed, "update": update, "trust_urls": trust_urls, "allow_shrink": allow_shrink}
    for_runs: dict[str, Any] = chosen | {
        "encoding": encoding,
        "top_k": top_k,
        "detect": detect,
        "box_column": box_column,
    }
    if single and (sources[1:] or (models or [])[1:] or out.startswith("s3://") or detach or any(for_runs.values())):
        raise typer.BadParameter(
            "a .npy output is a local file for one image. For a run, name a folder or an s3:// prefix."
        )
    if detach and not (out.startswith("s3://") and connection.is_standing()):
        raise typer.BadParameter(
            "--detach needs a stack that outlives this command (`inferq up`, or INFERQ_REDIS_URL) and an s3:// output."
        )
    for source in sources:
        if _is_path(source) and not os.path.exists(source):  # noqa: PTH110
            raise InferqError("bad_input", no_such_source(source))
    rules = [*(allow_fetch or ()), *_named(sources)]
    if single:
        return common.run(_one(sources[0], Path(out), model, embedding_output, rules, as_json))

    async def bulk() -> int:

        from inferq.runs import api
        from inferq.runs.options import Options

        options = Options(model=models, output=embedding_output, **for_runs)
        loading = asyncio.create_task(asyncio.to_thread(importlib.import_module, "inferq.runs.driver"))
        outputs = [out] if out.startswith("s3://") else []
        async with connection.connected(workers=not detach, allow_fetch=rules, allow_output=outputs, many=True) as q:
            await loading
            resolve = functools.partial(connection.ensure_model, q)
            run = await api.begin(lambda: q.deployment, sources, out, options, resolve=resolve)
            try:
                if not detach:
                    return await see_through(q.deployment, run, as_json)
                await run.queue(throttle=False)
            except asyncio.CancelledError:
                await run.interrupt()
                common.err.print("Stopped. The same command again resumes the run.")
                raise
            progress = await run.progress()
        if as_json:
            common.print_json(progress.as_json())
        else:
            from inferq_ops.cli.run_summary import counted

            common.out.print(run.id)
            common.err.print(f"Queued {counted(progress.rows, 'row')}. Follow the run with: inferq runs wait {run.id}")
        return 0

    raise typer.Exit(common.run(bulk()))


def _is_path(source: str) -> bool:
    return source != "-" and "://" not in source and not is_data_uri(source)


def _named(sources: list[str]) -> list[str]:
    """Fetch rules for what the command line names. A manifest in S3 stands for the folder that it lies in."""

    local = [Path(each) for each in sources if _is_path(each)]
    # Other files are staged in packs: a shell pattern may name more of them than a variable can hold.
    tars = [path for path in local if path.suffix.lower() == ".tar"][:_MOST_TARS]
    rules = [file_rule(path) for path in (*filter(Path.is_dir, local), *tars)]
    for source in sources:
        if source.startswith("s3://"):
            folder, _, name = source.rpartition("/")
            rules.append(folder if "." in name and folder != "s3:/" else source)
    return [rule for rule in dict.fromkeys(rules) if "," not in rule]


async def _one(source: str, out: Path, model: str | None, output: str | None, rules: list[str], as_json: bool) -> None:
    from inferq.tensors import to_npy
    from inferq_ops.cli import connection

    path = path_of(source) if source.startswith("file://") else Path(source)
    many = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet", ".gz", ".tar", ".zip")
    if not is_data_uri(source) and (source == "-" or path.is_dir() or path.suffix.lower() in many):
        raise typer.BadParameter(f"{printable(str(out))} can hold one image. For many, name a folder as the output.")
    async with connection.connected(workers=True, allow_fetch=rules) as q:
        spec = await connection.ensure_model(q, model)
        job = await q.embed(source if is_remote(source) else path, model=spec.ref, output=output)
        vector = await job.result()
    try:
        write_whole(out, to_npy(vector))
    except OSError as error:
        raise InferqError("bad_input", f"{printable(str(out))} cannot be written: {error.strerror}.") from None
    if as_json:
        return common.print_json({"out": str(out), "model": spec.ref, "shape": vector.shape})
    return common.out.print(f"Wrote {printable(str(out))}: {vector.dtype} {list(vector.shape)} from {spec.ref}")
