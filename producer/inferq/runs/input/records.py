"""Splits delimited text into records, and tells a quoted cell with line breaks from rows behind a stray quote."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from inferq.display import size
from inferq.runs.input.rows import looks_like_location

DELIMITERS = "\t,;|"
MAX_CELL_CHARACTERS = 8_000_000

Record = list[str]
Verdict = Literal["cell", "rows", "unclear"]
Judge = Callable[[Sequence[Record]], Verdict]
"""Says what the lines between two quotes are, given the cells that each would have on its own."""


class BadLine(Exception):
    """Its text names the line, the cause and the remedy."""


def read(lines: Iterable[str], delimiter: str, judge: Judge) -> Iterator[Record]:
    """The records that hold anything, without the spaces round their cells or empty cells at their end."""
    # The csv module has one limit for the whole process, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    source = iter(lines)
    again: deque[str] = deque()
    taken: list[str] = []
    number = 1

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    def verdict(lines: list[str]) -> Verdict:
        return judge([cells for line in lines for cells in tidy(_lone_line(line, delimiter))])

    while True:
        try:
            for record in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if len(taken) > 1 and (found := verdict(taken)) != "cell":
                    if found == "rows":
                        break
                    raise BadLine(
                        f"line {number:,} opens a quote that line {number + len(taken) - 1:,} closes, and these lines "
                        'look like rows. If they are, write that cell as """like this". If not, use JSON Lines'
                    )
                number += len(taken)
                taken.clear()
                yield from tidy(record)
            else:
                return
        except csv.Error as error:
            if "field limit" in str(error) and (len(taken) == 1 or verdict(taken[:100]) == "cell"):
                limit = size(MAX_CELL_CHARACTERS)
                raise BadLine(f"line {number:,} has a cell of over {limit}. Shorten it, or use JSON Lines") from None
        again.extendleft(reversed(taken[1:]))
        yield from tidy(_lone_line(taken[0], delimiter))
        number += 1
        taken.clear()


def by_any_column(lines: Sequence[Record]) -> Verdict:
    """The judge for a sample, whose image column is not yet known."""
    found = Counter(at for cells in lines if cells[1:] for at, cell in enumerate(cells) if looks_like_location(cell))
    return "rows" if max(found.values(), default=0) > max(1, len(lines) / 2) else "cell"


@dataclass(frozen=True)
class ByImageColumn:
    """Lines are rows if more than one of them has an image in its column. `is_image` recognises such a cell."""

    image: int
    width: int
    delimiter: str
    is_image: Callable[[str], bool]

    def __call__(self, lines: Sequence[Record]) -> Verdict:
        if self.width == 1:
            return "rows"
        named = [self._has_image(cells, self.image) for cells in lines]
        if lines and len(first := lines[0]) > self.image:
            # The quote may open the image's own cell, or a caption before it that holds delimiters.
            opened = [*first[: self.image], first[self.image].removeprefix('"'), *first[self.image + 1 :]]
            named[0] = any(
                self._has_image(opened, self.image + extra) for extra in (0, max(0, len(first) - self.width))
            )
        if sum(has and len(cells) > 1 for has, cells in zip(named, lines, strict=True)) < 2:
            return "cell"
        # TSV is often written with no quoting, and prose has no tabs. Commas could be prose in a quoted cell.
        all_rows = all(has or len(cells) == self.width for has, cells in zip(named, lines, strict=True))
        return "rows" if all_rows and self.delimiter == "\t" else "unclear"

    def _has_image(self, cells: Record, index: int) -> bool:
        return index < len(cells) and '"' not in cells[index] and self.is_image(cells[index])


@dataclass(frozen=True)
class ByWidth:
    """The judge for a table of texts. Lines are rows if each has a whole row's cells, which prose seldom does."""

    width: int
    delimiter: str

    def __call__(self, lines: Sequence[Record]) -> Verdict:
        if self.width == 1 or any(len(cells) != self.width for cells in lines):
            return "cell"
        return "rows" if self.delimiter == "\t" else "unclear" if len(lines) > 2 else "cell"


def _lone_line(line: str, delimiter: str) -> Record:
    tight = re.sub(rf'" +(?={re.escape(delimiter)}|\s*$)', '"', line)
    try:
        return next(csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return line.split(delimiter)


def tidy(record: Record) -> Iterator[Record]:
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    if "".join(cells).strip(DELIMITERS):
        yield cells
