"""Notices when many URLs lead to one picture, as they do to a host's "photo removed" placeholder."""

import zlib
from collections import Counter
from collections.abc import Iterable

from inferq.runs.output import part_files
from inferq.runs.output.folder import Folder
from inferq.runs.output.state import Marker, Repeat

_HASH, _URL = 12, 4  # hexadecimal digits of each, for every row
_REMEMBERED = 100_000
_FEWEST, _LEAST_SHARE, _SHOWN = 5, 0.001, 3


def encode(rows: Iterable[tuple[str, str | None]]) -> str | None:
    """For a marker, from each row's source and hash."""
    urls = ((source, sha256) for source, sha256 in rows if sha256 and source[:4].lower() == "http")
    return "".join(f"{sha256[:_HASH]}{zlib.crc32(url.encode()) >> 16:04x}" for url, sha256 in urls) or None


class Repeats:
    """Forgets rare pictures as it goes, so a count may be a little low."""

    def __init__(self) -> None:
        self._first_urls: dict[str, str] = {}
        self._others: Counter[str] = Counter()
        self._parts: dict[str, int] = {}

    def add(self, marker: Marker) -> None:
        text = marker.contents or ""
        for at in range(0, len(text), _HASH + _URL):
            content, url = text[at : at + _HASH], text[at + _HASH : at + _HASH + _URL]
            if self._first_urls.setdefault(content, url) != url:
                self._others[content] += 1
                self._parts[content] = marker.part
        if len(self._first_urls) > _REMEMBERED:
            self._others = Counter(dict(self._others.most_common(_REMEMBERED // 100)))
            self._first_urls = {content: self._first_urls[content] for content in self._others}
            self._parts = {content: self._parts[content] for content in self._others}

    async def commonest(self, folder: Folder, rows: int) -> tuple[Repeat, ...]:
        found = []
        for content, others in self._others.most_common(_SHOWN):
            if others + 1 >= max(_FEWEST, _LEAST_SHARE * rows):
                metadata = await part_files.read_metadata(folder, self._parts[content])
                for row in metadata.select(["source", "content_sha256"]).to_pylist() if metadata else ():
                    if (row["content_sha256"] or "").startswith(content):
                        found.append(Repeat(sha256=row["content_sha256"], count=others + 1, example=row["source"]))
                        break
        return tuple(found)
