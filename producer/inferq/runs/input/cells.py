"""Turns the cells of the column that is embedded into rows."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from inferq.display import over_the_image_limit, printable, redact, storable
from inferq.errors import InferqError
from inferq.locations import NO_SCHEME, data_of, is_data_uri, is_url, starts_like_image
from inferq.policy import path_of
from inferq.runs.input.files import file_entry
from inferq.runs.input.rows import SOURCE_INDEX, Chunk, InputRow, with_columns
from inferq.submission import texts

IMAGE_BYTES = "\0bytes"
"""What stands for an image's bytes in a sample."""

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
_WITH_HOST = re.compile(r"(?:https?|s3)://[^\s/?#]+(?:[/?#][^\x00-\x1f]*)?", re.IGNORECASE)
_BETWEEN_URLS = re.compile(r"(?<![\s,;|])[\s,;|]+(?=(?:https?|s3)://)", re.IGNORECASE)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_QUOTED_LIST = re.compile(rf"[\[{{](?:\s*(?:{_QUOTED.pattern})\s*+,?)*+\s*[\]}}]")
_FIELDS = ("bytes", "path", "url", "src")


@dataclass
class Cells:
    """The reader of one manifest's column. Without a name that is `wanted`, the column is found.

    `base` is where relative paths start, and `label` names the manifest in the source of an image that lies in it.
    """

    wanted: str | None
    is_text: bool
    base: Path | str
    label: str
    read_local: bool
    max_bytes: int
    _rows: int = 0
    _has_lists: bool = False

    @property
    def option(self) -> str:
        return "--text-column" if self.is_text else "--column"

    def sample(self, values: Iterable[object]) -> list[str]:
        """The values as text, by which `columns` tells what they are."""
        return list(map(_as_text if self.is_text else _as_sample, values))

    def chunk(self, values: Sequence[object], others: pa.Table | None, row_bytes: int, heading: str) -> Chunk:
        """The next rows. A value that is an InputRow stays as it is, and a list gives a row for each of its items."""
        if self.is_text:
            entries = [each if isinstance(each, InputRow) else _text_entry(_as_text(each)) for each in values]
            return Chunk(entries, others, row_bytes, heading)
        entries, rows, indices = [], [], []
        for row, value in enumerate(values):
            items = _items(value)
            self._has_lists |= items is not None
            for index, item in enumerate([value] if items is None else items or [""]):
                entries.append(self._entry(item, self._rows + row, index))
                rows.append(row)
                indices.append(index)
        self._rows += len(values)
        if others is not None and len(rows) > len(values):
            others = others.take(rows)
        if self._has_lists:
            others = with_columns(others, {SOURCE_INDEX: pa.array(indices, pa.int32())})
        return Chunk(entries, others, row_bytes, heading)

    def _entry(self, value: object, row: int, index: int) -> InputRow:
        if isinstance(value, InputRow):
            return value
        if isinstance(value, dict) and (value := _field(value)) is None:
            return InputRow("", problem=("bad_input", f"The row's cell has none of the fields {', '.join(_FIELDS)}."))
        value = value.strip() if isinstance(value, str) else value if isinstance(value, bytes) else ""
        if isinstance(value, str) and not is_data_uri(value):
            return location_entry(value, self.base, self.read_local)
        return inline_entry(value, f"{self.label}#{row}" + (f".{index}" if index else ""), self.max_bytes)


def location_entry(cell: str, base: Path | str, read_local: bool) -> InputRow:
    """The image at a URL or a path. `base` is the manifest's folder, local or in S3."""
    source = storable(cell)
    if _WITH_HOST.fullmatch(cell):
        return InputRow(source, source)
    if not cell:
        return InputRow(source, problem=("bad_input", "The row has no URL or path."))
    scheme = _SCHEME.match(cell)
    if scheme and not cell.lower().startswith("file://"):
        return InputRow(source, problem=("bad_input", f"{redact(cell)} is not a valid http, https, s3 or file URL."))
    if isinstance(base, str) and cell.lower().startswith(("//", "www.")):
        return InputRow(source, problem=("bad_input", f"{redact(cell)} is not a URL. {NO_SCHEME}"))
    if isinstance(base, str) and not scheme and not cell.startswith("/"):
        return InputRow(source, "s3://" + os.path.normpath(base.removeprefix("s3://") + source))
    if not read_local:
        return InputRow(source, problem=("fetch_denied", f"{redact(cell)} is a local file, which may not be read."))
    name = path_of(cell) if scheme else cell
    return file_entry(cell, (base if isinstance(base, Path) else Path.cwd()) / name)


def inline_entry(value: bytes | str, source: str | None, max_bytes: int) -> InputRow:
    """An image that is given as its bytes or as a `data:` URI. Without a `source` it goes by its hash."""
    try:
        data = value if isinstance(value, bytes) else data_of(value)
    except InferqError as error:
        return InputRow(storable(source or "data:"), problem=(error.code, error.message))
    digest = hashlib.sha256(data).hexdigest()
    source = storable(source or f"sha256:{digest}")
    if len(data) > max_bytes:
        return InputRow(source, problem=("too_large", over_the_image_limit(printable(source, 300), max_bytes)))
    return InputRow(source, data=data, size=len(data), stamp=digest[:32], changed=math.inf)


def _text_entry(cell: str) -> InputRow:
    try:
        texts.check(cell, "The text")
    except InferqError as error:
        return InputRow(storable(cell[:300]), problem=(error.code, error.message))
    return InputRow(cell, is_text=True) if cell.strip() else InputRow("", problem=("bad_input", "The row has no text."))


def _items(value: object) -> list[Any] | None:
    """None unless the cell is a list, or one written out as JSON, Python, NumPy, SQL or a shop's export does it."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if value[:1] in ("[", "{") and value[-1] in "]}":
        return _written_list(value)
    if value.count("://") > 1 and is_url(value) and len(urls := _BETWEEN_URLS.split(value.rstrip(",;| "))) > 1:
        return urls
    return None


def _written_list(text: str) -> list[Any] | None:
    try:
        found = json.loads(text)
        return found if isinstance(found, list) else [found]
    except ValueError, RecursionError:
        if _QUOTED_LIST.fullmatch(text):
            return [single or double for single, double in _QUOTED.findall(text)]
        return _BETWEEN_URLS.split(inner) if is_url(inner := text[1:-1].strip()) else None


def _field(cell: dict[str, object]) -> object:
    """Hugging Face's struct has bytes or a path, and shops' objects a url or a src."""
    return next((cell[name] for name in _FIELDS if cell.get(name)), None)


def _as_text(value: object) -> str:
    """A text stays as it is, and a number counts as one."""
    return str(value) if isinstance(value, str | int | float) and value == value else ""


def _as_sample(value: object) -> str:
    if isinstance(value, list | dict):
        inner = _as_sample(_field(value) if isinstance(value, dict) else next(iter(value), None))
        return inner if inner in ("", IMAGE_BYTES) else f"[{inner}]"
    if isinstance(value, bytes):
        return IMAGE_BYTES if starts_like_image(value) else ""
    return value.strip() if isinstance(value, str) else ""
