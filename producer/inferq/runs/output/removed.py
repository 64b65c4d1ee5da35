"""The keys that left a run in each generation. Some may have come back since."""

import asyncio
import itertools
import re
from collections.abc import Iterable
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from inferq.errors import InferqError
from inferq.runs.output import part_files
from inferq.runs.output.folder import REMOVED, Folder

_SCHEMA = pa.schema({"key": pa.string()})
_NAME = re.compile(r"(\d+)-(absent|failed)\.parquet")


async def write(folder: Folder, generation: int, why: Literal["absent", "failed"], keys: Iterable[str]) -> int:
    """Answers how many there were."""

    def encode() -> tuple[int, bytes]:
        sink, waiting, count = pa.BufferOutputStream(), iter(keys), 0
        with pq.ParquetWriter(sink, _SCHEMA, compression="zstd") as writer:
            while some := list(itertools.islice(waiting, 100_000)):
                writer.write_table(pa.table([some], _SCHEMA))
                count += len(some)
        return count, sink.getvalue().to_pybytes()

    name, (count, data) = f"{REMOVED}/{generation:06}-{why}.parquet", await asyncio.to_thread(encode)
    await (folder.put(name, data) if count else folder.delete(name))
    return count


async def since(folder: Folder, first: int, last: int) -> set[str]:
    """After the generation `first`, up to `last`."""
    keys: set[str] = set()
    for found in filter(None, map(_NAME.fullmatch, await folder.names(REMOVED))):
        if first < int(found[1]) <= last:
            data = await folder.get(name := f"{REMOVED}/{found[0]}")
            try:
                keys.update(pq.ParquetFile(pa.BufferReader(data or b"")).read()["key"].to_pylist())
            except pa.ArrowException, OSError:
                raise part_files.Incomplete("bad_input", f"{name} is damaged. Read all again, with since=0.") from None
    return keys


def check_shrink(dropped: int, before: int) -> None:
    if 2 * dropped > before:
        raise InferqError(
            "conflict",
            f"This update would drop {dropped:,} of the run's {before:,} rows. Is the input cut short, or its origin "
            "refusing downloads? The run stays as it was. If that is meant, add --allow-shrink.",
        )


def check_whole(dropped: int, damage: str | None) -> None:
    """The rows of a damaged shard cannot be told from rows that were removed."""
    if dropped and damage:
        raise InferqError(
            "conflict",
            f"{damage} Its rows may be among the {dropped:,} that this update would drop, so the run stays as it was. "
            "Mend or remove that file, or add --allow-shrink.",
        )
