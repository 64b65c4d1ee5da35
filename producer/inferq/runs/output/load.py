"""Reads a run's output, finished or not. Only whole parts are seen."""

import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from inferq.concurrency import portal
from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs.output.folder import Folder, LocalFolder, S3Folder, locate
from inferq.runs.output.state import RunFile, read_run
from inferq.settings import Settings
from inferq.storage.s3 import Storage
from inferq.tensors import Array

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

_PATIENCE = 30.0


def iter_run(out: str | os.PathLike[str]) -> "Iterator[tuple[Array, pa.Table]]":
    """Each part's embeddings and row-aligned metadata, in input order, for runs that are larger than memory."""
    with _opened(out) as folder:
        yield from portal.iterate(_read_parts(folder, portal.call(read_run(folder))))


def load_run(out: str | os.PathLike[str]) -> "tuple[Array, pa.Table]":
    """All embeddings as one float32 array, and a table with one row for each."""
    import pyarrow as pa

    from inferq.runs.input.rows import join

    with _opened(out) as folder:
        run = portal.call(read_run(folder))
        found = list(portal.iterate(_read_parts(folder, run)))
    if not found:
        empty = pa.table({"source": pa.array([], pa.string()), "row": pa.array([], pa.int64())})
        return np.empty((0, *(max(0, length) for length in run.shape or ())), np.float32), empty
    table = join([metadata for _, metadata in found])
    shape = _one_shape([vectors[0] for vectors, _ in found])
    # Filled from the end, with each part let go of in turn, so that the run is not in memory twice.
    vectors, end = np.empty((len(table), *shape), np.float32), len(table)
    while found:
        part = found.pop()[0]
        vectors[end - len(part) : end] = part
        end -= len(part)
    return vectors, table


async def _read_parts(folder: Folder, run: RunFile) -> "AsyncIterator[tuple[Array, pa.Table]]":
    from inferq.runs.output import inventory, part_files

    parts = await inventory.readable(folder, run)
    if run.state != "succeeded":
        log.warning("The run in %s is unfinished, so only its finished parts are read.", printable(folder.where, 300))
    for part in parts:
        if found := await part_files.read(folder, part):
            vectors, metadata = found
            if isinstance(vectors, list):
                _one_shape(vectors)
            yield np.asarray(vectors), metadata


def _one_shape(arrays: list[Array]) -> tuple[int, ...]:
    if len({each.shape for each in arrays}) > 1:
        raise InferqError(
            "bad_input", "This run's embeddings differ in shape. Load the files that its metadata names one by one."
        )
    return arrays[0].shape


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
