"""The rows of the state that an update replaces, found by key. They are kept on disk, however many."""

import asyncio
import contextlib
import hashlib
import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import pyarrow as pa

from inferq.runs import passwords, temporary
from inferq.runs.input import keys
from inferq.runs.input.rows import OWN_COLUMNS, Box, InputRow, python_values
from inferq.runs.output import inventory, part_content, part_files
from inferq.runs.output.folder import Folder
from inferq.runs.output.parts import STALE, Embedded, Previous
from inferq.runs.output.state import RunFile
from inferq.runs.sharding import Shard

_PARTS_AT_ONCE = 4
_SCHEMA = "CREATE TABLE rows (key TEXT, cells INTEGER, place INTEGER, start INTEGER, length INTEGER)"
_INDEXES = ("CREATE INDEX by_key ON rows (key, cells)", "CREATE INDEX by_place ON rows (place)")
_SAME_ROW, _SAME_KEY, _SAME_PLACE = (
    f"SELECT start, length, rowid FROM rows WHERE {condition} LIMIT 1"
    for condition in ("key = ? AND cells = ?", "key = ?", "place = ?")
)


class _Match(NamedTuple):
    span: tuple[int, int]
    """Where the old row's record lies."""
    same_row: bool
    same_key: bool


class PreviousRows:
    """`before` is the run that is replaced, and `run` the update."""

    def __init__(self, before: RunFile, run: RunFile, trust_urls: bool) -> None:
        self.moved = 0
        """How many rows with a new key may have an old row's picture, as after a URL was signed again."""
        self.keys = 0
        """How many distinct keys there were. Known once `absent` has ended."""
        self._before, self._run, self._trust_urls = before, run, trust_urls
        self._database = temporary.database()
        self._database.execute(_SCHEMA)
        self._records = temporary.Records()  # Without the vectors, the database is small enough to stay cached.
        self._matched = bytearray(1)
        self._lock = threading.Lock()

    async def load(self, folder: Folder) -> None:
        """The rows of a part that cannot be read count as new."""

        async def add(part: int) -> None:
            with contextlib.suppress(part_files.Incomplete):
                if found := await part_files.read(folder, part):
                    await asyncio.to_thread(self._add, part_content.results(*found), found[1])

        parts = iter(sorted(await inventory.finished(folder, self._before)))
        while some := list(itertools.islice(parts, _PARTS_AT_ONCE)):
            await asyncio.gather(*map(add, some))
        await asyncio.to_thread(self._index)

    def _add(self, results: Sequence[Embedded], metadata: pa.Table) -> None:
        count, sources = len(results), metadata["source"].to_pylist()
        named = keys.of_rows(metadata, self._run.key_column or keys.SOURCE, count)
        boxes = map(_box_or_none, keys.cells(metadata, self._before.box_column or "", count))
        records = list(map(msgpack.Packer().pack, zip(sources, boxes, results, strict=True)))
        columns = named, _digests(sources, metadata), list(map(self._place, sources))
        with self._lock, temporary.indexing():
            rows = zip(*columns, self._records.add(records), map(len, records), strict=True)
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", rows)
            self._matched += bytes(count)

    def _index(self) -> None:
        with temporary.indexing():
            for statement in _INDEXES:
                self._database.execute(statement)

    def _place(self, source: str) -> int:
        return hash(source.partition("?")[0] if self._run.prompt is None else source)

    def match(self, shard: Shard) -> list[Previous | None]:
        sources = [passwords.from_text(entry.source) for entry in shard.entries]
        with temporary.indexing():
            matches = list(map(self._find, shard.entries, sources, _digests(sources, shard.columns), strict=True))
        records = iter(self._records.read([each.span for each in matches if each]))
        return [
            match and self._compare(entry, source, match, next(records))
            for entry, source, match in zip(shard.entries, sources, matches, strict=True)
        ]

    def _find(self, entry: InputRow, source: str, cells: int) -> _Match | None:
        key, find = keys.as_key(source) if entry.key is None else entry.key, self._database.execute
        if entry.repeats or not key:
            return None
        same_row = find(_SAME_ROW, (key, cells)).fetchone()
        same_key = same_row or find(_SAME_KEY, (key,)).fetchone()
        if not (found := same_key or find(_SAME_PLACE, (self._place(source),)).fetchone()):
            return None
        if same_key:
            self._matched[found[2]] = 1
        else:
            self.moved += 1
        return _Match(found[:2], bool(same_row), bool(same_key))

    def _compare(self, entry: InputRow, source: str, match: _Match, record: bytes) -> Previous:
        old_source, box, fields = msgpack.unpackb(record, use_list=False)
        result = Embedded(*fields)
        if box != entry.box:
            return Previous(None, False, match.same_key)
        if not match.same_row:
            result = result._replace(generation=self._run.generation + 1)
        if source != old_source and entry.stamp:  # A tar's members share a stamp.
            result = result._replace(validator="")
        is_current = not entry.problem and source == old_source and self._is_unchanged(entry, result)
        if is_current and entry.stamp != result.validator and entry.stamp:
            result = result._replace(validator=entry.stamp)
        return Previous(result, is_current, match.same_key)

    def _is_unchanged(self, entry: InputRow, result: Embedded) -> bool:
        """Without looking at the picture. A row of format 1 has no stamp, and goes by the start of its run."""
        if entry.is_text:
            return result.sha256 == hashlib.sha256(entry.source.encode()).hexdigest()
        if entry.stamp:
            is_older = self._before.format == 1 and entry.changed < self._before.created
            return result.validator == entry.stamp or (not result.validator and is_older)
        return self._trust_urls and result.validator != STALE

    def absent(self) -> Iterator[str]:
        """The keys that no row has matched."""
        with temporary.indexing():
            rows = self._database.execute("SELECT key, rowid FROM rows WHERE key != '' ORDER BY key")
            for key, group in itertools.groupby(rows, operator.itemgetter(0)):
                self.keys += 1
                if not any(self._matched[row] for _, row in group):
                    yield key


def _box_or_none(cell: object) -> Box | None:
    with contextlib.suppress(ValueError):
        return keys.as_box(cell)
    return None


def _digests(sources: Sequence[str], table: pa.Table | None) -> list[int]:
    """Of each row's source and filled cells, in any order of columns. They hold only within this process."""
    names = [] if table is None else [name for name in table.column_names if name not in OWN_COLUMNS]
    digests = list(map(hash, sources))
    for name in names:
        values: list[Any] = python_values(table[name])  # type: ignore[index]
        digests = [
            digest if value is None or value == "" else digest ^ hash(f"{name}\0{passwords.from_text(str(value))}")
            for digest, value in zip(digests, values, strict=True)
        ]
    return digests
