"""The rows of a run's input, whatever they were read from."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from inferq.display import printable, storable
from inferq.errors import Code, InferqError
from inferq.locations import has_image_name, is_url, unread_format

CHUNK_ROWS = 1000
CHUNK_BYTES = 2 << 20
SOURCE_INDEX = "source_index"
OWN_COLUMNS = (
    *("source", "row", SOURCE_INDEX, "embedding_file", "content_sha256", "fetched_from"),
    *("top_labels", "top_scores", "detected_labels", "detected_scores", "detected_boxes"),
)
Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in the pixels of the upright picture."""


class InputRow(NamedTuple):
    """One row's image: at `location`, in the local file `path`, in `data`, or nowhere because of `problem`.

    `stamp` changes whenever the file does, and `changed` is no earlier than that. A URL has neither.
    """

    source: str
    location: str = ""
    path: Path | None = None
    data: bytes | None = None
    size: int = 0
    problem: tuple[Code, str] | None = None
    stamp: str = ""
    changed: float = 0
    is_text: bool = False
    """Whether `source` is itself what is embedded."""
    key: str | None = None
    """None if the run has no column of keys. One that `repeats` belongs to an earlier row."""
    repeats: bool = False
    box: Box | None = None
    offset: int | None = None
    """Where the image starts, if it is only a part of the file at `path`."""


class Unreadable(InferqError):
    """A file is at fault, so another of the same input may still be read."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows. `columns` passes through to the metadata, and is None where there are none.

    `row_bytes` is the mean size of a row's cells.
    """

    entries: Sequence[InputRow]
    columns: pa.Table | None = None
    row_bytes: int = 0
    source_column: str = ""

    def slice(self, start: int, stop: int) -> Chunk:
        columns = None if self.columns is None else self.columns[start:stop]
        return Chunk(self.entries[start:stop], columns, self.row_bytes)


def batches[T](
    items: Iterable[T], size: Callable[[T], int], most: int, most_bytes: float
) -> Iterator[tuple[list[T], int]]:
    """Lists that end at `most` items or once they reach `most_bytes`, each with its items' mean size."""
    batch: list[T] = []
    held = 0
    for item in items:
        batch.append(item)
        held += size(item)
        if len(batch) == most or held >= most_bytes:
            yield batch, held // len(batch)
            batch, held = [], 0
    if batch:
        yield batch, held // len(batch)


def looks_like_location(text: str) -> bool:
    return is_url(text) or has_image_name(text)


def unread_entry(name: str) -> InputRow:
    """A picture whose name says that it cannot be decoded, and which is therefore not read at all."""
    cause = f"is {unread_format(name)}, which inferq does not read. Export it as PNG or JPEG first."
    return InputRow(storable(name), problem=("bad_image", f"{printable(name, 300)} {cause}"))


def distinct(names: Iterable[str]) -> list[str]:
    """Names for passed-through columns that clash neither with each other nor with the metadata's own."""
    taken, chosen = set(OWN_COLUMNS), []
    for name in names:
        candidate, number = name, 0
        # DuckDB and spreadsheets ignore case.
        while candidate.casefold() in taken:
            number += 1
            candidate = f"{name}_{number}"
        taken.add(candidate.casefold())
        chosen.append(candidate)
    return chosen


def python_values(column: pa.ChunkedArray) -> list[Any]:
    """Times become text, since Python has no type for nanoseconds."""
    return list((column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist())


def as_text(values: Iterable[object]) -> pa.Array:
    shown = (each if each is None or isinstance(each, str) else json.dumps(each, default=str) for each in values)
    return pa.array([each and storable(each) for each in shown], pa.string())


def with_columns(table: pa.Table | None, added: dict[str, pa.Array]) -> pa.Table | None:
    if table is None:
        return pa.table(added) if added else None
    for name, column in added.items():
        table = table.append_column(name, column)
    return table


def join(tables: Sequence[pa.Table]) -> pa.Table:
    """One table of all their rows and columns. A column whose types do not agree becomes text."""
    for name in {name for table in tables for name in table.column_names}:
        columns = [table.select([name]) for table in tables if name in table.column_names]
        try:
            pa.concat_tables(columns, promote_options="permissive")
        except pa.ArrowException:
            tables = [_with_text(table, name) for table in tables]
    return pa.concat_tables(tables, promote_options="permissive")


def _with_text(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names:
        return table
    return table.set_column(table.column_names.index(name), name, as_text(table[name].to_pylist()))


def unreadable(name: str, cause: object) -> Unreadable:
    return Unreadable("bad_input", f"{printable(name, 300)} cannot be read: {printable(str(cause).rstrip('.'), 300)}.")
