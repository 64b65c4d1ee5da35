"""Cuts the stream of rows into shards, round the parts that earlier attempts finished."""

import bisect
import hashlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa

from inferq.runs import passwords
from inferq.runs.input.rows import Chunk, InputRow, join, python_values
from inferq.runs.output import parts
from inferq.runs.output.state import Finished, RunFile
from inferq.specs import ModelSpec, Shape

MAX_ROWS = 500
MAX_OUTPUT_BYTES = 64 << 20
MAX_INPUT_BYTES = 256 << 20
MAX_CELL_BYTES = 4 << 20
_QUICK_ROWS = 256  # the most in a run's first parts; a model that starts with fewer counts as slow
_TAPER, _SLOW_TAPER = 4, 32  # a part has at most one in so many of the rows that are left
_HELD_WEIGHT = 8  # tar members wait in memory, so fewer of their bytes make a shard


def part_rows(spec: ModelSpec, shape: Shape | None) -> tuple[int, int]:
    """The rows in a run's first parts, small so that a short run spreads over the workers, and the most in any."""
    row_bytes = 4 * math.prod(shape) if shape and min(shape) > 0 else 1 << 20
    most = max(1, min(MAX_ROWS, MAX_OUTPUT_BYTES // row_bytes))
    return max(1, min(most, _QUICK_ROWS, int(2 / max(spec.trial_seconds, 1e-3)))), most


@dataclass(frozen=True)
class Shard:
    part: int
    first: int
    entries: list[InputRow]
    columns: pa.Table | None
    digest: str

    def embedded(self, finished: Finished) -> dict[int, InputRow]:
        failed = set(finished.failed)
        return {row: entry for row, entry in enumerate(self.entries, self.first) if row not in failed}

    def matches(self, finished: Finished) -> bool:
        """Whether these are the part's rows. A rebuilt marker has no digest, and leaves that to the run's."""
        if (self.first, len(self.entries)) != (finished.first, finished.rows):
            return False
        if not finished.digest:
            return not any(entry.problem for entry in self.embedded(finished).values())
        sizes = parts.files_digest(self.first, [entry.size for entry in self.entries], set(finished.failed))
        return (self.digest, sizes) == (finished.digest, finished.sizes)

    def unchanged_rows(self, finished: Finished, run: RunFile) -> list[int]:
        """The embedded rows whose images are still the same. A marker with sizes alone goes by the run's start."""
        embedded = self.embedded(finished)
        if finished.stamps is None:
            since = run.created if finished.digest else 0
            return [row for row, entry in embedded.items() if not entry.stamp or entry.changed < since]
        same = parts.digest([entry.stamp for entry in embedded.values()]) == finished.stamps
        return [row for row, entry in embedded.items() if same or not entry.stamp]

    def outdates(self, finished: Finished, run: RunFile) -> bool:
        """Whether the part must be written again, though its rows match."""
        if not finished.digest or len(self.unchanged_rows(finished, run)) < finished.embedded:
            return True
        # The release that recorded no size also copied passwords into the part.
        return finished.stored_bytes is None and (
            any(passwords.from_text(entry.source) != entry.source for entry in self.entries)
            or (self.columns is not None and passwords.from_table(self.columns) is not self.columns)
        )


class Sharder:
    """Gives each shard once. `rows` and `digest` cover those given so far."""

    def __init__(self, chunks: Iterator[Chunk], run: RunFile, finished: Mapping[int, Finished]) -> None:
        self.rows = 0
        self.parts = 0
        self._chunks = chunks
        self._run = run
        self._finished = finished
        self._numbers = sorted(finished)
        self._waiting: deque[Chunk] = deque()
        self._hash = hashlib.blake2b(digest_size=16)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def next(self) -> Shard | None:
        pieces = self._take(*self._bounds())
        if not pieces:
            return None
        entries = [entry for piece in pieces for entry in piece.entries]
        sources = [entry.source for entry in entries]
        columns = _columns(pieces)
        shard = Shard(self.parts, self.rows, entries, columns, parts.digest([self.rows, sources, _values(columns)]))
        self._hash.update("".join(f"{source}\0" for source in sources).encode())
        self.rows += len(entries)
        self.parts += 1
        return shard

    def _bounds(self) -> tuple[int, int]:
        """The fewest and the most rows of the next shard. Between them, its bytes decide."""
        if own := self._finished.get(self.parts):
            return own.rows, own.rows
        run = self._run
        usual = min(max(self.rows // 16, run.first_part_rows), run.max_part_rows)
        # The last parts are small too, so that the workers finish together. A slow model's shrink sooner.
        if run.first_part_rows < _QUICK_ROWS and usual > run.first_part_rows:
            usual = max(self._rows_left(_SLOW_TAPER * usual) // _SLOW_TAPER, run.first_part_rows)
        usual = max(1, max(self._rows_left(_TAPER * usual), run.first_part_rows) // _TAPER)
        later = bisect.bisect(self._numbers, self.parts)
        if later == len(self._numbers):
            return 1, usual
        # Files may have changed size since, and the gap must still end where the next finished part begins.
        others = self._numbers[later] - self.parts - 1
        gap = self._finished[self._numbers[later]].first - self.rows
        fewest = max(1, gap - others * run.max_part_rows)
        return fewest, max(fewest, min(usual, gap - others))

    def _rows_left(self, most: int) -> int:
        """Reads ahead to count up to `most`, but not through images or long cells that would wait in memory."""
        rows = cells = 0
        for chunk in self._ahead():
            rows += len(chunk.entries)
            cells += len(chunk.entries) * chunk.row_bytes
            if rows >= most or cells > 2 * MAX_CELL_BYTES or any(entry.data for entry in chunk.entries):
                return most
        return rows

    def _ahead(self) -> Iterator[Chunk]:
        """The chunks to come, which stay there to be taken."""
        yield from self._waiting
        for chunk in self._chunks:
            self._waiting.append(chunk)
            yield chunk

    def _take(self, fewest: int, most: int) -> list[Chunk]:
        pieces: list[Chunk] = []
        rows = weight = cells = 0
        while chunk := self._waiting.popleft() if self._waiting else next(self._chunks, None):
            for count, entry in enumerate(chunk.entries):
                weight += entry.size * (1 if entry.data is None else _HELD_WEIGHT)
                cells += chunk.row_bytes
                if rows >= fewest and (weight > MAX_INPUT_BYTES or cells > MAX_CELL_BYTES):
                    self._waiting.appendleft(chunk.slice(count, len(chunk.entries)))
                    return [*pieces, chunk.slice(0, count)] if count else pieces
                rows += 1
                if rows == most:
                    if count + 1 < len(chunk.entries):
                        self._waiting.appendleft(chunk.slice(count + 1, len(chunk.entries)))
                    return [*pieces, chunk.slice(0, count + 1)]
            pieces.append(chunk)
        return pieces


def _columns(pieces: list[Chunk]) -> pa.Table | None:
    model = next((piece.columns for piece in pieces if piece.columns is not None), None)
    if model is None or len(pieces) == 1:
        return model

    def blank(rows: int) -> pa.Table:
        return pa.table({model.column_names[0]: pa.nulls(rows)})

    return join([blank(len(piece.entries)) if piece.columns is None else piece.columns for piece in pieces])


def _values(columns: pa.Table | None) -> list[object]:
    return [] if columns is None else list(map(python_values, columns.columns))
