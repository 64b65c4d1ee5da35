"""Rows of text cells, from a CSV file or a sheet: finds their headings and their columns."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from inferq.runs.input import columns
from inferq.runs.input.cells import Cells
from inferq.runs.input.records import Record
from inferq.runs.input.rows import CHUNK_BYTES, CHUNK_ROWS, Chunk, InputRow, batches, distinct

_SAMPLE_LINES = 300
_NUMBER = re.compile(r"[-+]?[\d.,]+")


def sample[T](items: Iterator[T], size: Callable[[T], int]) -> list[T]:
    """The first items. Titles and a header must not be all of them, however long they are."""
    first = list(itertools.islice(items, 3))
    return first + next(batches(items, size, _SAMPLE_LINES - 3, CHUNK_BYTES), ([], 0))[0]


def record_bytes(record: Record) -> int:
    return sum(map(len, record))


def has_heading(record: Record, wanted: str) -> bool:
    return wanted.strip().casefold() in map(str.casefold, record)


def first_row(records: Sequence[Record], table: bool, cells: Cells) -> int:
    """How many of these first records are titles and headings. `table` says that they are likely to have headings."""
    if cells.is_text:
        return 1 + next((at for at, record in enumerate(records) if has_heading(record, cells.wanted or "")), 0)
    at = _header(records, table, cells.wanted) if records else None
    return 0 if at is None else at + 1


class Grid:
    """The columns, judged by the first records, whose data starts at `first`. `image` is the one to embed."""

    def __init__(self, name: str, records: Sequence[Record], first: int, cells: Cells) -> None:
        header, rows = records[first - 1] if first else [], records[first:]
        # A stray delimiter in one row must not add a column to all of them.
        width = max(len(header), Counter(map(len, rows)).most_common(1)[0][0]) if header else max(map(len, rows))
        # Nothing else would show that its commas had split a text.
        self.width = len(header) if cells.is_text else width
        kept = [index for index in range(self.width) if _cell(header, index) or any(_column(rows, index))]
        names = [_cell(header, index) or f"column{number}" for number, index in enumerate(kept, 1)]
        chosen = columns.choose(name, names, [_column(rows, index) for index in kept], cells)
        self.image, self._heading = kept.pop(chosen), names.pop(chosen)
        self.sample = _column(rows, self.image)
        self._first, self._cells, self._kept, self._names = first, cells, kept, distinct(names)
        self._unused = set(range(self.width)) - {self.image, *kept}

    def chunks(self, records: Iterable[Record]) -> Iterator[Chunk]:
        """`records` are all of them, from the start."""
        rows = itertools.islice(records, self._first, None)
        for batch, row_bytes in batches(rows, record_bytes, CHUNK_ROWS, CHUNK_BYTES):
            others = [pa.array(_column(batch, index), pa.string()) for index in self._kept]
            table = pa.table(others, names=self._names) if others else None
            yield self._cells.chunk(list(map(self._checked, batch)), table, row_bytes, self._heading)

    def _checked(self, record: Record) -> str | InputRow:
        if len(record) <= self.width and not (self._unused and any(_cell(record, index) for index in self._unused)):
            return _cell(record, self.image)
        cause = "The row has a cell outside the table's columns. Does a value with a delimiter in it lack its quotes?"
        return InputRow(_cell(record, self.image), problem=("bad_input", cause))


def _header(records: Sequence[Record], table: bool, wanted: str | None) -> int | None:
    """Which record holds the headings. Those above it are titles."""
    width = max(map(len, records))
    images = columns.holding_images([_column(records, index) for index in range(width)]) or range(width)

    def is_data(record: Record) -> bool:
        return any(columns.is_image(_cell(record, index)) for index in images)

    def is_named(record: Record) -> bool:
        cells = [_cell(record, index) for index in images]
        return any(map(columns.is_usual_name, cells)) or (wanted or "\n").casefold() in map(str.casefold, record)

    def is_wordy(record: Record) -> bool:
        filled = all(_cell(record, index) for index in images) and (table or width > 1)
        return filled and not any(_NUMBER.fullmatch(cell) or ":/" in cell for cell in record)

    above = list(itertools.takewhile(lambda record: not is_data(record), records[:30]))
    if named := [at for at, record in enumerate(above) if is_named(record)]:
        return max(named, key=lambda at: (sum(map(bool, above[at])), at))
    wordy = [at for at, record in enumerate(above) if is_wordy(record)]
    return max(wordy, key=lambda at: sum(map(bool, above[at])), default=None)


def _cell(record: Record, index: int) -> str:
    return record[index] if index < len(record) else ""


def _column(rows: Sequence[Record], index: int) -> list[str]:
    return [record[index] if index < len(record) else "" for record in rows]
