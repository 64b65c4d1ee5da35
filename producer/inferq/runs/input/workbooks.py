"""Manifests that are Excel workbooks."""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any

import openpyxl

from inferq.errors import InferqError
from inferq.runs.input import columns, grids, records
from inferq.runs.input.cells import Cells
from inferq.runs.input.rows import Chunk, unreadable

warnings.filterwarnings("ignore", module=r"openpyxl\.")  # They concern what would be lost in saving.


def read(name: str, file: IO[bytes], cells: Cells) -> Iterator[Chunk]:
    """The rows of each visible sheet that has the column."""
    refusals, has_rows = [], False
    with _damage_explained(name), contextlib.closing(openpyxl.load_workbook(file, True, data_only=True)) as book:
        for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
            found = _records(sheet)
            sample = grids.sample(found, grids.record_bytes)
            if (first := grids.first_row(sample, True, cells)) >= len(sample):
                continue
            try:
                grid = grids.Grid(f"The sheet {sheet.title!r} of {name}", sample, first, cells)
            except columns.NoColumn as refusal:
                refusals.append(refusal)
                continue
            if cells.wanted or not book.worksheets[1:] or any(map(columns.is_image, grid.sample)):
                has_rows = True
                yield from grid.chunks(itertools.chain(sample, found))
    if refusals and not has_rows:
        raise refusals[0]


@contextlib.contextmanager
def _damage_explained(name: str) -> Iterator[None]:
    try:
        yield
    except InferqError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise unreadable(name, f"it is damaged, or is no xlsx workbook ({error}). Save it as xlsx or CSV") from None


def _records(sheet: Any) -> Iterator[records.Record]:
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    for row in sheet.iter_rows():
        yield from records.tidy([_text(cell) for cell in row])


def _text(cell: Any) -> str:
    """Numbers have no exponent and keep the leading zeros of their format, since they are often keys."""
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if float(value).is_integer():
            return str(int(value)).zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)
