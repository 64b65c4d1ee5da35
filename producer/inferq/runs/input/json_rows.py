"""Manifests in JSON: an object on each line, or one array."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa

from inferq.display import printable, size, storable
from inferq.runs.input import columns
from inferq.runs.input.cells import Cells
from inferq.runs.input.rows import CHUNK_ROWS, Chunk, InputRow, as_text, batches, distinct, unreadable

_BLOCK = 1 << 20
_LONGEST_ITEM = 200_000_000
_GAP = re.compile(r"[\s,]*")
_LIST_OF_OBJECTS = re.compile(r'"([^"\\]{1,80})"\s*:\s*\[\s*\{')

Row = tuple[dict[str, Any] | None, int]
"""An object, or None for what is not one, and the length of its text."""


def read(name: str, text: IO[str], cells: Cells, most_bytes: float, *, is_lines: bool) -> Iterator[Chunk]:
    """`is_lines` says that the file's name promises JSON Lines."""
    head = text.read(_BLOCK)
    text.seek(0)
    if head.lstrip().startswith("["):
        return _chunks(name, _array(name, text, cells.wanted or "url"), cells, most_bytes)
    first, _, rest = head.lstrip().partition("\n")
    is_document = first.strip() == "{" or not (rest.strip() or cells.wanted)
    if not is_lines and is_document and (lists := _LIST_OF_OBJECTS.findall(head)):
        member = printable(json.dumps("images" if "images" in lists else lists[0]))
        raise unreadable(
            name,
            "it is one JSON object with lists inside, as COCO's annotations are, not a list of rows. "
            f"Name the folder of its images, or save its list {member} as a JSON array",
        )
    return _chunks(name, ((_object(line), len(line)) for line in text if line.strip()), cells, most_bytes)


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


def _array(name: str, text: IO[str], bare: str) -> Iterator[Row]:
    """Holds one item at a time. An item that is a string stands for an object with the one field `bare`."""
    decode, held, at = json.JSONDecoder().raw_decode, text.read(_BLOCK).lstrip(), 1
    for number in itertools.count(1):
        while True:
            at = _GAP.match(held, at).end()  # type: ignore[union-attr]
            if held.startswith("]", at):
                if (held[at + 1 :] + text.read(_BLOCK)).strip():
                    raise unreadable(name, "more follows its JSON array. Save one array, or an object on each line")
                return
            try:
                value, end = decode(held, at)
                if end < len(held):  # or else a number may go on
                    break
            except ValueError, RecursionError:
                pass
            if len(held) - at > _LONGEST_ITEM or not (more := text.read(max(_BLOCK, len(held) - at))):
                cause = f"is cut short, is not valid JSON or has over {size(_LONGEST_ITEM)}"
                raise unreadable(name, f"item {number:,} of its array {cause}")
            held, at = held[at:] + more, 0
        yield {bare: value} if isinstance(value, str) else value if isinstance(value, dict) else None, end - at
        at = end


def _chunks(name: str, rows: Iterable[Row], cells: Cells, most_bytes: float) -> Iterator[Chunk]:
    keys: dict[str, None] = {}
    image = None
    for some, row_bytes in batches(rows, lambda row: row[1], CHUNK_ROWS, most_bytes):
        batch = [each for each, _ in some]
        objects = [each or {} for each in batch]
        keys.update((key, None) for each in objects for key in each)
        if image is None:
            if 2 * batch.count(None) > len(batch):
                raise unreadable(name, "it is neither JSON Lines, with an object on each line, nor an array of objects")
            samples = [cells.sample(each.get(key) for each in objects) for key in keys]
            image = list(keys)[columns.choose(name, list(keys), samples, cells)]
        others = [key for key in keys if key != image]
        arrays = [_column([each.get(key) for each in objects]) for key in others]
        broken = InputRow("", problem=("bad_input", "The line is not a JSON object."))
        values = [broken if each is None else each.get(image) for each in batch]
        table = pa.table(arrays, names=distinct(map(storable, others))) if others else None
        if any(isinstance(each, str) and each.startswith("data:") for each in values):  # These reach no metadata.
            row_bytes = table.nbytes // len(table) if table else 0
        yield cells.chunk(values, table, row_bytes, image)


def _column(values: Sequence[object]) -> pa.Array:
    """Values of one plain type keep it. Objects and mixtures become JSON text."""
    kinds = {type(each) for each in values if each is not None}
    try:
        array = pa.array(values)
    except pa.ArrowException, OverflowError, UnicodeError:
        return as_text(values)
    return as_text(values) if "struct" in str(array.type) or (bool in kinds and len(kinds) > 1) else array
