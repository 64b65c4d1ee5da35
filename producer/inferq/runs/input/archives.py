"""Reads the members of tar and zip files."""

import re
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol, Self

from inferq.runs.input import compression

ERRORS = (*compression.ERRORS, tarfile.TarError, zipfile.BadZipFile, RuntimeError, ValueError)

_NAME = re.compile(r"\.(zip|tar(\.(gz|bz2|xz|zst|zstd))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)


class Member(NamedTuple):
    """`at` is where its archive finds it, and None if it is a link or the like."""

    name: str
    size: int
    at: int | None


class Archive(Protocol):
    is_plain: bool
    """Whether a member's bytes lie as they are in the file, from `at` on."""

    def members(self) -> Iterator[Member]:
        """In their order, without folders. Raises on coming to a damaged place."""

    def read(self, member: Member) -> bytes:
        """Quick only if members are read in their order."""


def is_archive(name: str) -> bool:
    return bool(_NAME.search(name[-12:]))


def opened(file: IO[bytes]) -> Archive:
    return Zip(file) if compression.start_of(file).startswith((b"PK\x03\x04", b"PK\x05\x06")) else Tar(file)


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile takes a cut or damaged header for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.TruncatedHeaderError, tarfile.InvalidHeaderError:  # type: ignore[attr-defined]
            raise tarfile.ReadError("a header is incomplete or wrong") from None


class Tar:
    def __init__(self, file: IO[bytes]) -> None:
        self._stream = compression.decompressed(file)
        self.is_plain = self._stream is file

    def members(self) -> Iterator[Member]:
        # Tars that were joined end to end have zeros between them.
        archive = tarfile.TarFile(fileobj=self._stream, tarinfo=_Header, ignore_zeros=True)
        end = 0
        while found := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it remembers every member
            end = archive.offset
            if not found.isdir():
                yield Member(found.name, found.size, found.offset_data if found.isfile() else None)
        if archive.offset == end:
            raise EOFError("it has no end")

    def read(self, member: Member) -> bytes:
        self._stream.seek(member.at or 0)
        if len(data := self._stream.read(member.size)) < member.size:
            raise EOFError("unexpected end of data")
        return data


class Zip:
    is_plain = False

    def __init__(self, file: IO[bytes]) -> None:
        self.zip = zipfile.ZipFile(file)

    def members(self) -> Iterator[Member]:
        for at, found in enumerate(self.zip.infolist()):
            if found.flag_bits & 1:
                raise RuntimeError("it needs a password")
            if not found.is_dir():
                yield Member(found.filename.replace("\\", "/"), found.file_size, at)

    def open(self, member: Member) -> IO[bytes]:
        return self.zip.open(self.zip.infolist()[member.at or 0])

    def read(self, member: Member) -> bytes:
        with self.open(member) as file:
            return file.read(member.size)
