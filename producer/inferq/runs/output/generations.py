"""Replaces an output's state by that of an update, so that readers see one or the other whole.

An update is a run of its own, in a hidden folder. From the moment that it has succeeded, readers go there. Its files
are then copied over the old ones, and only after that is it removed.
"""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Self

from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore.runs import RunState
from inferq.runs.output import summary
from inferq.runs.output.folder import (
    EMBEDDINGS,
    FAILURES,
    MARKERS,
    METADATA,
    REMOVED,
    RUN_FILE,
    STALE_FILE,
    UPDATE,
    Folder,
    part_of,
    row_of,
)
from inferq.runs.output.state import RunFile, find_run, read_run

_MARKER = re.compile(rf"{re.escape(MARKERS)}/\d+(\.json|-\w+\.journal)")
_FILES_AT_ONCE = 32


class Replaced(InferqError):
    """An update finished while the output was being read."""


class Snapshot:
    """The state that an output had when it was opened. `folder` is where that lies now."""

    def __init__(self, home: Folder, folder: Folder, run: RunFile) -> None:
        self._home = home
        self.folder = folder
        self.run = run

    @classmethod
    async def open(cls, home: Folder) -> Self:
        update = await find_run(folder := home.sub(UPDATE))
        return (
            cls(home, folder, update)
            if update and update.state == "succeeded"
            else cls(home, home, await read_run(home))
        )

    async def read[T](self, action: Callable[[Folder], Awaitable[T]]) -> T:
        """What `action` finds, or raises, if the state was the same throughout."""
        while True:
            try:
                result = await action(self.folder)
            except InferqError:
                if await self._has_stayed():
                    raise
            else:
                if await self._has_stayed():
                    return result

    async def _has_stayed(self) -> bool:
        now, before = await self.open(self._home), self.folder
        if now.run.created != self.run.created:
            raise Replaced("conflict", f"{printable(self._home.where, 300)} was updated meanwhile. Read it again.")
        self.folder = now.folder
        return now.folder.where == before.where


async def working(home: Folder, run_id: str) -> Folder:
    """Where this run writes."""
    update = await find_run(folder := home.sub(UPDATE))
    return folder if update and update.id == run_id else home


async def close(home: Folder, run_id: str, state: RunState) -> RunFile:
    """Writes the run's closing files, and puts an update that has succeeded in place. It can be repeated."""
    folder = await working(home, run_id)
    run = await read_run(folder)
    if run.state != "succeeded":
        run = await summary.close(folder, state)
    await put_in_place(home)
    return run


async def put_in_place(home: Folder) -> None:
    """Does nothing unless an update has succeeded."""
    run = await find_run(update := home.sub(UPDATE))
    if run is None or run.state != "succeeded":
        return
    new = await _files(update)
    if await find_run(update) != run:
        return  # Another process has done it meanwhile, so the list may lack files.
    await _each(lambda name: home.copy(f"{UPDATE}/{name}", name), new)
    await _each(home.delete, {name for name in await _files(home) if not name.startswith(REMOVED)} - {*new})
    await home.copy(f"{UPDATE}/{RUN_FILE}", RUN_FILE)
    await discard(home)


async def discard(home: Folder) -> None:
    await home.delete(f"{UPDATE}/{RUN_FILE}")
    await home.delete_folder(UPDATE)


async def _files(folder: Folder) -> list[str]:
    """Those that a run writes, other than run.json."""
    found = [f"{sub}/{name}" for sub in (EMBEDDINGS, METADATA, MARKERS, REMOVED) for name in await folder.names(sub)]
    own = [
        name
        for name in found
        if part_of(name) is not None or row_of(name) is not None or _MARKER.fullmatch(name) or name.startswith(REMOVED)
    ]
    return own + [name for name in (FAILURES, STALE_FILE) if await folder.start(name, 1) is not None]


async def _each(action: Callable[[str], Awaitable[None]], names: Iterable[str]) -> None:
    waiting = iter(names)
    while some := list(itertools.islice(waiting, _FILES_AT_ONCE)):
        await asyncio.gather(*map(action, some))
