"""The rows of a run's input, whatever they were read from."""

import json
import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from inferq.display import printable, redact, storable
from inferq.errors import Code, InferqError
from inferq.policy import path_of
from inferq.storage.s3 import Stored
from inferq.submission import texts

T = TypeVar("T")

CHUNK_ROWS = 1000
CHUNK_BYTES = 2 << 20
OWN_COLUMNS = (
    *("source", "row", "embedding_file", "content_sha256", "fetched_from"),
    *("top_labels", "top_scores", "detected_labels", "detected_scores", "detected_boxes"),
)
Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in the pixels of the upright picture."""

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
_URL = re.compile(r"(https?|s3|file)://", re.IGNORECASE)
_WITH_HOST = re.compile(r"(?:https?|s3)://[^\s/?#]+(?:[/?#][^\x00-\x1f]*)?", re.IGNORECASE)
_IMAGE_NAME = re.compile(r"\.(jpe?g|jpe|jfif|a?png|gif|webp|bmp|tiff?|hei[cf]|hif|avif|jp2|p[bgpn]m)$", re.IGNORECASE)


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


class Column(NamedTuple):
    """The column of a manifest that is embedded. Without a `name`, it is found. `entry` turns its cell into a row."""

    name: str | None
    entry: Callable[[str], InputRow]
    is_text: bool = False

    @property
    def option(self) -> str:
        return "--text-column" if self.is_text else "--column"

    def cells(self, values: Iterable[object]) -> list[str]:
        """A text stays as it is, and a number counts as one."""
        if self.is_text:
            return [str(each) if isinstance(each, str | int | float) and each == each else "" for each in values]
        return [each.strip() if isinstance(each, str) else "" for each in values]


class Stamp(NamedTuple):
    text: str
    changed: float


def file_stamp(found: os.stat_result) -> Stamp:
    """Copying and unpacking can keep a file's mtime, but not its ctime. Swapping folders keeps both."""
    return Stamp(f"{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}", found.st_ctime)


def object_stamp(stored: Stored) -> Stamp:
    return Stamp(stored.etag, math.inf)


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows. `columns` passes through to the metadata, and is None where there are none.

    `row_bytes` is the mean size of a row's cells.
    """

    entries: Sequence[InputRow]
    columns: pa.Table | None = None
    row_bytes: int = 0
    source_column: str = ""

    def slice(self, start: int, stop: int) -> "Chunk":
        columns = None if self.columns is None else self.columns[start:stop]
        return Chunk(self.entries[start:stop], columns, self.row_bytes)


def batches(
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


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def has_image_name(text: str) -> bool:
    return bool(_IMAGE_NAME.search(text))


def looks_like_location(text: str) -> bool:
    return is_url(text) or has_image_name(text)


def file_entry(source: str, path: Path) -> InputRow:
    source = storable(source)
    try:
        found = path.stat()
    except (OSError, ValueError) as error:
        if not isinstance(error, PermissionError) and not looks_like_location(source):
            return InputRow(source, problem=("bad_input", f"{redact(source)} is neither a URL nor a file that exists."))
        cause = getattr(error, "strerror", None) or error
        return InputRow(source, problem=("fetch_failed", f"{redact(str(path))} cannot be read: {cause}."))
    if not stat.S_ISREG(found.st_mode):
        return InputRow(source, problem=("bad_input", f"{printable(str(path), 300)} is not a regular file."))
    return InputRow(source, "", path, None, found.st_size, None, *file_stamp(found))


def cell_entry(cell: str, base: Path | str, read_local: bool) -> InputRow:
    """The image that a manifest's cell names. `base` is the manifest's folder, local or in S3."""
    source = storable(cell)
    if _WITH_HOST.fullmatch(cell):
        return InputRow(source, source)
    if not cell:
        return InputRow(source, problem=("bad_input", "The row has no URL or path."))
    scheme = _SCHEME.match(cell)
    if scheme and not cell.lower().startswith("file://"):
        return InputRow(source, problem=("bad_input", f"{redact(cell)} is not a valid http, https, s3 or file URL."))
    if isinstance(base, str) and not scheme and not cell.startswith("/"):
        return InputRow(source, "s3://" + os.path.normpath(base.removeprefix("s3://") + source))
    if not read_local:
        return InputRow(source, problem=("fetch_denied", f"{redact(cell)} is a local file, which may not be read."))
    name = path_of(cell) if scheme else cell
    return file_entry(cell, (base if isinstance(base, Path) else Path.cwd()) / name)


def text_entry(cell: str) -> InputRow:
    try:
        texts.check(cell, "The text")
    except InferqError as error:
        return InputRow(storable(cell[:300]), problem=(error.code, error.message))
    return InputRow(cell, is_text=True) if cell.strip() else InputRow("", problem=("bad_input", "The row has no text."))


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


def unreadable(name: str, cause: object) -> InferqError:
    return InferqError("bad_input", f"{printable(name, 300)} cannot be read: {printable(str(cause).rstrip('.'), 300)}.")
