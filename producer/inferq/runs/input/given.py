"""Tables and rows that a program hands over. A run reads its input several times, so they are copied to a file."""

import base64
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from inferq.errors import InferqError
from inferq.locations import starts_like_image
from inferq.runs import temporary
from inferq.runs.input.tables import FEW_ROWS
from inferq.submission import images

_BATCH_ROWS = 25 * FEW_ROWS


class Copy:
    """A manifest in a temporary file, which goes with this object. `label` names it in messages and sources."""

    def __init__(self, label: str, what: str, write: Callable[[IO[bytes]], object]) -> None:
        self.label = label
        with temporary.writing(what), tempfile.NamedTemporaryFile(prefix="inferq-", delete=False) as file:
            self.path = Path(file.name)
            weakref.finalize(self, self.path.unlink, missing_ok=True)
            write(file)


def sources_of(given: Any, max_bytes: int) -> list[str | Copy]:
    """What `bulk` was given, as names and copies. It blocks."""
    is_one = isinstance(given, str | os.PathLike) or _is_table(given)
    if not is_one and (not isinstance(given, Iterable) or isinstance(given, Mapping) or images.is_one(given)):
        raise InferqError(
            "bad_input", f"Sources are URLs, paths, tables, or an iterable of rows; given: {type(given).__name__}."
        )
    items = iter([given] if is_one else given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else given)
    found: list[Any] = []
    for item in items:
        if not (isinstance(item, str | os.PathLike) or _is_table(item)):
            rows = itertools.chain(found, [item], items)
            return [Copy("rows", "A copy of the rows", lambda file: _write_rows(rows, file, max_bytes))]  # noqa: B023
        found.append(item)
    if not found:
        raise InferqError("bad_input", "A run needs one or more sources.")
    return [
        _table_copy(each, f"table{at or ''}", max_bytes) if _is_table(each) else os.fspath(each)
        for at, each in enumerate(found)
    ]


def _is_table(value: object) -> bool:
    """A single column offers an Arrow stream too, but has no `columns` or `schema`."""
    return hasattr(value, "__arrow_c_stream__") and (hasattr(type(value), "columns") or hasattr(type(value), "schema"))


def _table_copy(table: Any, label: str, max_bytes: int) -> Copy:
    def write(file: IO[bytes]) -> None:
        try:
            reader = pa.RecordBatchReader.from_stream(table)
        except pa.ArrowInvalid, pa.ArrowTypeError:
            if not hasattr(table, "itertuples"):
                raise
            # pandas lets a column hold any objects, such as Pillow's images, or both numbers and text.
            return _write_rows(table.astype(object).where(table.notna(), None).to_dict("records"), file, max_bytes)
        schema = pa.schema([field.with_type(_without_views(field.type)) for field in reader.schema])
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in reader:
                for at in range(0, len(batch), _BATCH_ROWS):
                    writer.write_batch(batch.slice(at, _BATCH_ROWS).cast(schema))
        return None

    try:
        return Copy(label, "A copy of the table", write)
    except (pa.ArrowException, ValueError) as error:
        raise InferqError("bad_input", f"The table cannot be read: {error}") from None


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars gives text and bytes as views, which few of pyarrow's functions take."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _write_rows(rows: Iterable[Any], file: IO[bytes], max_bytes: int) -> None:
    """As JSON Lines, with `data:` URIs for images."""

    def plain(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, np.ndarray | np.generic) and value.ndim < 2:
            return value.tolist()
        if not images.is_in_memory(value):
            return str(value)
        data = images.file_of(value, max_bytes)
        kind = "image/*" if starts_like_image(data) else "application/octet-stream"
        return f"data:{kind};base64,{base64.b64encode(data).decode()}"

    for number, row in enumerate(_as_dicts(rows)):
        try:
            file.write(json.dumps(row, default=plain).encode() + b"\n")
        except InferqError as error:
            raise InferqError(error.code, f"Row {number:,}: {error}") from None


def _as_dicts(rows: Iterable[Any]) -> Iterator[dict[str, object]]:
    for row in rows:
        fields = row._asdict() if hasattr(row, "_asdict") else row
        if hasattr(fields, "keys"):
            yield {str(name): fields[name] for name in fields.keys()}  # noqa: SIM118  sqlite3.Row iterates values.
        elif isinstance(row, tuple | list):
            yield {f"column{number}": value for number, value in enumerate(row, 1)}
        else:
            yield {"image": row}
