"""The formats of a part in the making: its staged input and its checkpoint."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgpack
import pyarrow as pa

from inferq.errors import TooNew
from inferq.runs import passwords
from inferq.runs.input.rows import Box
from inferq.runs.output.state import Failure

STALE = "stale"
"""The validator of a row whose picture could not be fetched, and that has kept an older vector."""


class StagedRow(NamedTuple):
    """One row for a worker: failed already if it has a `code`, else at `location`, or else in the pack.

    With a `length`, it is only that span of the file.
    """

    source: str
    size: int
    location: str = ""
    offset: int = 0
    length: int = 0
    code: str = ""
    message: str = ""


class Embedded(NamedTuple):
    """One row in one output. `data` is its float32 vector, and `generation` the one in which the row last changed.

    `validator` tells this picture from one that takes its place, without reading that.
    """

    shape: Sequence[int]
    data: bytes
    generation: int
    sha256: str | None = None
    validator: str = ""
    fetched_from: str | None = None
    truncated: bool = False
    predictions: dict[str, Any] | None = None


class Previous(NamedTuple):
    """What a row was before. Unless it `is_current`, the `result` holds only if the picture proves the same."""

    result: Embedded | None
    is_current: bool
    same_key: bool


@dataclass(frozen=True)
class ShardInput:
    """The rows from `first` on. `columns` passes through to the metadata.

    The others have a value for each row, or none at all. `previous` has such a list for each output.
    """

    first: int
    tasks: Sequence[StagedRow]
    columns: pa.Table | None
    stamps: Sequence[str] = ()
    keys: Sequence[str] = ()
    boxes: Sequence[Box | None] = ()
    previous: Sequence[Sequence[Previous | None]] = ()

    def encode(self) -> bytes:
        sink = pa.BufferOutputStream()
        if self.columns is not None:
            with pa.ipc.new_stream(sink, self.columns.schema) as writer:
                writer.write_table(self.columns)
        optional = {name: getattr(self, name) for name in ("stamps", "keys", "boxes", "previous")}
        encoded: bytes = msgpack.packb([self.first, self.tasks, memoryview(sink.getvalue()), optional])
        return encoded

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The columns come without their passwords. Here one search of the bytes rules them out for most shards."""
        with _known_format("The staged input"):
            first, fields, stream, *rest = msgpack.unpackb(data, use_list=False)
            (optional,) = rest or [{}]
            columns = pa.ipc.open_stream(stream).read_all() if stream else None
            if passwords.may_be_in(stream):
                columns = passwords.from_table(columns)
            previous = [[each and _previous(*each) for each in rows] for rows in optional.pop("previous", ())]
            return cls(first, [StagedRow(*each) for each in fields], columns, previous=previous or (), **optional)

    @property
    def pack_bytes(self) -> int:
        return sum(task.length for task in self.tasks if not task.location)

    def version(self, row: int) -> object:
        """What tells the row's file from another that has taken its place."""
        size, stamp = self.tasks[row - self.first].size, self.stamps and self.stamps[row - self.first]
        return [size, stamp] if stamp else size

    def failure(self, row: int, code: str, message: str) -> Failure:
        source = self.tasks[row - self.first].source
        return Failure(source, row, code, message, self.keys[row - self.first] if self.keys else None)


def _previous(result: Sequence[Any] | None, is_current: bool, same_key: bool) -> Previous:
    return Previous(Embedded(*result) if result else None, is_current, same_key)


@dataclass
class Checkpoint:
    """Outcomes by row. A failure holds only in its `attempt`, and results only while their file stays the same.

    `results` has one for each output. A row that has results and a failure is stale: it keeps what it had.
    """

    attempt: str = ""
    results: dict[int, list[Embedded]] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)

    def encode(self, shard: ShardInput) -> bytes:
        results = [(row, shard.version(row), each) for row, each in self.results.items()]
        encoded: bytes = msgpack.packb([self.attempt, results, list(self.failures.values())])
        return encoded

    @classmethod
    def decode(cls, data: bytes | None, shard: ShardInput, attempt: str) -> Self:
        if data is None:
            return cls(attempt)
        versions = {row: shard.version(row) for row in range(shard.first, shard.first + len(shard.tasks))}
        with _known_format("The checkpoint"):
            written_in, results, failures = msgpack.unpackb(data)
            failed = {each[1]: Failure(*each) for each in failures}
            kept = {
                row: [Embedded(*each) for each in outputs]
                for row, version, outputs in results
                if versions.get(row) == version and (written_in == attempt or row not in failed)
            }
            return cls(attempt, kept, failed if written_in == attempt else {})

    @property
    def rows(self) -> set[int]:
        return self.results.keys() | self.failures.keys()

    def forget(self, rows: Collection[int]) -> None:
        for row in rows:
            self.results.pop(row, None)
            self.failures.pop(row, None)

    def update(self, other: Checkpoint) -> None:
        self.forget(other.rows)
        self.results |= other.results
        self.failures |= other.failures


@contextlib.contextmanager
def _known_format(what: str) -> Iterator[None]:
    """S3 keeps objects whole, and every earlier layout is read, so one that does not fit is a later one."""
    try:
        yield
    except ValueError, TypeError, LookupError, pa.ArrowNotImplementedError:
        raise TooNew(f"{what} of a part was written by a later release of inferq. Upgrade the workers.") from None


def digest(value: object) -> str:
    return hashlib.blake2b(msgpack.packb(value, default=str), digest_size=16).hexdigest()


def files_digest(first: int, values: Sequence[object], failed: Collection[int]) -> str:
    """Covers a value for each row. Failed rows are left out, so that their files can be mended before a retry."""
    return digest([value for row, value in enumerate(values, first) if row not in failed])
