"""Manifests of text lines, CSV and TSV, as people and spreadsheets save them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from inferq.locations import DATA_URI, is_url
from inferq.runs.input import columns, grids, records
from inferq.runs.input.cells import Cells, location_entry
from inferq.runs.input.records import DELIMITERS
from inferq.runs.input.rows import Chunk, looks_like_location

_UNDIVIDED = "\x1f"


def read(name: str, lines: Iterator[str], table: bool, cells: Cells) -> Iterator[Chunk]:
    """`table` says that the file's name promises a table. Others may be plain lists of URLs that hold commas."""
    seen: list[str] = []
    has_comments = not (table or cells.is_text)

    def from_start() -> Iterator[str]:
        yield from seen
        for line in lines:
            seen.append(line)
            yield line

    def uncommented(some: Iterator[str]) -> Iterator[str]:
        return ("\n" if _is_comment(line, cells) else line for line in some) if has_comments else some

    head = grids.sample(itertools.dropwhile(str.isspace, uncommented(from_start())), len)
    delimiter, judge = (
        _of_texts(head, cells.wanted or "") if cells.is_text else (_delimiter(head, table), records.by_any_column)
    )
    has_comments &= delimiter == _UNDIVIDED  # In a table, a first cell may well start with #.
    sample = grids.sample(records.read(uncommented(from_start()), delimiter, judge), grids.record_bytes)
    if (first := grids.first_row(sample, table, cells)) >= len(sample):
        return
    grid = grids.Grid(name, sample, first, cells)
    if not cells.is_text:
        is_image = looks_like_location if any(map(looks_like_location, grid.sample)) else _is_one_word
        judge = records.ByImageColumn(grid.image, grid.width, delimiter, is_image)
    yield from grid.chunks(records.read(uncommented(itertools.chain(seen, lines)), delimiter, judge))


def _is_comment(line: str, cells: Cells) -> bool:
    """A line that starts with #, unless a file has that name."""
    return line.lstrip().startswith("#") and not location_entry(line.strip(), cells.base, cells.read_local).path


def _is_one_word(cell: str) -> bool:
    return len(cell.split()) == 1


def _delimiter(head: Sequence[str], table: bool) -> str:
    """The delimiter that divides most lines alike, if any does."""
    head = [DATA_URI.sub("https://", line) for line in head]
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


def _of_texts(head: Sequence[str], wanted: str) -> tuple[str, records.Judge]:
    """The delimiter and the judge for a table of texts. Texts hold any character, so only its headings tell."""
    for line in head[:30]:
        for delimiter in (_UNDIVIDED, *DELIMITERS):
            for headings in records.read([line], delimiter, records.by_any_column):
                if grids.has_heading(headings, wanted):
                    return delimiter, records.ByWidth(len(headings), delimiter)
    return max(DELIMITERS, key="".join(head[:1]).count), records.by_any_column


def _has_lone_heading(lines: Sequence[str]) -> bool:
    """Whether a line such as `url` heads the data. With a row of headings below it, it would be a title."""
    above = itertools.takewhile(lambda line: "://" not in line and not looks_like_location(line.strip()), lines)
    lone = False
    for line in above:
        lone = columns.is_usual_name(line.strip('" ')) or (lone and not set(DELIMITERS) & set(line))
    return lone
