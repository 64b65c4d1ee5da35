"""Bulk runs, as callers see them. The machinery behind them, and pyarrow with it, is imported on first use."""

from __future__ import annotations  # or inspect.signature fails on the names that only type checkers import

import asyncio
import importlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from inferq.concurrency.portal import blocking
from inferq.deployment import Connect
from inferq.errors import InferqError, JobFailed, WaitTimeout
from inferq.jobstore.runs import Progress
from inferq.runs.options import Options
from inferq.runs.output.folder import locate

if TYPE_CHECKING:
    from inferq.runs.driver import RunDriver
    from inferq.runs.resume import Resolve


class Table(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Source = str | os.PathLike[str]
Sources = Source | Table | Iterable[Any]
"""One source, several, or rows."""


class AsyncRun:
    """A handle on a bulk run. Any process can make one from the id."""

    def __init__(self, connect: Connect, id: str, driver: RunDriver | None = None) -> None:
        self.id = id
        self._connect = connect
        self._driver = driver

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    async def progress(self) -> Progress:
        return await self._connect().runs.progress(self.id)

    async def wait(self, timeout: float | None = None) -> Progress:
        """Waits for the end, and meanwhile copies parts to a local output.

        Failed rows are counted in the result. JobFailed means that the run as a whole did not finish.
        """
        try:
            async with asyncio.timeout(timeout) as limit:
                return _unless_stopped(await (await self._driving()).follow(to_end=True))
        except TimeoutError:
            if not limit.expired():
                raise
            raise WaitTimeout("timeout", f"Run {self.id} has not ended after {timeout:g} s. It goes on.") from None

    async def cancel(self) -> bool:
        """Stops the run and keeps its finished parts. Answers False if it had ended already."""
        return await (await self._driving()).stop("cancelled")

    async def queue(self, *, throttle: bool = True) -> None:
        """For a run from `begin`: returns once all of it is queued."""
        _unless_stopped(await (await self._driving()).follow(to_end=False, throttle=throttle))

    async def interrupt(self) -> None:
        """For a run from `begin`: stops this attempt, unless another has taken its place."""
        await (await self._driving()).stop("interrupted")

    async def _driving(self) -> RunDriver:
        deployment = self._connect()
        if self._driver is None or self._driver.deployment is not deployment:
            self._driver = await (await _machinery()).join(deployment, self.id)
        return self._driver


class Run:
    """The blocking twin of AsyncRun."""

    def __init__(self, aio: AsyncRun) -> None:
        self._aio = aio
        self.id = aio.id

    def __repr__(self) -> str:
        return repr(self._aio)

    progress = blocking(AsyncRun.progress)
    wait = blocking(AsyncRun.wait)
    cancel = blocking(AsyncRun.cancel)


async def begin(
    connect: Connect,
    sources: Sources,
    out: Source,
    options: Options,
    *,
    read_local: bool = True,
    resolve: Resolve | None = None,
) -> AsyncRun:
    """Checks the call and opens the run. Nothing is queued until its `queue` or `wait`, which must follow at once."""
    if not read_local and not os.fspath(out).startswith("s3://"):
        raise InferqError("forbidden", "The output must be an s3:// prefix.")
    deployment = connect()
    begin = (await _machinery()).begin
    driver = await begin(deployment, sources, locate(out), read_local, options, resolve or deployment.model)
    return AsyncRun(connect, driver.run, driver)


async def _machinery() -> type[RunDriver]:
    module = await asyncio.to_thread(importlib.import_module, "inferq.runs.driver")
    found: type[RunDriver] = module.RunDriver
    return found


def _unless_stopped(progress: Progress) -> Progress:
    if progress.error:
        raise JobFailed(progress.error.code, progress.error.message)
    if progress.state not in ("running", "succeeded"):
        raise JobFailed(
            "cancelled" if progress.state == "cancelled" else "unavailable",
            f"Run {progress.id} was {progress.state} after {progress.done:,} rows. The same call again resumes it.",
        )
    return progress
