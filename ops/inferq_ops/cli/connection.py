"""Reaches a stack, or starts one for as long as a command runs."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from inferq.errors import InferqError
from inferq.host.home import up_notice
from inferq.policy import Policy
from inferq.settings import DEFAULT_POOL, PRIVATE_POOL, Settings
from inferq.specs import DEFAULT_MODEL, DEFAULT_SOURCES, ModelSpec
from inferq_ops.cli.common import err, waited
from inferq_ops.stack import LocalStack
from inferq_ops.stack.health import Health
from inferq_ops.stack.local import Workers
from inferq_worker.host import assignments

if TYPE_CHECKING:
    from inferq.aio import AsyncClient


def is_standing(settings: Settings | None = None) -> bool:
    """Whether there is a deployment, or an `inferq up`, that outlasts this command."""
    settings = settings or Settings.load()
    return bool(settings.redis_url) or up_notice(settings.home).is_held()


@contextlib.asynccontextmanager
async def connected(
    *,
    workers: bool = False,
    allow_fetch: Sequence[str] = (),
    allow_output: Sequence[str] = (),
    private: bool = True,
    gpus: bool = True,
    many: bool = False,
) -> AsyncIterator[AsyncClient]:
    """A client of the deployment, of the stack that `inferq up` runs, or of one that lasts as long as the block.

    Workers started here may read what this command was given, so they take only its work, from a private pool.
    With `private=False` they take the jobs that wait in the home instead. Unless there are `many` jobs or rows, one
    process is enough.
    """
    settings = Settings.load()
    Policy([*settings.fetch_allow, *allow_fetch])
    stack, own = LocalStack(settings), None
    with contextlib.closing(stack), contextlib.ExitStack() as exits:
        standing = is_standing(settings)
        if not settings.redis_url:
            stack.join()
            if workers and not standing:
                own = _start_workers(stack, allow_fetch, allow_output, private, gpus, None if many else 1)
        from inferq.aio import AsyncClient  # While the services and the workers start.

        if not settings.redis_url:
            stack.services.wait_until_ready()
            if standing:
                stack.close()
            exits.callback(asyncio.create_task(_report(stack.services.health)).cancel)
        async with AsyncClient(stack.settings) as client, _minding(client, own, workers):
            yield client


async def _report(health: Health) -> None:
    while True:
        health.report()
        await asyncio.sleep(1)


def _start_workers(
    stack: LocalStack, fetch: Sequence[str], output: Sequence[str], private: bool, gpus: bool, count: int | None
) -> Workers:
    pool, given = PRIVATE_POOL + os.urandom(6).hex() if private else None, stack.settings
    changes = {"fetch_allow": (*given.fetch_allow, *fetch), "output_allow": (*given.output_allow, *output)}
    stack.settings = given.model_copy(update={**changes, "pool": pool, "grace_seconds": 0})
    return stack.start_workers(assignments.plan(count, [pool or DEFAULT_POOL], assignments.Choice(cpu=not gpus)))


@contextlib.asynccontextmanager
async def _minding(client: AsyncClient, own: Workers | None, needed: bool) -> AsyncIterator[None]:
    """Ends the block if the command's own workers cannot work, and says so if it waits for others in vain."""
    command = asyncio.current_task()
    assert command

    async def mind() -> str | None:
        """Answers why the block was ended."""
        said, unhealthy_checks = None, 0
        for turn in itertools.count(1):
            await asyncio.sleep(0.1)
            if own and own.ended.done():
                command.cancel()
                return f"{own.ended.exception()} (see {client.settings.home / 'logs' / 'worker.log'})"
            if turn % 30:
                continue
            with contextlib.suppress(InferqError):
                workers = [
                    each for each in await client.workers() if not own or client.settings.pool in (None, *each.pools)
                ]
                stuck = bool(workers) and all(each.health == "unhealthy" for each in workers)
                unhealthy_checks = unhealthy_checks + 1 if stuck else 0
                if own and unhealthy_checks == 3:
                    command.cancel()
                    return workers[0].problem
                if not workers and not own and not said:
                    err.print(said := "No worker is running, so this waits. Start one with `inferq worker`.")
        return None

    minder = asyncio.create_task(mind()) if needed else None
    try:
        yield
    except asyncio.CancelledError:
        if minder and minder.done():
            raise InferqError("unavailable", str(minder.result())) from None
        raise
    finally:
        if minder:
            minder.cancel()


async def ensure_model(client: AsyncClient, ref: str | None) -> ModelSpec:
    """Resolves `ref`. A default model is downloaded here on its first use, where its progress can be seen."""
    deployment, ref = client.deployment, ref or DEFAULT_MODEL
    if await deployment.catalog.find(ref) is None and (name := await deployment.awaited_default(ref)):
        err.print(f"Adding the default model {name} from {DEFAULT_SOURCES[name]}, once.")
        try:
            await waited(await client.models.upload(name, DEFAULT_SOURCES[name], version=1), "Building it...")
        except InferqError as error:
            if error.code != "conflict":
                raise
        return await deployment.added_default(name)
    return await deployment.catalog.resolve(ref)
