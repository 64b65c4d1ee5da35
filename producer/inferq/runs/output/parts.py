"""The formats of a part in the making: its staged input and its checkpoint."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import msgpack
import pyarrow as pa

from inferq import tensors
from inferq.errors import TooNew
from inferq.runs import passwords
from inferq.runs.output.state import Failure
from inferq.tensors import Array

# Optional fields of a shard go under this key in its columns' schema, where workers that lack them pass them over.
_OPTIONAL = b"inferq"


class StagedRow(NamedTuple):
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
    """The rows from `first` on. `columns` passes through to the metadata.

    `stamps` has each row's `InputRow.stamp`, if any has one. The vectors of the `kept` rows come from the checkpoint.
    """

    first: int
    tasks: Sequence[StagedRow]
    columns: pa.Table | None
    stamps: Sequence[str] = ()
    kept: Sequence[int] = ()

    def encode(self) -> bytes:
        sink = pa.BufferOutputStream()
        if self.columns is not None or self.stamps or self.kept:
            schema = pa.schema([]) if self.columns is None else self.columns.schema
            optional = msgpack.packb({"stamps": self.stamps, "kept": self.kept})
            with pa.ipc.new_stream(sink, schema.with_metadata({_OPTIONAL: optional})) as writer:
                if self.columns is not None:
                    writer.write_table(self.columns)
        encoded: bytes = msgpack.packb([self.first, self.tasks, memoryview(sink.getvalue())])
        return encoded

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The columns come without their passwords. Here one search of the bytes rules them out for most shards."""
        with _known_format("The staged input"):
            first, fields, stream = msgpack.unpackb(data)
            tasks = [StagedRow(*each) for each in fields]
            columns = pa.ipc.open_stream(stream).read_all() if stream else pa.table({})
            optional = msgpack.unpackb((columns.schema.metadata or {}).get(_OPTIONAL, msgpack.packb({})))
        if passwords.may_be_in(stream):
            columns = passwords.from_table(columns)
        columns = columns.replace_schema_metadata() if columns.num_columns else None
        return cls(first, tasks, columns, optional.get("stamps", ()), optional.get("kept", ()))

    @property
    def pack_bytes(self) -> int:
        return sum(task.length for task in self.tasks)

    def version(self, row: int) -> object:
        """What tells the row's file from another that has taken its place."""
        size, stamp = self.tasks[row - self.first].size, self.stamps and self.stamps[row - self.first]
        return [size, stamp] if stamp else size


@dataclass
class Checkpoint:
    """Outcomes by row. A failure holds only in its `attempt`, and a vector only while its file stays the same."""

    attempt: str = ""
    vectors: dict[int, Array] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)

    def encode(self, shard: ShardInput) -> bytes:
        vectors = [(row, shard.version(row), tensors.pack(each)) for row, each in self.vectors.items()]
        encoded: bytes = msgpack.packb([self.attempt, vectors, list(self.failures.values())])
        return encoded

    @classmethod
    def decode(cls, data: bytes | None, shard: ShardInput, attempt: str) -> Self:
        if data is None:
            return cls(attempt)
        versions = {row: shard.version(row) for row in range(shard.first, shard.first + len(shard.tasks))}
        with _known_format("The checkpoint"):
            written_in, vectors, failures = msgpack.unpackb(data)
            return cls(
                attempt,
                {row: tensors.unpack(packed) for row, version, packed in vectors if versions.get(row) == version},
                {each[1]: Failure(*each) for each in failures if written_in == attempt},
            )

    @property
    def rows(self) -> set[int]:
        return self.vectors.keys() | self.failures.keys()

    def update(self, other: "Checkpoint") -> None:
        self.vectors.update(other.vectors)
        self.failures = {row: each for row, each in (self.failures | other.failures).items() if row not in self.vectors}


@contextlib.contextmanager
def _known_format(what: str) -> Iterator[None]:
    """S3 keeps objects whole, and every earlier layout is read, so one that does not fit is a later one."""
    try:
        yield
    except (ValueError, TypeError, LookupError, pa.ArrowNotImplementedError):
        raise TooNew(f"{what} of a part was written by a later release of inferq. Upgrade the workers.") from None


def digest(value: object) -> str:
    return hashlib.blake2b(msgpack.packb(value, default=str), digest_size=16).hexdigest()


def files_digest(first: int, values: Sequence[object], failed: Collection[int]) -> str:
    """Covers a value for each row. Failed rows are left out, so that their files can be mended before a retry."""
    return digest([value for row, value in enumerate(values, first) if row not in failed])
