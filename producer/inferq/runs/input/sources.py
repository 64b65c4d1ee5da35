"""Turns what a caller names (images, URLs, folders, prefixes, tars, manifests) into one stream of rows."""

import functools
import itertools
import math
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from inferq.display import printable, redact, storable
from inferq.errors import InferqError
from inferq.policy import Policy, path_of
from inferq.runs import passwords, temporary
from inferq.runs.input import keys, manifests, tars
from inferq.runs.input.rows import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Chunk,
    Column,
    InputRow,
    Stamp,
    cell_entry,
    file_entry,
    file_stamp,
    has_image_name,
    is_url,
    object_stamp,
    text_entry,
    unreadable,
)
from inferq.runs.input.s3_reader import S3Reader
from inferq.runs.options import Options
from inferq.settings import Settings
from inferq.storage.layout import split_uri

STDIN = "-"
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|....ftyp(hei[cx]|mif1|avif)", re.DOTALL
)


class Sources:
    """Can be read any number of times, and gives the same rows in the same order. Reading blocks."""

    def __init__(
        self, names: Sequence[str], options: Options, out: str, settings: Settings, s3: S3Reader, read_local: bool
    ) -> None:
        self.names = names
        self.skipped = 0
        """How many files the last reading passed over."""
        self.manifest_folders: set[str] = set()
        self.key_column: str | None = None
        self.box_column: str | None = None
        """Their names in the metadata, which `check` finds."""
        self._options = options
        self._out = out
        self._settings = settings
        self._s3 = s3
        self._read_local = read_local
        self._here = Path.cwd()
        self._stdin: Path | None = None
        self._chunk_bytes: float = CHUNK_BYTES

    def check(self) -> None:
        """Raises now what would otherwise stop the run when it came to a source."""
        for name in self.names:
            if name.startswith("s3://") or (is_url(name) and not name.startswith("file://")):
                continue
            if not self._read_local:
                raise InferqError("forbidden", f"{redact(name)} is a local path. Give URLs or s3:// sources.")
            if name != STDIN and not (name and os.path.lexists(self._path(name))):
                raise InferqError(
                    "bad_input", f"{redact(name) or 'An empty name'} is neither a URL nor a file or folder."
                )
        if (first := next(self.chunks(), None)) is None:
            passed = f" ({self.skipped:,} other files were passed over)" if self.skipped else ""
            wanted = "images" if self._options.text_column is None else "tables with rows"
            raise InferqError("bad_input", f"There are no {wanted} in {self.label}{passed}.")
        if self._options.key is not None:
            self.key_column = keys.find_column(first, self._options.key, "--key")
        if self._options.box_column is not None:
            self.box_column = keys.find_column(first, self._options.box_column, "--box-column")

    def count(self, most: int) -> int:
        """The rows, or some number from `most` on."""
        rows, chunks = 0, self._plain_chunks(CHUNK_BYTES)
        while rows < most and (chunk := next(chunks, None)):
            rows += len(chunk.entries)
        return rows

    @property
    def label(self) -> str:
        first = "standard input" if self.names[0] == STDIN else redact(passwords.from_text(self.names[0]))
        return first + (f" and {len(self.names) - 1:,} more" if self.names[1:] else "")

    def chunks(self, chunk_bytes: int | None = CHUNK_BYTES) -> Iterator[Chunk]:
        chunks = self._plain_chunks(chunk_bytes)
        chunks = keys.with_keys(chunks, self.key_column) if self.key_column else chunks
        return keys.with_boxes(chunks, self.box_column) if self.box_column else chunks

    def _plain_chunks(self, chunk_bytes: int | None) -> Iterator[Chunk]:
        self.skipped, self._chunk_bytes = 0, chunk_bytes or math.inf
        found = itertools.chain.from_iterable(map(self._expand, self.names))
        for single, group in itertools.groupby(found, lambda each: isinstance(each, InputRow)):
            if single and self._options.text_column is not None:
                raise self._not_a_table()
            if not single:
                yield from (each for each in group if isinstance(each, Chunk) and each.entries)
                continue
            entries = (each for each in group if isinstance(each, InputRow))
            while batch := list(itertools.islice(entries, CHUNK_ROWS)):
                yield Chunk(batch)

    def _expand(self, name: str) -> Iterable[InputRow | Chunk]:
        if name.startswith("s3://"):
            return self._in_s3(name)
        if is_url(name) and not name.startswith("file://"):
            if manifests.suffix(name.partition("?")[0]) in (*manifests.SUFFIXES, ".tar"):
                raise InferqError("bad_input", f"{redact(name)} is not an image. Download it, and name the file.")
            return [cell_entry(name, self._here, self._read_local)]
        try:
            return self._on_disk(name)
        except OSError as error:
            raise unreadable(name, error.strerror) from None

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._here / (path_of(name) if is_url(name) else name)))

    def _on_disk(self, name: str) -> Iterable[InputRow | Chunk]:
        path = self._path(name)
        if name != STDIN and path.is_dir():
            return self._walk(path, frozenset())
        if name == STDIN or path.is_fifo():
            label = "standard input" if name == STDIN else name
            return self._manifest(label, self._kept(None if name == STDIN else path).open("rb"), self._here)
        if name.lower().endswith(tars.SUFFIXES):
            return self._tar(str(path), file_stamp(path.stat()), path.open("rb"))
        if has_image_name(name) or (manifests.suffix(name) not in manifests.SUFFIXES and _starts_like_image(path)):
            return [file_entry(str(path), path)]
        return self._manifest(name, path.open("rb"), path.parent)

    def _kept(self, pipe: Path | None) -> Path:
        """A copy of a pipe or of standard input, which could be read only once."""
        if sum(name == STDIN or (not is_url(name) and self._path(name).is_fifo()) for name in self.names) > 1:
            raise InferqError("bad_input", "Only one source can be standard input or a pipe.")
        if pipe is None and sys.stdin.isatty():
            raise InferqError("bad_input", "The source - is standard input, but nothing is piped to it.")
        if self._stdin is None:
            with (
                pipe.open("rb") if pipe else open(sys.stdin.fileno(), "rb", closefd=False) as stream,
                temporary.writing("A copy of the piped manifest"),
                tempfile.NamedTemporaryFile(prefix="inferq-", delete=False) as copy,
            ):
                weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
                shutil.copyfileobj(stream, copy)
            self._stdin = Path(copy.name)
        return self._stdin

    def _walk(self, folder: Path, above: frozenset[Path]) -> Iterator[InputRow | Chunk]:
        real = folder.resolve()
        if real in above or (above and str(real) == self._out):
            return
        try:
            with os.scandir(folder) as listing:
                children = sorted((each.name, each.is_dir()) for each in listing)
            for name, is_folder in children:
                path = folder / name
                if _is_hidden(name):
                    self._skip()
                elif is_folder:
                    yield from self._walk(path, above | {real})
                elif name.lower().endswith(".tar"):
                    yield from self._tar(str(path), file_stamp(path.stat()), path.open("rb"))
                elif has_image_name(name) or _starts_like_image(path):
                    yield file_entry(str(path), path)
                else:
                    self._skip()
        except OSError as error:
            raise unreadable(str(error.filename or folder), error.strerror) from None

    def _in_s3(self, uri: str) -> Iterator[InputRow | Chunk]:
        if has_image_name(uri):
            yield InputRow(uri, uri)
            return
        # A caller who may not read local files acts through another's credentials, and is held to the workers' policy.
        if not self._read_local and not Policy(self._settings.fetch_allow).allows_s3(uri):
            raise InferqError("fetch_denied", f"{printable(uri, 300)} is outside INFERQ_FETCH_ALLOW.")
        stored = self._s3.head(uri) if split_uri(uri)[1] and not uri.endswith("/") else None
        if stored is None:
            yield from self._prefix(uri.rstrip("/") + "/")
        elif uri.lower().endswith(tars.SUFFIXES):
            yield from self._tar(uri, object_stamp(stored), self._s3.open(stored))
        elif stored.size and _IMAGE_START.match(self._s3.read(uri, 0, 16)):
            yield InputRow(uri, uri)
        else:
            yield from self._manifest(uri, self._s3.open(stored), uri.rpartition("/")[0] + "/")

    def _prefix(self, prefix: str) -> Iterator[InputRow | Chunk]:
        empty = True
        for stored in self._s3.objects(prefix):
            empty = False
            key = PurePosixPath(stored.uri[len(prefix) :])
            if stored.uri.endswith("/") or (self._out != prefix and stored.uri.startswith(self._out)):
                continue
            if any(map(_is_hidden, key.parts)):
                self._skip()
            elif key.suffix.lower() == ".tar":
                yield from self._tar(stored.uri, object_stamp(stored), self._s3.open(stored))
            elif has_image_name(key.name) or (stored.size and not key.suffix):
                stamp = object_stamp(stored)
                yield InputRow(stored.uri, stored.uri, size=stored.size, stamp=stamp.text, changed=stamp.changed)
            else:
                self._skip()
        if empty:
            raise InferqError("bad_input", f"There is nothing at {printable(prefix.rstrip('/'), 300)}.")

    def _manifest(self, name: str, file: IO[bytes], base: Path | str) -> Iterator[Chunk]:
        self.manifest_folders.add(storable(str(base)))
        with file:
            entry = functools.partial(cell_entry, base=base, read_local=self._read_local)
            of_text = self._options.text_column
            column = Column(self._options.column, entry) if of_text is None else Column(of_text, text_entry, True)
            yield from manifests.read(name, file, column, self._chunk_bytes)

    def _tar(self, name: str, stamp: Stamp, file: IO[bytes]) -> Iterator[Chunk]:
        with file:
            if self._options.text_column is not None:
                raise self._not_a_table()
            yield from tars.read(name, file, stamp, self._settings.max_image_bytes, self._chunk_bytes, self._skip)

    def _not_a_table(self) -> InferqError:
        return InferqError(
            "bad_input", f"--text-column reads CSV, TSV, JSON Lines and Parquet files, and {self.label} has images."
        )

    def _skip(self) -> None:
        self.skipped += 1


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def _starts_like_image(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(_IMAGE_START.match(file.read(16)))
