"""Manifests of text lines, CSV and TSV, as people and spreadsheets save them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from inferq.runs.input import columns, records
from inferq.runs.input.records import DELIMITERS, Record
from inferq.runs.input.rows import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Chunk,
    Column,
    InputRow,
    T,
    batches,
    distinct,
    is_url,
    looks_like_location,
)

_SAMPLE_LINES = 300
_UNDIVIDED = "\x1f"
_NUMBER = re.compile(r"[-+]?[\d.,]+")


def read(name: str, lines: Iterator[str], table: bool, column: Column) -> Iterator[Chunk]:
    """`table` says that the file's name promises a table. Others may be plain lists of URLs that hold commas."""
    seen: list[str] = []

    def from_start() -> Iterator[str]:
        yield from seen
        for line in lines:
            seen.append(line)
            yield line

    head, wanted, entry = _sample(itertools.dropwhile(str.isspace, from_start()), len), column.name, column.entry
    delimiter, judge = (
        _of_texts(head, wanted or "") if column.is_text else (_delimiter(head, table), records.by_any_column)
    )
    sample = _sample(records.read(from_start(), delimiter, judge), _record_bytes)
    if not sample:
        return
    named = (at for at, record in enumerate(sample) if _has_heading(record, wanted or ""))
    at = next(named, 0) if column.is_text else _header(sample, table, wanted)
    header, sample = ([], sample) if at is None else (sample[at], sample[at + 1 :])
    if not sample:
        return
    # A stray delimiter in one row must not add a column to all of them.
    width = max(len(header), Counter(map(len, sample)).most_common(1)[0][0]) if header else max(map(len, sample))
    if column.is_text:  # Nothing else would show that its commas had split a text.
        width = len(header)
    kept = [index for index in range(width) if _cell(header, index) or any(_column(sample, index))]
    names = [_cell(header, index) or f"column{number}" for number, index in enumerate(kept, 1)]
    chosen = columns.choose(name, names, [_column(sample, index) for index in kept], column)
    heading = names.pop(chosen)
    image, names = kept.pop(chosen), distinct(names)
    unused = set(range(width)) - {image, *kept}

    def checked(record: Record) -> InputRow:
        if len(record) <= width and not (unused and any(_cell(record, index) for index in unused)):
            return entry(_cell(record, image))
        cause = "The row has a cell outside the table's columns. Does a value with a delimiter in it lack its quotes?"
        return InputRow(_cell(record, image), problem=("bad_input", cause))

    is_image = looks_like_location if any(map(looks_like_location, _column(sample, image))) else _is_one_word
    if not column.is_text:
        judge = records.ByImageColumn(image, width, delimiter, is_image)
    found = records.read(itertools.chain(seen, lines), delimiter, judge)
    rows = itertools.islice(found, 0 if at is None else at + 1, None)
    for batch, row_bytes in batches(rows, _record_bytes, CHUNK_ROWS, CHUNK_BYTES):
        others = [pa.array(_column(batch, index), pa.string()) for index in kept]
        yield Chunk(list(map(checked, batch)), pa.table(others, names=names) if kept else None, row_bytes, heading)


def _sample(items: Iterator[T], size: Callable[[T], int]) -> list[T]:
    """The first items. Titles and a header must not be all of them, however long they are."""
    first = list(itertools.islice(items, 3))
    return first + next(batches(items, size, _SAMPLE_LINES - 3, CHUNK_BYTES), ([], 0))[0]


def _record_bytes(record: Record) -> int:
    return sum(map(len, record))


def _is_one_word(cell: str) -> bool:
    return len(cell.split()) == 1


def _delimiter(head: Sequence[str], table: bool) -> str:
    """The delimiter that divides most lines alike, if any does."""
    lines = [line.strip("\r\n") for line in head if line.strip()]
    if not lines or _has_lone_heading(lines):
        return _UNDIVIDED

    def merit(delimiter: str) -> float:
        found = list(records.read(head, delimiter, records.by_any_column))
        if not found or sum(delimiter in line for line in lines) < len(lines) * (0.3 if table else 0.8):
            return 0
        # Headings and addresses tell the real delimiter from the commas inside cells.
        named = any(len(record) > 1 and any(map(columns.is_usual_name, record)) for record in found[:10])
        located = sum(any(map(looks_like_location, record)) for record in found)
        return 2 * named + (located + Counter(map(len, found)).most_common(1)[0][1]) / len(found)

    merits = {each: merit(each) for each in (DELIMITERS if table or not is_url(lines[0].strip()) else "\t")}
    return max(merits, key=merits.__getitem__) if any(merits.values()) else _UNDIVIDED


def _has_heading(record: Record, wanted: str) -> bool:
    return wanted.strip().casefold() in map(str.casefold, record)


def _of_texts(head: Sequence[str], wanted: str) -> tuple[str, records.Judge]:
    """The delimiter and the judge for a table of texts. Texts hold any character, so only its headings tell."""
    for line in head[:30]:
        for delimiter in (_UNDIVIDED, *DELIMITERS):
            for headings in records.read([line], delimiter, records.by_any_column):
                if _has_heading(headings, wanted):
                    return delimiter, records.ByWidth(len(headings), delimiter)
    return max(DELIMITERS, key="".join(head[:1]).count), records.by_any_column


def _has_lone_heading(lines: Sequence[str]) -> bool:
    """Whether a line such as `url` heads the data. With a row of headings below it, it would be a title."""
    above = itertools.takewhile(lambda line: "://" not in line and not looks_like_location(line.strip()), lines)
    lone = False
    for line in above:
        lone = columns.is_usual_name(line.strip('" ')) or (lone and not set(DELIMITERS) & set(line))
    return lone


def _header(sample: Sequence[Record], table: bool, wanted: str | None) -> int | None:
    """Which record holds the headings. Those above it are titles."""
    width = max(map(len, sample))
    images = columns.holding_locations([_column(sample, index) for index in range(width)]) or range(width)

    def is_data(record: Record) -> bool:
        return any(looks_like_location(_cell(record, index)) for index in images)

    def is_named(record: Record) -> bool:
        cells = [_cell(record, index) for index in images]
        return any(map(columns.is_usual_name, cells)) or (wanted or "\n").casefold() in map(str.casefold, record)

    def is_wordy(record: Record) -> bool:
        filled = all(_cell(record, index) for index in images) and (table or width > 1)
        return filled and not any(_NUMBER.fullmatch(cell) or ":/" in cell for cell in record)

    above = list(itertools.takewhile(lambda record: not is_data(record), sample[:30]))
    if named := [at for at, record in enumerate(above) if is_named(record)]:
        return max(named, key=lambda at: (sum(map(bool, above[at])), at))
    wordy = [at for at, record in enumerate(above) if is_wordy(record)]
    return max(wordy, key=lambda at: sum(map(bool, above[at])), default=None)


def _cell(record: Record, index: int) -> str:
    return record[index] if index < len(record) else ""


def _column(rows: Sequence[Record], index: int) -> list[str]:
    return [record[index] if index < len(record) else "" for record in rows]
