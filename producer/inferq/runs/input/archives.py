"""WebDataset tars, in which the files of one sample share a name up to its first dot."""

import itertools
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import pyarrow as pa

from inferq.display import printable, size, storable
from inferq.runs.input.rows import CHUNK_ROWS, Chunk, InputRow, Stamp, as_text, has_image_name, unreadable

SUFFIXES = (".tar", ".tar.gz", ".tgz")
_SIDECARS = ("txt", "cls", "json")
_CHUNK_BYTES = 8 << 20


class _Member(NamedTuple):
    name: str
    key: str
    extension: str
    size: int
    data: bytes | None


def read(
    name: str, file: IO[bytes], stamp: Stamp, max_bytes: int, text_bytes: float, skip: Callable[[], None]
) -> Iterator[Chunk]:
    """One row per image, with its sample's key and text files as columns. A chunk ends at `text_bytes` of those.

    Every member has the tar's own `stamp`, which costs nothing, unlike a hash of its bytes.
    """
    entries: list[InputRow] = []
    texts: list[dict[str, str]] = []
    held = text = 0
    for key, group in itertools.groupby(_members(name, file, max_bytes, skip), lambda member: member.key):
        members = list(group)
        sidecars = {
            each.extension: each.data.decode(errors="backslashreplace")
            for each in members
            if each.extension in _SIDECARS and each.data is not None
        }
        for member in members:
            if member.extension not in _SIDECARS:
                entries.append(_entry(name, member, stamp, max_bytes))
                texts.append({"key": key, **sidecars})
                held += member.size
                text += sum(map(len, sidecars.values()))
        if len(entries) >= CHUNK_ROWS or held >= _CHUNK_BYTES or text >= text_bytes:
            yield _chunk(entries, texts, text)
            entries, texts, held, text = [], [], 0, 0
    if entries:
        yield _chunk(entries, texts, text)


def _members(name: str, file: IO[bytes], max_bytes: int, skip: Callable[[], None]) -> Iterator[_Member]:
    try:
        with tarfile.open(fileobj=file, mode="r:*") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every member
                folder, slash, base = member.name.removeprefix("./").rpartition("/")
                stem, _, extension = base.partition(".")
                if member.isfile() and stem and (has_image_name(base) or extension.lower() in _SIDECARS):
                    content = archive.extractfile(member) if member.size <= max_bytes else None
                    data = content.read() if content else None
                    yield _Member(folder + slash + base, folder + slash + stem, extension.lower(), member.size, data)
                elif not member.isdir():
                    skip()
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise unreadable(name, f"it is damaged, cut short or not a tar ({cause})") from None


def _entry(name: str, member: _Member, stamp: Stamp, max_bytes: int) -> InputRow:
    source = storable(f"{name}#{member.name}")
    if member.data is None:
        cause = f"{printable(source, 300)} has {size(member.size)}, and the limit for an image is {size(max_bytes)}."
        return InputRow(source, problem=("too_large", cause))
    return InputRow(source, data=member.data, size=member.size, stamp=stamp.text, changed=stamp.changed)


def _chunk(entries: list[InputRow], texts: list[dict[str, str]], text_bytes: int) -> Chunk:
    names = [name for name in ("key", *_SIDECARS) if any(name in each for each in texts)]
    return Chunk(
        entries,
        pa.table({name: as_text(each.get(name) for each in texts) for name in names}),
        text_bytes // len(entries),
    )
