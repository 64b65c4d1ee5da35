"""Files, on disk or in S3, and the order in which a folder or a prefix gives them."""

import errno
import math
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from inferq.display import no_such_source, printable, redact, storable
from inferq.errors import InferqError
from inferq.locations import lacks_scheme, starts_like_image
from inferq.runs.input.rows import InputRow, looks_like_location, unreadable
from inferq.runs.input.s3_reader import S3Reader
from inferq.storage.s3 import Stored


class Stamp(NamedTuple):
    """`text` changes whenever a file does, and `changed` is no earlier than that."""

    text: str
    changed: float


class File(Protocol):
    @property
    def name(self) -> str:
        """Its absolute path, or its URI."""

    @property
    def folder(self) -> Path | str: ...

    def open(self) -> IO[bytes]: ...

    def stamp(self) -> Stamp: ...

    def may_be_image(self) -> bool:
        """For a file whose name does not say."""

    def entry(self) -> InputRow: ...


class LocalFile(NamedTuple):
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def folder(self) -> Path:
        return self.path.parent

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def stamp(self) -> Stamp:
        return _stamp(self.path.stat())

    def may_be_image(self) -> bool:
        if not (self.path.is_file() and os.access(self.path, os.R_OK)):
            return False
        with self.open() as file:
            return starts_like_image(file.read(16))

    def entry(self) -> InputRow:
        return file_entry(str(self.path), self.path)


class S3File(NamedTuple):
    s3: S3Reader
    stored: Stored

    @property
    def name(self) -> str:
        return self.stored.uri

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0] + "/"

    def open(self) -> IO[bytes]:
        return self.s3.open(self.stored)

    def stamp(self) -> Stamp:
        return Stamp(self.stored.etag, math.inf)

    def may_be_image(self) -> bool:
        """Looking would take a request for each, so a key with no extension counts as one."""
        return bool(self.stored.size) and not Path(self.name).suffix

    def entry(self) -> InputRow:
        return InputRow(self.name, self.name, None, None, self.stored.size, None, *self.stamp())


def _stamp(found: os.stat_result) -> Stamp:
    """Copying and unpacking can keep a file's mtime, but not its ctime. Swapping folders keeps both."""
    return Stamp(f"{found.st_ino}-{found.st_mtime_ns}-{found.st_ctime_ns}", found.st_ctime)


def file_entry(source: str, path: Path) -> InputRow:
    source = storable(source)
    try:
        found = path.stat()
    except (OSError, ValueError) as error:
        if not isinstance(error, PermissionError) and (lacks_scheme(source) or not looks_like_location(source)):
            return InputRow(source, problem=("bad_input", no_such_source(source)))
        cause = getattr(error, "strerror", None) or error
        return InputRow(source, problem=("fetch_failed", f"{redact(str(path))} cannot be read: {cause}."))
    if not stat.S_ISREG(found.st_mode):
        return InputRow(source, problem=("bad_input", f"{printable(str(path), 300)} is not a regular file."))
    return InputRow(source, "", path, None, found.st_size, None, *_stamp(found))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def walk(folder: Path, out: str, skip: Callable[[], None], above: frozenset[Path] = frozenset()) -> Iterator[File]:
    """By name, recursively, and leaving out the folder `out`. `skip` is called for what is hidden, or a loop."""
    real = folder.resolve()
    if real in above or (above and str(real) == out):
        return
    try:
        with os.scandir(folder) as listing:
            children = sorted((each.name, _is_folder(each)) for each in listing)
    except OSError as error:
        raise unreadable(str(error.filename or folder), error.strerror) from None
    for name, is_folder in children:
        if is_folder is None or is_hidden(name):
            skip()
        elif is_folder:
            yield from walk(folder / name, out, skip, above | {real})
        else:
            yield LocalFile(folder / name)


def _is_folder(entry: os.DirEntry[str]) -> bool | None:
    """None for a link that leads back to itself."""
    try:
        return entry.is_dir()
    except OSError as error:
        return None if error.errno == errno.ELOOP else False


def listing(s3: S3Reader, prefix: str, out: str, skip: Callable[[], None]) -> Iterator[File]:
    """Like `walk`, by key."""
    empty = True
    for stored in s3.objects(prefix):
        empty = False
        if stored.uri.endswith("/") or (out != prefix and stored.uri.startswith(out)):
            continue
        if any(map(is_hidden, stored.uri[len(prefix) :].split("/"))):
            skip()
        else:
            yield S3File(s3, stored)
    if empty:
        raise InferqError("bad_input", f"There is nothing at {printable(prefix.rstrip('/'), 300)} {s3.where(prefix)}")
