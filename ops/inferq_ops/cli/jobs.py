"""`inferq jobs`."""

import asyncio
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from inferq.errors import InferqError
from inferq_ops.cli import common
from inferq_ops.cli.options import Json

if TYPE_CHECKING:
    from inferq.aio import AsyncClient
    from inferq.records import JobStatus, State

app = typer.Typer(help="List, follow, cancel, retry and purge jobs.", no_args_is_help=True)

States = StrEnum("States", ["queued", "running", "succeeded", "failed", "cancelled"])
Ended = StrEnum("Ended", ["succeeded", "failed", "cancelled"])
Ids = Annotated[list[str], typer.Argument(help="Job ids.", metavar="ID...")]


def _print(statuses: list[JobStatus], as_json: bool) -> None:

    if as_json:
        return common.print_json([status.as_json() for status in statuses])
    rows = [
        (
            *(each.id, each.state, each.kind, each.model, common.show_time(each.submitted_at)),
            f"{each.error.code}: {each.error}" if each.error else each.note or each.uri or each.source,
        )
        for each in statuses
    ]
    return common.print_table(("ID", "STATE", "KIND", "MODEL", "SUBMITTED", "DETAIL"), rows)


@app.command("list")
def list_jobs(
    state: Annotated[States | None, typer.Option(help="Only jobs in this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 100,
    as_json: Json = False,
) -> None:
    """List the newest jobs."""

    _print(common.ask(lambda q: q.jobs(cast("State | None", state and state.value), limit)), as_json)


@app.command()
def show(job_id: Annotated[str, typer.Argument(metavar="ID")], as_json: Json = False) -> None:
    """Show all that is known of a job."""

    status = common.ask(lambda q: q.job(job_id).status())
    if as_json:
        return common.print_json(status.as_json())
    fields: dict[str, Any] = vars(status) | {
        "error": status.error and f"{status.error.code}: {status.error}",
        "timings": ", ".join(f"{stage} {seconds * 1000:.1f} ms" for stage, seconds in status.timings.items()),
        **{name: common.show_time(value) for name, value in vars(status).items() if name.endswith("_at")},
    }
    for name, value in fields.items():
        if value:
            common.out.print(f"{name:13} {value}")


@app.command()
def wait(
    ids: Ids,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    as_json: Json = False,
) -> None:
    """Wait until jobs have ended. Exits 1 if none succeeded, and 3 if only some did."""

    statuses = common.ask(
        lambda q: asyncio.gather(*(q.job(each).wait(timeout) for each in ids)), workers=True, private=False, many=True
    )
    if as_json and len(ids) == 1:
        common.print_json(statuses[0].as_json())
    else:
        _print(statuses, as_json)
    succeeded = sum(status.state == "succeeded" for status in statuses)
    raise typer.Exit(0 if succeeded == len(ids) else 3 if succeeded else 1)


@app.command()
def cancel(ids: Ids, as_json: Json = False) -> None:
    """Cancel jobs. Exits 1 if one had already ended otherwise."""

    async def call(q: AsyncClient) -> list[JobStatus]:
        jobs = [q.job(each) for each in ids]
        for job in jobs:
            await job.cancel()
        return [await job.status() for job in jobs]

    statuses = common.ask(call)
    _print(statuses, as_json)
    raise typer.Exit(any(status.state != "cancelled" for status in statuses))


@app.command()
def retry(
    ids: Annotated[list[str] | None, typer.Argument(help="Ids of failed jobs.", metavar="[ID]...")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Retry every failed job, and forget the old ones.")] = False,
    as_json: Json = False,
) -> None:
    """Submit failed jobs again. Each gets a new id."""

    if bool(ids) == failed:
        raise typer.BadParameter("Give either job ids or --failed.")

    retried: dict[str, str] = {}

    async def call(q: AsyncClient) -> int:
        chosen = ids or [status.id for status in await q.jobs("failed", 1 << 40)]
        for old in chosen:
            try:
                retried[old] = (await q.job(old).retry()).id
            except InferqError as error:
                common.err.print(f"inferq: {error}")
            if failed and old in retried:
                await q.job(old).forget()
        return len(set(chosen)) - len(retried)

    refused = common.ask(call)
    if as_json:
        common.print_json([{"id": new, "retry_of": old} for old, new in retried.items()])
    elif retried:
        common.print_table(("ID", "RETRY OF"), [(new, old) for old, new in retried.items()])
    raise typer.Exit(0 if not refused else 3 if retried else 1)


@app.command()
def purge(
    state: Annotated[list[Ended] | None, typer.Option(help="Only jobs in this state. May be repeated.")] = None,
    older_than: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Only jobs that ended so long ago.")] = 0,
    as_json: Json = False,
) -> None:
    """Drop the records of finished jobs, and their tensor outputs, to free Redis. Embeddings in S3 stay."""

    async def call(q: AsyncClient) -> dict[str, int]:
        purge = q.deployment.jobs.purge
        return {
            each.value: await purge(cast("State", each.value), older_than) for each in dict.fromkeys(state or Ended)
        }

    counts = common.ask(call)
    if as_json:
        return common.print_json(counts)
    return common.out.print(f"Purged {', '.join(f'{count:,} {name}' for name, count in counts.items())}.")
