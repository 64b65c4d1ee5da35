"""The formats of one part: its staged input, its checkpoint, and its files in the output."""

import asyncio
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from inferq import tensors
from inferq.errors import InferqError
from inferq.runs.folder import EMBEDDINGS, Folder, embeddings_file, metadata_file
from inferq.runs.state import Failure
from inferq.tensors import Array
from inferq.text import printable

FILE_COLUMN = "embedding_file"


class Task(NamedTuple):
    """One row for a worker: failed already if it has a `code`, else at `location`, or else a span of the pack."""

    source: str
    size: int
    location: str = ""
    offset: int = 0
    length: int = 0
    code: str = ""
    message: str = ""


@dataclass(frozen=True)
class ShardInput:
    """The rows from `first` on. `columns` passes through to the metadata."""

    first: int
    tasks: Sequence[Task]
    columns: pa.Table | None

    def encode(self) -> bytes:
        sink = pa.BufferOutputStream()
        if self.columns is not None:
            with pa.ipc.new_stream(sink, self.columns.schema) as writer:
                writer.write_table(self.columns)
        encoded: bytes = msgpack.packb([self.first, self.tasks, sink.getvalue().to_pybytes()])
        return encoded

    @classmethod
    def decode(cls, data: bytes) -> Self:
        first, tasks, columns = msgpack.unpackb(data)
        return cls(first, [Task(*each) for each in tasks], pa.ipc.open_stream(columns).read_all() if columns else None)

    @property
    def needs_pack(self) -> bool:
        return any(task.length for task in self.tasks)


@dataclass
class Checkpoint:
    """Outcomes by row. A failure holds only in its `attempt`, and a vector only while its file keeps its size."""

    attempt: str = ""
    vectors: dict[int, Array] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)

    def encode(self, shard: ShardInput) -> bytes:
        vectors = [(row, shard.tasks[row - shard.first].size, tensors.pack(each)) for row, each in self.vectors.items()]
        encoded: bytes = msgpack.packb([self.attempt, vectors, list(self.failures.values())])
        return encoded

    @classmethod
    def decode(cls, data: bytes | None, shard: ShardInput, attempt: str) -> Self:
        if data is None:
            return cls(attempt)
        written_in, vectors, failures = msgpack.unpackb(data)
        sizes = {row: task.size for row, task in enumerate(shard.tasks, shard.first)}
        return cls(
            attempt,
            {row: tensors.unpack(packed) for row, size, packed in vectors if sizes.get(row) == size},
            {each[1]: Failure(*each) for each in failures if written_in == attempt},
        )

    @property
    def rows(self) -> set[int]:
        return self.vectors.keys() | self.failures.keys()

    def update(self, other: "Checkpoint") -> None:
        self.vectors.update(other.vectors)
        self.failures = {row: each for row, each in (self.failures | other.failures).items() if row not in self.vectors}


def digest(value: object) -> str:
    return hashlib.blake2b(msgpack.packb(value, default=str), digest_size=16).hexdigest()


def sizes_digest(first: int, sizes: Sequence[int], failed: Collection[int]) -> str:
    """Failed rows are left out, so that their files can be mended before a retry."""
    return digest([size for row, size in enumerate(sizes, first) if row not in failed])


def encode_part(
    part: int, shard: ShardInput, vectors: Mapping[int, Array], per_image: bool
) -> tuple[dict[str, bytes], bytes]:
    """The part's embedding files by name, and its metadata."""
    rows = sorted(vectors)
    at = [row - shard.first for row in rows]
    sources = [shard.tasks[index].source for index in at]
    columns: dict[str, Any] = {"source": _strings(sources), "row": _integers(rows)}
    if per_image:
        files = {_image_file(row, source): vectors[row] for row, source in zip(rows, sources, strict=True)}
        columns[FILE_COLUMN] = _strings(list(files))
    else:
        files = {embeddings_file(part): np.stack([vectors[row] for row in rows])}
    if shard.columns is not None:
        kept = shard.columns if len(at) == len(shard.tasks) else pa.concat_tables(shard.columns[i : i + 1] for i in at)
        columns.update(zip(kept.column_names, kept.columns, strict=True))
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    arrays = {name: tensors.to_npy(array.astype(np.float32, copy=False)) for name, array in files.items()}
    return arrays, sink.getvalue().to_pybytes()


# Not pa.array, which imports pandas if it is installed: that would stall a worker in its first part.
def _integers(values: Sequence[int]) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(np.array(values, np.int64))])


def _strings(values: Sequence[str]) -> pa.Array:
    encoded = [each.encode() for each in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def _image_file(row: int, source: str) -> str:
    name = PurePosixPath(re.split(r"\?|(?<=\.tar)#", source)[-1 if ".tar#" in source else 0]).stem
    return f"{EMBEDDINGS}/{row:09}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:80]}.npy"


def read_metadata(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


def embedding_files(part: int, metadata: pa.Table) -> list[str]:
    if FILE_COLUMN not in metadata.column_names:
        return [embeddings_file(part)]
    return [f"{EMBEDDINGS}/{PurePosixPath(name).name}" for name in metadata[FILE_COLUMN].to_pylist()]


async def need(folder: Folder, name: str) -> bytes:
    data = await folder.get(name)
    if data is None:
        raise InferqError(
            "bad_input",
            f"{name} is missing from {printable(folder.where, 300)}. The command that made the run restores it.",
        )
    return data


async def read_part(folder: Folder, part: int) -> tuple[Array | list[Array], pa.Table]:
    """A part's embeddings, as a list if they are one file each, and its metadata."""
    metadata = await asyncio.to_thread(read_metadata, await need(folder, metadata_file(part)))
    files = await asyncio.gather(*(need(folder, name) for name in embedding_files(part, metadata)))
    arrays = await asyncio.to_thread(lambda: [tensors.from_npy(data) for data in files])
    return arrays if FILE_COLUMN in metadata.column_names else arrays[0], metadata
