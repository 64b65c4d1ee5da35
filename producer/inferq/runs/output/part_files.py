"""Writes and reads a part's files in the output, so that a reader sees all of one version of them.

A new part's marker comes last. A part that replaces another goes first into one journal file, which its marker then
names. Only after that are the old files overwritten, and readers use the journal for as long as it is there.
"""

import asyncio
import contextlib
import functools
import io
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import msgpack
import numpy as np
import pyarrow as pa

from inferq import tensors
from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs.output.folder import (
    EMBEDDINGS,
    MARKERS,
    Folder,
    embeddings_file,
    journal_file,
    marker_file,
    metadata_file,
)
from inferq.runs.output.part_content import FILE_COLUMN, Files, image_file, parse_metadata
from inferq.runs.output.state import Marker, find_marker, write_marker
from inferq.tensors import Array

_JOURNAL = re.compile(r"(\d+)-(\w+)\.journal")


class Incomplete(InferqError):
    """The output lacks something that it once had."""


def incomplete(folder: Folder, cause: str) -> Incomplete:
    where = printable(folder.where, 300)
    return Incomplete("bad_input", f"The run in {where} is incomplete: {cause}. The command that made it restores it.")


async def write(folder: Folder, marker: Marker, files: Files, *, in_transit: bool = False) -> None:
    """A part that is `in_transit` to a local output stays in its journal, which takes fewer requests."""
    marker = marker.but(stored_bytes=sum(map(len, files.values())), journal=None)
    if not in_transit and await folder.get(marker_file(marker.part)) is None:
        await _put(folder, files)
        await write_marker(folder, marker)
        return
    # Each writer has a name of its own, so one that wakes after losing its lease deletes nobody else's journal.
    name = os.urandom(8).hex()
    await folder.put(journal_file(marker.part, name), msgpack.packb(files))
    await write_marker(folder, marker.but(journal=name))
    if not in_transit:
        await _put(folder, files)
        await folder.delete(journal_file(marker.part, name))


async def _put(folder: Folder, files: Files) -> None:
    """Other tools find a part by its metadata, so that follows the embeddings."""
    for embeddings in (True, False):
        names = [name for name in files if name.startswith(EMBEDDINGS) == embeddings]
        await asyncio.gather(*(folder.put(name, files[name]) for name in names))


async def apply_journals(folder: Folder, *, discard_unused: bool) -> None:
    """Completes the replacements that were cut short. While workers may write, an unused journal may yet be named."""
    for found in filter(None, map(_JOURNAL.fullmatch, await folder.names(MARKERS))):
        marker = await find_marker(folder, int(found[1]))
        in_use = marker is not None and marker.journal == found[2]
        if in_use:
            await _put(folder, await _journal(folder, marker) or {})
        if in_use or discard_unused:
            await folder.delete(f"{MARKERS}/{found[0]}")


async def _journal(folder: Folder, marker: Marker | None) -> Files | None:
    if marker and marker.journal and (data := await folder.get(journal_file(marker.part, marker.journal))):
        with contextlib.suppress(ValueError):
            files: Files = msgpack.unpackb(data)
            if all(re.fullmatch(r"(embeddings|metadata)/[\w-]+\.\w+", name) for name in files):
                return files
    return None


async def read_files(folder: Folder, part: int, names: list[str] | None = None) -> tuple[Marker | None, Files]:
    """A part's marker, and those of its files (or of `names`) that are there."""
    marker = await find_marker(folder, part)
    while True:
        if (files := await _journal(folder, marker)) is not None:
            return marker, files
        files = await _get(folder, [metadata_file(part)] if names is None else names)
        if names is None and (metadata := await asyncio.to_thread(parse_metadata, files.get(metadata_file(part)))):
            files = {**await _get(folder, _embedding_files(part, metadata)), **files}
        before, marker = marker, await find_marker(folder, part)
        if marker == before:
            return marker, files


async def _get(folder: Folder, names: list[str]) -> Files:
    found = await asyncio.gather(*map(folder.get, names))
    return {name: data for name, data in zip(names, found, strict=True) if data is not None}


async def read(folder: Folder, part: int) -> tuple[Array | list[Array], pa.Table] | None:
    """A part's embeddings, as a list if they are one file each, and its metadata. None if all its rows failed."""
    marker, files = await read_files(folder, part)
    return await asyncio.to_thread(decode, folder, part, marker, files)


async def read_metadata(folder: Folder, part: int) -> pa.Table | None:
    _, files = await read_files(folder, part, [metadata_file(part)])
    return parse_metadata(files.get(metadata_file(part)))


async def read_vectors(folder: Folder, part: int) -> Array:
    """Only for a finished run, in which no part is being replaced."""
    data = await folder.get(embeddings_file(part)) or b""
    start = 10 + int.from_bytes(data[8:10], "little")
    try:  # Copying the values, and parsing each header anew, would double the time of a search.
        return np.frombuffer(data, np.float32, offset=start).reshape(_shape_in(data[:start]))
    except ValueError:
        raise incomplete(folder, f"{embeddings_file(part)} is missing or damaged") from None


@functools.lru_cache
def _shape_in(header: bytes) -> tuple[int, ...]:
    np.lib.format.read_magic(file := io.BytesIO(header))
    return tuple(np.lib.format.read_array_header_1_0(file)[0])


def decode(
    folder: Folder, part: int, marker: Marker | None, files: Files
) -> tuple[Array | list[Array], pa.Table] | None:
    if marker and not marker.embedded:
        return None

    def damaged(name: str) -> Incomplete:
        return incomplete(folder, f"{name} is {'cut short or damaged' if name in files else 'missing'}")

    metadata = parse_metadata(files.get(metadata_file(part)))
    if metadata is None or (marker and len(metadata) != marker.embedded):
        raise damaged(metadata_file(part))
    per_image, arrays = FILE_COLUMN in metadata.column_names, []
    for name in _embedding_files(part, metadata):
        array = _parse_array(files.get(name))
        if array is None or not (per_image or array.shape[:1] == (len(metadata),)):
            raise damaged(name)
        arrays.append(array)
    return arrays if per_image else arrays[0], metadata


async def vectors_left(folder: Folder, part: int, sources: Mapping[int, str], per_image: bool) -> dict[int, Array]:
    """The vectors that can still be read, even if the metadata cannot. `sources` has the part's embedded rows."""
    names = [image_file(row, source) for row, source in sources.items()] if per_image else [embeddings_file(part)]
    _, files = await read_files(folder, part, names)
    arrays = await asyncio.to_thread(lambda: [_parse_array(files.get(name)) for name in names])
    if per_image:
        return {row: array for row, array in zip(sources, arrays, strict=True) if array is not None}
    whole = arrays[0]
    return dict(zip(sources, whole, strict=True)) if whole is not None and whole.shape[:1] == (len(sources),) else {}


def _parse_array(data: bytes | None) -> Array | None:
    try:
        return tensors.from_npy(data or b"")
    except ValueError, EOFError:
        return None


def _embedding_files(part: int, metadata: pa.Table) -> list[str]:
    if FILE_COLUMN not in metadata.column_names:
        return [embeddings_file(part)]
    return [f"{EMBEDDINGS}/{PurePosixPath(name).name}" for name in metadata[FILE_COLUMN].to_pylist()]
