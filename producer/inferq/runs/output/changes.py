"""What has changed in a run since an earlier generation."""

import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs.input import keys
from inferq.runs.input.rows import join
from inferq.runs.output import inventory, part_content, part_files, removed
from inferq.runs.output.folder import Folder
from inferq.runs.output.generations import Snapshot
from inferq.tensors import Array

_ROWS, _BYTES = 10_000, 32 << 20


@dataclass(frozen=True)
class Changes:
    """Rows that were added or changed, and keys that are gone. After the last batch, a copy is at `generation`."""

    vectors: Array
    table: pa.Table
    removed: list[Any]
    generation: int


async def read(home: Folder, since: int) -> AsyncIterator[Changes]:
    snapshot = await Snapshot.open(home)
    run, where = snapshot.run, printable(home.where, 300)
    if run.state != "succeeded":
        raise InferqError("conflict", f"The run in {where} is unfinished. Repeat its command first.")
    if not isinstance(since, int) or not 0 <= since <= run.generation:
        raise InferqError(
            "bad_input", f"{where} is at generation {run.generation}, so `since` is 0 to that; given: {since!r}."
        )
    if since == run.generation:
        return
    gone: set[str] = set()
    for folder in (snapshot.folder, home) if since else ():  # In this order, since files move from one to the other.
        gone |= await removed.since(folder, since, run.generation)
    key, vectors, tables = run.key_column or keys.SOURCE, list[Array](), list[pa.Table]()
    empty = pa.table({key: pa.array([], pa.string())})

    def batch(removed: list[Any]) -> Changes:
        shape = (0, *(max(0, length) for length in run.shape or ()))
        rows = np.concatenate(vectors) if vectors else np.empty(shape, np.float32)
        found = Changes(rows, join(tables) if tables else empty, removed, run.generation)
        vectors.clear(), tables.clear()  # type: ignore[func-returns-value]
        return found

    for part in await snapshot.read(functools.partial(inventory.readable, run=run)):
        if found := await snapshot.read(functools.partial(part_files.read, part=part)):
            chosen = np.array(part_content.generations(found[1])) > since
            table = found[1].replace_schema_metadata()
            if gone:
                gone.difference_update(keys.of_rows(table, key, len(table)))
            empty = table.schema.empty_table()
            if chosen.any():
                vectors.append(part_content.stacked(found[0])[chosen])
                tables.append(table.filter(chosen))
        if sum(map(len, tables)) >= _ROWS or sum(each.nbytes for each in (*vectors, *tables)) >= _BYTES:
            yield batch([])
    left = _typed(sorted(gone), empty[key].type if key in empty.column_names else pa.string())
    while tables or left:
        yield batch(left[-_ROWS:])
        del left[-_ROWS:]


def _typed(gone: list[str], kind: pa.DataType) -> list[Any]:
    """As the key's column has them."""
    with contextlib.suppress(ValueError, pa.ArrowException):
        if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
            return list(map(bytes.fromhex, gone))
        return list(pa.array(gone, pa.string()).cast(kind).to_pylist())
    return gone
