"""`inferq runs`: follow bulk runs, and look at their results."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inferq.display import printable
from inferq.errors import InferqError
from inferq_ops.cli import common
from inferq_ops.cli.options import Json

if TYPE_CHECKING:
    from inferq.aio import AsyncClient
    from inferq.deployment import Deployment
    from inferq.jobstore.runs import Progress
    from inferq.runs.api import AsyncRun
    from inferq.runs.output.folder import Folder
    from inferq.runs.output.state import RunFile
    from inferq.storage.s3 import Storage

app = typer.Typer(help="Follow bulk runs, and look at their results.", no_args_is_help=True)

RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]


@app.command("list")
def list_runs(limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 20, as_json: Json = False) -> None:
    """List the latest runs."""

    found = common.ask(lambda q: q.deployment.runs.latest(limit))
    if as_json:
        return common.print_json([each.as_json() for each in found])
    rows = [(r.id, r.state, r.model, common.show_time(r.started_at), r.rows, r.done, r.failed, r.out) for r in found]
    return common.print_table(("ID", "STATE", "MODEL", "STARTED", "ROWS", "DONE", "FAILED", "OUTPUT"), rows)


@app.command()
def show(
    run: Annotated[str, typer.Argument(metavar="ID|OUT", help="The run's id, or its output.")], as_json: Json = False
) -> None:
    """Show how far a run has come, and why rows failed."""

    async def by_id(q: AsyncClient) -> None:
        progress = await q.deployment.runs.progress(run)
        _print(progress, await _figures(q.deployment, progress), as_json)

    async def by_output() -> None:
        from inferq.runs.output import inventory
        from inferq.runs.output.generations import Snapshot
        from inferq.runs.output.summary import summarise

        async with _opened(run) as (home, _):
            snapshot = await Snapshot.open(home)
            await snapshot.read(functools.partial(inventory.check, run=snapshot.run))
            _print(None, {home.where: await snapshot.read(summarise)}, as_json)

    common.ask(by_id) if re.fullmatch(r"[\w-]+", run) and not Path(run).is_dir() else common.run(by_output())


@app.command()
def wait(
    run: RunId,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    as_json: Json = False,
) -> None:
    """Wait for a run to end. Exit status 3 means that some rows failed."""

    raise typer.Exit(
        common.ask(
            lambda q: see_through(q.deployment, q.run(run), as_json, timeout), workers=True, private=False, many=True
        )
    )


@app.command()
def cancel(run: RunId, as_json: Json = False) -> None:
    """Stop a run. Its finished parts stay, and the command that began it resumes it."""

    async def cancelling(q: AsyncClient) -> tuple[bool, Progress]:
        return await q.run(run).cancel(), await q.run(run).progress()

    stopped, progress = common.ask(cancelling)
    if as_json:
        return common.print_json(progress.as_json())
    return common.out.print(f"Cancelled {run}." if stopped else f"Run {run} had already ended: {progress.state}.")


@app.command()
def report(
    out: Annotated[str, typer.Argument(metavar="OUT", help="The run's output: a folder or an s3:// prefix.")],
    to: Annotated[
        Path | None, typer.Option("--out", "-o", help="The page to write. Default: report.html, in OUT if it is local.")
    ] = None,
    allow_fetch: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="A private host or s3:// prefix to read thumbnails from.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page with a run's figures, and sample images beside their nearest neighbours."""
    from inferq_ops.report.gather import check_replaceable, write_report

    page = to or Path("" if out.startswith("s3://") else out, "report.html")
    if to is None:
        check_replaceable(page)

    async def writing() -> list[InferqError]:
        async with _opened(out) as (folder, storage):
            return await write_report(folder, storage, page, allow_fetch or ())

    missing = common.run(writing())
    if as_json:
        return common.print_json({"report": str(page), "images_missing": len(missing)})
    if missing:
        common.err.print(f"{len(missing)} of the images could not be shown. One: {missing[0]}")
    return common.out.print(f"Wrote {printable(str(page))}")


async def see_through(deployment: Deployment, run: AsyncRun, as_json: bool, timeout: float | None = None) -> int:
    """Shows a run until it ends, prints its summary, and answers the exit status."""

    from inferq_ops.cli import run_display

    display = asyncio.create_task(run_display.show(deployment, run.id, common.err))
    try:
        progress = await run.wait(timeout)
    finally:
        display.cancel()
        await asyncio.gather(display, return_exceptions=True)
    _print(progress, await _figures(deployment, progress), as_json)
    return 3 if progress.failed or progress.stale else 0


@contextlib.asynccontextmanager
async def _opened(out: str) -> AsyncIterator[tuple[Folder, Storage]]:
    """An output, and S3. A local output starts no stack."""
    from inferq.runs.output.folder import LocalFolder, S3Folder, locate
    from inferq.runs.output.load import own_storage
    from inferq_ops.cli import connection

    where = locate(out)
    if where.startswith("s3://"):
        async with connection.connected() as q:
            yield S3Folder(q.deployment.storage, where), q.deployment.storage
    else:
        with contextlib.closing(own_storage()) as storage:
            yield LocalFolder(where), storage


async def _figures(deployment: Deployment, progress: Progress) -> dict[str, RunFile]:
    """By output. None that is on another machine."""
    from inferq.runs.options import places
    from inferq.runs.output import generations
    from inferq.runs.output.folder import open_folder
    from inferq.runs.output.state import find_run
    from inferq.runs.output.summary import summarise

    found = {}
    for out in places(progress.out, progress.subfolders):
        folder = await generations.working(open_folder(out, lambda: deployment.storage), progress.id)
        if (run := await find_run(folder)) and run.id == progress.id:
            found[out] = await summarise(folder)
    return found


def _described(out: str, run: RunFile) -> dict[str, Any]:
    from inferq_ops.cli.run_summary import limit_of

    limit, shown = (
        limit_of(run),
        {"id", "state", "generation", "changes", "repeats", "causes", "stages", "precisions", "notes"},
    )
    figures = run.model_dump(mode="json", include=shown)
    return figures | {"model": run.ref, "out": out, **run.counts.model_dump(), "limit": limit and limit._asdict()}


def _print(progress: Progress | None, runs: dict[str, RunFile], as_json: bool) -> None:
    from inferq_ops.cli import run_display, run_summary

    if as_json:
        each = [_described(*pair) for pair in runs.items()]
        figures = {"runs": each} if progress and progress.subfolders else next(iter(each), {})
        return common.print_json(figures | (progress.as_json() if progress else {}))
    resumed, run = progress.resumed if progress else 0, next(iter(runs.values()), None)
    lines = [line for out, each in runs.items() for line in run_summary.lines(each, out, resumed)]
    if progress and (progress.state != "succeeded" or run is None):
        lines.insert(0, f"Run {progress.id}, {progress.state}: {run_display.describe(progress, None)}.")
        lines += [printable(progress.error.message)] if progress.error else []
    elif run and run.state != "succeeded":
        lines.insert(0, f"Run {printable(run.id)} is unfinished: it was last recorded as {run.state}.")
    elif progress and progress.finished_at and progress.done > progress.resumed:
        seconds = progress.finished_at - progress.started_at
        lines[0] += (
            f" in {run_summary.duration(seconds)} ({run_summary.rate((progress.done - progress.resumed) / seconds)})"
        )
    return common.out.print("\n".join(lines))
