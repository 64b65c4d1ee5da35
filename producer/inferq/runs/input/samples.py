"""The images in an archive, each with the text files that share its name, as WebDataset has them."""

import weakref
from collections.abc import Iterator

import pyarrow as pa

from inferq.display import over_the_image_limit, printable, storable
from inferq.locations import has_image_name, unread_format
from inferq.runs import temporary
from inferq.runs.input import archives
from inferq.runs.input.archives import Archive, Member
from inferq.runs.input.files import File, LocalFile
from inferq.runs.input.rows import CHUNK_ROWS, Chunk, InputRow, Unreadable, as_text, unread_entry, unreadable

_SIDECARS = ("txt", "cls", "json")
_CHUNK_BYTES = 8 << 20
_SCHEMA = """
CREATE TABLE images (name TEXT, size INTEGER, at INTEGER);
CREATE TABLE sidecars (stem TEXT, extension TEXT, at INTEGER, text TEXT);
CREATE INDEX by_stem ON sidecars (stem);
"""
_OF_STEM = "SELECT rowid, extension, text FROM sidecars WHERE stem = ? ORDER BY abs(at - ?) DESC"


def damaged(name: str, error: Exception) -> Unreadable:
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
    return unreadable(name, f"it is cut short, damaged or not a tar or zip that inferq reads ({cause})")


class Samples:
    """An archive's index. It takes a pass of its own, since a caption may lie anywhere, and it is kept on disk."""

    def __init__(self, file: File, archive: Archive, max_bytes: int, encoding: str | None) -> None:
        self.file, self.stamp = file, file.stamp()
        self.images = 0
        self.damage: Unreadable | None = None
        self._max_bytes = max_bytes
        self._others = 0
        self._is_used = bytearray()
        self._database = temporary.database()
        weakref.finalize(self, self._database.close)
        with temporary.indexing():
            self._database.executescript(_SCHEMA)
            try:
                for member in archive.members():
                    self._add(member, archive, "utf-8-sig" if encoding is None else encoding)
            except archives.ERRORS as error:
                self.damage = damaged(file.name, error)

    def _add(self, member: Member, archive: Archive, encoding: str) -> None:
        name = storable(member.name.removeprefix("./"))
        stem, _, extension = name.rpartition(".")
        if member.at is None or name.rpartition("/")[2].startswith("."):
            self._others += 1
        elif has_image_name(name) or unread_format(name):
            if isinstance(archive, archives.Tar) and member.size:  # A cut member is no row.
                archive.read(Member(name, 1, member.at + member.size - 1))
            self._database.execute("INSERT INTO images VALUES (?, ?, ?)", (name, member.size, member.at))
            self.images += 1
        elif stem and extension.lower() in _SIDECARS and member.size <= self._max_bytes:
            text = storable(archive.read(member).decode(encoding, "backslashreplace"))
            self._database.execute(
                "INSERT INTO sidecars VALUES (?, ?, ?, ?)", (stem, extension.lower(), member.at, text)
            )
            self._is_used.append(0)
        else:
            self._others += 1

    @property
    def skipped(self) -> int:
        """The members that belong to no row. Known once `chunks` has ended."""
        return self._others + self._is_used.count(0)

    def chunks(self, archive: Archive, text_bytes: float) -> Iterator[Chunk]:
        """One row per image, with its key and text files as columns. A chunk ends at `text_bytes` of those."""
        entries: list[InputRow] = []
        texts: list[dict[str, str]] = []
        held = text = 0
        with temporary.indexing():
            for member in map(Member._make, self._database.execute("SELECT * FROM images ORDER BY rowid")):
                key, sidecars = self._sample(member)
                entries.append(self._entry(member, archive))
                texts.append({"key": key, **sidecars})
                held += member.size
                text += sum(map(len, sidecars.values()))
                if len(entries) >= CHUNK_ROWS or held >= _CHUNK_BYTES or text >= text_bytes:
                    yield _chunk(entries, texts, text)
                    entries, texts, held, text = [], [], 0, 0
        if entries:
            yield _chunk(entries, texts, text)

    def _sample(self, member: Member) -> tuple[str, dict[str, str]]:
        """`a.b.jpg` has the text files of `a.b.jpg`, `a.b` and `a`. Of several, the longest name and the nearest wins.

        Its key is the longest of the last two that has any.
        """
        folder, slash, base = member.name.rpartition("/")
        words, key, sidecars = base.split("."), member.name.rpartition(".")[0], {}
        for count in range(1, len(words) + 1) if self._is_used else ():
            stem = folder + slash + ".".join(words[:count])
            for row, extension, text in self._database.execute(_OF_STEM, (stem, member.at)):
                self._is_used[row - 1], sidecars[extension] = 1, text
                key = stem if count < len(words) else key
        return key, sidecars

    def _entry(self, member: Member, archive: Archive) -> InputRow:
        """Every member has the archive's own stamp, which costs nothing, unlike a hash of its bytes."""
        source = storable(f"{self.file.name}#{member.name}")
        if unread_format(member.name):
            return unread_entry(source)
        if member.size > self._max_bytes:
            return InputRow(
                source, problem=("too_large", over_the_image_limit(printable(source, 300), self._max_bytes))
            )
        entry = InputRow(source, size=member.size, stamp=self.stamp.text, changed=self.stamp.changed)
        if archive.is_plain and isinstance(self.file, LocalFile) and member.size:
            return entry._replace(path=self.file.path, offset=member.at)
        try:
            return entry._replace(data=archive.read(member))
        except archives.ERRORS as error:
            return InputRow(source, problem=("bad_input", unreadable(source, error).message))


def _chunk(entries: list[InputRow], texts: list[dict[str, str]], text_bytes: int) -> Chunk:
    names = [name for name in ("key", *_SIDECARS) if any(name in each for each in texts)]
    return Chunk(
        entries,
        pa.table({name: as_text(each.get(name) for each in texts) for name in names}),
        text_bytes // len(entries),
    )
