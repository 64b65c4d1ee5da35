"""Writes and reads a part's files in the output, so that a reader sees all of one version of them.

A new part's marker comes last. A part that replaces another goes first into one journal file, which its marker then
names. Only after that are the old files overwritten, and readers use the journal for as long as it is there.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from inferq import tensors
from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs import passwords
from inferq.runs.output.folder import (
    EMBEDDINGS,
    MARKERS,
    Folder,
    embeddings_file,
    journal_file,
    marker_file,
    metadata_file,
)
from inferq.runs.output.parts import ShardInput
from inferq.runs.output.state import Marker, find_marker, write_marker
from inferq.tensors import Array

FILE_COLUMN = "embedding_file"
_JOURNAL = re.compile(r"(\d+)-(\w+)\.journal")

Files = Mapping[str, bytes]


class Incomplete(InferqError):
    """The output lacks something that it once had."""


def incomplete(folder: Folder, cause: str) -> Incomplete:
    where = printable(folder.where, 300)
    return Incomplete("bad_input", f"The run in {where} is incomplete: {cause}. The command that made it restores it.")


def encode(part: int, shard: ShardInput, vectors: Mapping[int, Array], per_image: bool) -> Files:
    if not vectors:
        return {}
    rows = sorted(vectors)
    at = [row - shard.first for row in rows]
    sources = [passwords.from_text(shard.tasks[index].source) for index in at]
    columns: dict[str, Any] = {"source": pa.array(sources, pa.string()), "row": pa.array(rows, pa.int64())}
    if per_image:
        arrays = {_image_file(row, source): vectors[row] for row, source in zip(rows, sources, strict=True)}
        columns[FILE_COLUMN] = pa.array(list(arrays), pa.string())
    else:
        arrays = {embeddings_file(part): np.stack([vectors[row] for row in rows])}
    if shard.columns is not None:
        kept = shard.columns if len(at) == len(shard.tasks) else pa.concat_tables(shard.columns[i : i + 1] for i in at)
        columns.update(zip(kept.column_names, kept.columns, strict=True))
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    files = {name: tensors.to_npy(array.astype(np.float32, copy=False)) for name, array in arrays.items()}
    return {**files, metadata_file(part): sink.getvalue().to_pybytes()}


def _image_file(row: int, source: str) -> str:
    name = PurePosixPath(re.split(r"\?|(?<=\.tar)#", source)[-1 if ".tar#" in source else 0]).stem
    return f"{EMBEDDINGS}/{row:09}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:80]}.npy"


async def write(folder: Folder, marker: Marker, files: Files) -> None:
    marker = marker.but(stored_bytes=sum(map(len, files.values())), journal=None)
    if await folder.get(marker_file(marker.part)) is None:
        await _put(folder, files)
        await write_marker(folder, marker)
        return
    # Each writer has a name of its own, so one that wakes after losing its lease deletes nobody else's journal.
    name = os.urandom(8).hex()
    await folder.put(journal_file(marker.part, name), msgpack.packb(files))
    await write_marker(folder, marker.but(journal=name))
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
        files = await _journal(folder, marker)
        if files is None:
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
    names = [_image_file(row, source) for row, source in sources.items()] if per_image else [embeddings_file(part)]
    _, files = await read_files(folder, part, names)
    arrays = await asyncio.to_thread(lambda: [_parse_array(files.get(name)) for name in names])
    if per_image:
        return {row: array for row, array in zip(sources, arrays, strict=True) if array is not None}
    whole = arrays[0]
    return dict(zip(sources, whole, strict=True)) if whole is not None and whole.shape[:1] == (len(sources),) else {}


def parse_metadata(data: bytes | None) -> pa.Table | None:
    try:
        table = pq.ParquetFile(pa.BufferReader(data or b"")).read(use_threads=False)
    except (pa.ArrowException, OSError):
        return None
    return table if len(table) and "row" in table.column_names else None


def _parse_array(data: bytes | None) -> Array | None:
    try:
        return tensors.from_npy(data or b"")
    except (ValueError, EOFError):
        return None


def _embedding_files(part: int, metadata: pa.Table) -> list[str]:
    if FILE_COLUMN not in metadata.column_names:
        return [embeddings_file(part)]
    return [f"{EMBEDDINGS}/{PurePosixPath(name).name}" for name in metadata[FILE_COLUMN].to_pylist()]
