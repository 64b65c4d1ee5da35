"""`inferq status`."""

import asyncio
import dataclasses
import socket
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inferq.display import printable, size
from inferq_ops.cli import common
from inferq_ops.cli.options import Json

if TYPE_CHECKING:
    from inferq.aio import AsyncClient
    from inferq.deployment import Deployment


async def _gather(deployment: Deployment) -> dict[str, Any]:

    from inferq_ops import obstacles

    workers = await deployment.leases.workers()
    return {
        "queue": dataclasses.asdict(await deployment.jobs.counts()),
        "workers": [
            worker.model_dump(mode="json", exclude={"counts", "custom_metrics", "home", "output_allow"})
            for worker in workers
        ],
        "runs": [run.as_json() for run in await deployment.runs.latest(20)],
        "obstacles": await obstacles.find(deployment),
    }


def _print(state: dict[str, Any]) -> None:

    queue, say = state["queue"], common.out.print
    oldest = f", the oldest for {queue['oldest_seconds']:.0f} s" if queue["open_jobs"] else ""
    ended = ", ".join(f"{count:,} {name}" for name, count in queue["ended"].items())
    say(f"Jobs: {queue['open_jobs']:,} queued or running{oldest}; {ended}.")
    say("Messages waiting: " + ", ".join(f"{count:,} in {pool}" for pool, count in queue["messages"].items()) + ".")
    say(
        f"Redis: {size(queue['redis_bytes'])}"
        + (f" of {size(queue['redis_limit'])}.\n" if queue["redis_limit"] else ".\n")
    )
    if not state["workers"]:
        say("No worker is running.")
    else:
        common.print_table(
            ("WORKER", "HEALTH", "DEVICE", "CORES", "POOLS", "ITEMS/S", "BUSY", "MEMORY", "MODELS"),
            [
                (
                    *(each["name"], each["health"], each["device"], each["cores"], ",".join(each["pools"])),
                    *(f"{each['per_second']:.1f}", f"{each['busy']:.0%}", size(each["memory_bytes"])),
                    ", ".join(each["models"]),
                )
                for each in state["workers"]
            ],
        )
    if state["runs"]:
        say()
        columns = ("id", "state", "model", "embedded", "failed", "rows", "out")
        common.print_table(
            [name.upper() for name in columns], [[run[name] for name in columns] for run in state["runs"]]
        )
    problems = [
        f"{each['name']} is {each['health']}: {each['problem']}" for each in state["workers"] if each["problem"]
    ]
    problems += sorted({note for each in state["workers"] for note in each["notes"]})
    problems += [f"Run {run['id']} waits: {run['note']}" for run in state["runs"] if run["note"]]
    if lines := [*state["obstacles"], *problems]:
        say("\n" + "\n".join(map(printable, lines)))


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every two seconds.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 unless this host has workers, all healthy, and work can move.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the queue, the workers and the runs."""

    async def call(q: AsyncClient) -> dict[str, Any]:
        while True:
            state = await _gather(q.deployment)
            if watch and not as_json:
                common.out.clear()
            common.print_json(state) if as_json else _print(state)
            if not watch:
                return state
            await asyncio.sleep(2)

    state = common.ask(call)
    here = {each["health"] for each in state["workers"] if each["name"].endswith(f"@{socket.gethostname()}")}
    raise typer.Exit(check and (here != {"ok"} or bool(state["obstacles"])))


def doctor(as_json: Json = False) -> None:
    """Check Redis, S3, this machine and one real job. Exits 1 if a check fails."""
    from inferq_ops import doctor
    from inferq_ops.cli import connection

    async def call(q: AsyncClient) -> list[doctor.Finding]:
        findings = []
        async for finding in doctor.examine(q):
            findings.append(finding)
            if not as_json:
                remedy = f"\n{'':31}{finding.remedy}" if finding.remedy else ""
                common.out.print(f"{finding.status:7} {finding.check:22} {finding.detail}{remedy}")
        return findings

    findings = common.ask(call, workers=not connection.is_standing(), gpus=False)
    if as_json:
        common.print_json([vars(finding) for finding in findings])
    raise typer.Exit(any(finding.status == "failed" for finding in findings))
