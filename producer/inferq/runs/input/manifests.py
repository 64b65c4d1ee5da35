"""Manifests: files with one row per image or text. They are read in chunks, so their size does not matter."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa

from inferq.runs.input import compression, delimited, json_rows, records, tables
from inferq.runs.input.cells import Cells
from inferq.runs.input.rows import Chunk, unreadable

_JSON_LINES, _WORKBOOKS = (".jsonl", ".ndjson"), (".xlsx", ".xlsm")
SUFFIXES = (".txt", ".csv", ".tsv", ".json", *_JSON_LINES, *_WORKBOOKS, ".parquet", ".pq", ".arrow", ".feather")

_JSON_START = re.compile(r'\s*(\{|\[\s*[{"])')
_NAME_THE_ENCODING = "Name its encoding, as in --encoding cp1252 (Excel's, in the West) or --encoding utf-16"


def suffix(name: str) -> str:
    return PurePosixPath(compression.SUFFIX.sub("", name.lower())).suffix


def read(name: str, file: IO[bytes], cells: Cells, encoding: str | None, json_bytes: float) -> Iterator[Chunk]:
    """The rows of a manifest, whose format is told by its content."""
    try:
        stream = compression.decompressed(file)
        start = compression.start_of(stream)
        if start.startswith(b"PAR1"):
            yield from tables.parquet(name, stream, cells)
        elif start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield from tables.arrow(name, stream, cells, is_stream=start[0] == 0xFF)
        elif start.startswith(b"PK\x03\x04"):
            from inferq.runs.input import workbooks  # openpyxl is slow to import.

            yield from workbooks.read(name, stream, cells)
        elif start.startswith(b"\xd0\xcf\x11\xe0"):
            raise unreadable(name, "it is an old workbook, or one with a password. Save it as xlsx or CSV")
        elif start and suffix(name) in (".parquet", ".pq"):
            raise unreadable(name, "it is damaged, or is not Parquet")
        else:
            yield from _text(name, stream, start, cells, encoding, json_bytes)
    except UnicodeError:
        raise unreadable(name, f"it is not {encoding or 'UTF-8'} text. {_NAME_THE_ENCODING}") from None
    except (*compression.ERRORS, pa.ArrowException, records.BadLine) as error:
        raise unreadable(name, error) from None


def _text(
    name: str, stream: IO[bytes], start: bytes, cells: Cells, encoding: str | None, json_bytes: float
) -> Iterator[Chunk]:
    is_utf8 = encoding is None or codecs.lookup(encoding).name == "utf-8"
    codec = "utf-8-sig" if is_utf8 or start.startswith(codecs.BOM_UTF8) else encoding
    kind = suffix(name)
    with io.TextIOWrapper(stream, codec, newline="") as text:
        head = text.read(256)
        if head.count("\0") > 2:
            raise unreadable(name, f"it is no image, archive, table or UTF-8 text. Is it text? {_NAME_THE_ENCODING}")
        text.seek(0)
        if kind in (*_JSON_LINES, ".json") or head.lstrip().startswith("{") or (not kind and _JSON_START.match(head)):
            yield from json_rows.read(name, text, cells, json_bytes, is_lines=kind in _JSON_LINES)
        else:
            yield from delimited.read(name, text, kind in (".csv", ".tsv"), cells)
