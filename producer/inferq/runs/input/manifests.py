"""Manifests: files with one row per image or text. They are read in chunks, so their size does not matter."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa

from inferq.display import storable
from inferq.runs.input import columns, delimited, records
from inferq.runs.input.rows import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Chunk,
    Column,
    InputRow,
    as_text,
    batches,
    distinct,
    unreadable,
)

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")
# A Parquet file's own figures say little of its rows' size in memory, so a few are read at a time.
_PARQUET_ROWS = 40


def suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def read(name: str, file: IO[bytes], column: Column, json_bytes: float) -> Iterator[Chunk]:
    """The rows of a manifest, whose format is told by its content."""
    try:
        stream: Any = gzip.GzipFile(fileobj=file) if _start(file).startswith(b"\x1f\x8b") else file
        start = _start(stream)
        if start.startswith(b"PAR1"):
            yield from _parquet(name, stream, column)
            return
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise unreadable(name, "it is a workbook or a zip archive. Save it as CSV UTF-8, or unpack it")
        if start.count(0) > 2:
            raise unreadable(name, "it is not an image, a tar, Parquet or UTF-8 text. If it is text, save it as UTF-8")
        lines = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        if suffix(name) in (".jsonl", ".ndjson", ".json") or start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            yield from _json_lines(name, lines, column, json_bytes)
        else:
            yield from delimited.read(name, lines, suffix(name) in (".csv", ".tsv"), column)
    except UnicodeDecodeError:
        raise unreadable(name, "it is not UTF-8 text. Save it as UTF-8") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException, records.BadLine) as error:
        raise unreadable(name, error) from None


def _start(file: IO[bytes]) -> bytes:
    start = file.read(256)
    file.seek(0)
    return start


def _parquet(name: str, file: IO[bytes], column: Column) -> Iterator[Chunk]:
    import pyarrow.parquet as pq

    # Without these options a whole row group is read at once, and a file may be one row group.
    reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    image = None
    read = reader.iter_batches(_PARQUET_ROWS, use_threads=False)
    for some, _ in batches(read, pa.RecordBatch.get_total_buffer_size, CHUNK_ROWS // _PARQUET_ROWS, CHUNK_BYTES):
        table = pa.Table.from_batches(some).combine_chunks()
        if image is None:
            image = columns.choose(
                name, table.column_names, [column.cells(each.to_pylist()) for each in table.columns], column
            )
        others = table.remove_column(image)
        others = others.rename_columns(distinct(others.column_names)).replace_schema_metadata()
        entries = [column.entry(cell) for cell in column.cells(table[image].to_pylist())]
        row_bytes = sum(map(_cell_bytes, table.columns))
        yield Chunk(entries, others if others.num_columns else None, row_bytes, table.column_names[image])


def _cell_bytes(column: pa.ChunkedArray) -> int:
    """The mean. A dictionary comes whole with every batch, however few of its values are used there."""
    values = column.chunk(0).dictionary if pa.types.is_dictionary(column.type) else column
    return int(values.nbytes // max(1, len(values)))


def _json_lines(name: str, lines: Iterator[str], column: Column, most_bytes: float) -> Iterator[Chunk]:
    keys: dict[str, None] = {}
    image = None
    for texts, row_bytes in batches((line for line in lines if line.strip()), len, CHUNK_ROWS, most_bytes):
        batch = [_json_object(line) for line in texts]
        objects = [each or {} for each in batch]
        keys.update((key, None) for each in objects for key in each)
        if image is None:
            if 2 * batch.count(None) > len(batch):
                raise unreadable(name, "it is not JSON Lines, which has one object on each line")
            samples = [column.cells([each.get(key) for each in objects]) for key in keys]
            image = list(keys)[columns.choose(name, list(keys), samples, column)]
        others = [key for key in keys if key != image]
        arrays = [_json_column([each.get(key) for each in objects]) for key in others]
        cells = column.cells([each.get(image) for each in objects])
        broken = InputRow("", problem=("bad_input", "The line is not a JSON object."))
        entries = [broken if each is None else column.entry(cell) for each, cell in zip(batch, cells, strict=True)]
        table = pa.table(arrays, names=distinct(map(storable, others))) if others else None
        yield Chunk(entries, table, row_bytes, image)


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _json_column(values: Sequence[object]) -> pa.Array:
    """Values of one plain type keep it. Objects and mixtures become JSON text."""
    kinds = {type(each) for each in values if each is not None}
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return as_text(values)
    return as_text(values) if "struct" in str(array.type) or (bool in kinds and len(kinds) > 1) else array
