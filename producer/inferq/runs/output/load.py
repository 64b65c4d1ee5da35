"""Reads a run's output, finished or not. Only whole parts are seen."""

from __future__ import annotations  # or inspect.signature fails on the names that only type checkers import

import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from inferq.concurrency import portal
from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs.output.folder import Folder, LocalFolder, S3Folder, locate
from inferq.settings import Settings
from inferq.storage.s3 import Storage
from inferq.tensors import Array

if TYPE_CHECKING:
    import pyarrow as pa

    from inferq.runs.output.changes import Changes
    from inferq.runs.output.generations import Snapshot

log = logging.getLogger(__name__)

_PATIENCE = 30.0


def iter_run(out: str | os.PathLike[str]) -> Iterator[tuple[Array, pa.Table]]:
    """Each part's embeddings and row-aligned metadata, in input order, for runs that are larger than memory."""
    from inferq.runs.output.generations import Snapshot

    with _opened(out) as folder:
        yield from portal.iterate(_read_parts(portal.call(Snapshot.open(folder))))


def iter_changes(out: str | os.PathLike[str], since: int) -> Iterator[Changes]:
    """Batches that bring a copy of generation `since` up to date. With 0, they have every row."""
    from inferq.runs.output import changes

    with _opened(out) as folder:
        yield from portal.iterate(changes.read(folder, since))


def load_run(out: str | os.PathLike[str]) -> tuple[Array, pa.Table]:
    """All embeddings as one float32 array, and a table with one row for each."""
    import pyarrow as pa

    from inferq.runs.input.rows import join
    from inferq.runs.output.generations import Replaced, Snapshot
    from inferq.runs.output.part_content import differing_shapes

    found = None
    with _opened(out) as folder:
        while found is None:
            with suppress(Replaced):
                snapshot = portal.call(Snapshot.open(folder))
                found = list(portal.iterate(_read_parts(snapshot)))
    if not found:
        empty = pa.table({"source": pa.array([], pa.string()), "row": pa.array([], pa.int64())})
        return np.empty((0, *(max(0, length) for length in snapshot.run.shape or ())), np.float32), empty
    table, (shape, *others) = join([metadata for _, metadata in found]), {vectors.shape[1:] for vectors, _ in found}
    if others:
        raise differing_shapes()
    # Filled from the end, with each part let go of in turn, so that the run is not in memory twice.
    vectors, end = np.empty((len(table), *shape), np.float32), len(table)
    while found:
        part = found.pop()[0]
        vectors[end - len(part) : end] = part
        end -= len(part)
    return vectors, table


async def _read_parts(snapshot: Snapshot) -> AsyncIterator[tuple[Array, pa.Table]]:
    from inferq.runs.output import inventory, part_content, part_files

    parts = await snapshot.read(partial(inventory.readable, run=snapshot.run))
    if snapshot.run.state != "succeeded":
        where = printable(snapshot.folder.where, 300)
        log.warning("The run in %s is unfinished, so only its finished parts are read.", where)
    for part in parts:
        if found := await snapshot.read(partial(part_files.read, part=part)):
            yield part_content.stacked(found[0]), found[1].replace_schema_metadata()


def own_storage() -> Storage:
    """The S3 of the deployment or of the running stack, or else the user's own."""
    settings = Settings.load()
    with suppress(InferqError):
        settings = settings.located()
    return Storage(settings, _PATIENCE)


@contextmanager
def _opened(out: str | os.PathLike[str]) -> Iterator[Folder]:
    where = locate(out)
    if not where.startswith("s3://"):
        yield LocalFolder(where)
        return
    with closing(own_storage()) as storage:
        yield S3Folder(storage, where)
