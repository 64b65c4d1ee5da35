"""Gives rows the key and the box that their other columns name."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs import passwords, temporary
from inferq.runs.input.rows import SOURCE_INDEX, Box, Chunk, InputRow, distinct, python_values

SOURCE = "source"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_BOX = re.compile(r"[\[(\s]*" + r"[,;\s]+".join([f"({_NUMBER})"] * 4) + r"[\])\s]*")


def find_column(chunk: Chunk, wanted: str, option: str) -> str:
    """Its name in the metadata."""
    names = [] if chunk.columns is None else chunk.columns.column_names
    own = distinct([wanted.strip()])[0]
    for name in (wanted, *(each for each in names if each.strip().casefold() == own.casefold())):
        if name in names:
            return name
    if wanted.strip().casefold() in (SOURCE, chunk.source_column.casefold()):
        return SOURCE
    known = ", ".join([chunk.source_column or SOURCE, *names])
    raise InferqError(
        "bad_input", f"{option} names the column {printable(wanted, 80)!r}, and the input has {printable(known, 600)}."
    )


def cells(table: pa.Table | None, name: str, count: int) -> list[object]:
    return python_values(table[name]) if table is not None and name in table.column_names else [None] * count


def as_key(cell: object) -> str:
    """A whole number is the same key whether it was saved as text, as an integer or as a float."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else cell.hex() if isinstance(cell, bytes) else passwords.from_text(str(cell).strip())


def of_rows(table: pa.Table | None, column: str, count: int) -> list[str]:
    """The second and later images of a row's list have keys of their own: KEY#1, KEY#2."""
    found = list(map(as_key, cells(table, column, count)))
    if column == SOURCE or table is None or SOURCE_INDEX not in table.column_names:
        return found
    indices = cells(table, SOURCE_INDEX, count)
    return [f"{key}#{index}" if key and index else key for key, index in zip(found, indices, strict=True)]


def as_box(cell: object) -> Box | None:
    """None for an empty cell. Raises ValueError for one that is no box."""
    if cell is None or cell == [] or not str(cell).strip():
        return None
    if not (found := _BOX.fullmatch(str(cell)[:200])):
        raise ValueError("is not four numbers")
    left, top, right, bottom = box = tuple(map(float, found.groups()))
    if not all(abs(each) < 1e9 for each in box) or right <= left or bottom <= top:
        raise ValueError("does not end to the right of its start and below it")
    if max(box) <= 1:
        raise ValueError("seems to be in fractions")
    return round(left), round(top), round(right), round(bottom)


def with_keys(chunks: Iterator[Chunk], column: str) -> Iterator[Chunk]:
    """Of the rows with one key, the first counts and the others fail."""
    with temporary.indexing(), contextlib.closing(temporary.database()) as seen:
        seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID")

        def keyed(entry: InputRow, key: str) -> InputRow:
            key = as_key(entry.source) if column == SOURCE else key
            if not key:
                return entry._replace(key="", problem=entry.problem or ("bad_input", "The row has no key."))
            if seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount:
                return entry._replace(key=key)
            return entry._replace(key=key, repeats=True, problem=("bad_input", "An earlier row has the same key."))

        for chunk in chunks:
            yield _changed(
                chunk, list(map(keyed, chunk.entries, of_rows(chunk.columns, column, len(chunk.entries)), strict=True))
            )


def with_boxes(chunks: Iterator[Chunk], column: str) -> Iterator[Chunk]:
    def boxed(entry: InputRow, cell: object) -> InputRow:
        try:
            return entry._replace(box=as_box(cell))
        except ValueError as error:
            cause = f"The row's box {error}. Give left, top, right and bottom, in pixels."
            return entry._replace(problem=entry.problem or ("bad_input", cause))

    for chunk in chunks:
        yield _changed(
            chunk, list(map(boxed, chunk.entries, cells(chunk.columns, column, len(chunk.entries)), strict=True))
        )


def _changed(chunk: Chunk, entries: Sequence[InputRow]) -> Chunk:
    return Chunk(entries, chunk.columns, chunk.row_bytes, chunk.source_column)
