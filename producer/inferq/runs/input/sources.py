"""Turns what a caller names (images, URLs, folders, prefixes, archives, manifests) into one stream of rows."""

import contextlib
import functools
import itertools
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa

from inferq.display import no_such_source, printable, redact, storable
from inferq.errors import InferqError
from inferq.locations import has_image_name, is_data_uri, is_remote, is_url, starts_like_image, unread_format
from inferq.policy import Policy, path_of
from inferq.runs import passwords
from inferq.runs.input import archives, files, folders, keys, manifests, samples
from inferq.runs.input.cells import Cells, inline_entry, location_entry
from inferq.runs.input.files import File, LocalFile, S3File
from inferq.runs.input.given import Copy
from inferq.runs.input.rows import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    Chunk,
    InputRow,
    Unreadable,
    distinct,
    unread_entry,
    unreadable,
    with_columns,
)
from inferq.runs.input.s3_reader import S3Reader
from inferq.runs.options import Options
from inferq.settings import Settings
from inferq.storage.layout import split_uri

STDIN = "-"

Found = Iterable[InputRow | Chunk]


class Sources:
    """Can be read any number of times, and gives the same rows in the same order. Reading blocks."""

    def __init__(
        self,
        names: Sequence[str | Copy],
        options: Options,
        out: str,
        settings: Settings,
        s3: S3Reader,
        read_local: bool,
    ) -> None:
        self.names = names
        self.skipped = 0
        """How many files the last reading passed over."""
        self.damage: str | None = None
        """Why it could not read one of the shards whole, if so."""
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
        self._pipe: Copy | None = None
        self._contents: dict[str, folders.Content] = {}
        self._last_archive: samples.Samples | None = None
        self._chunk_bytes: float = CHUNK_BYTES

    def check(self) -> None:
        """Raises now what would otherwise stop the run when it came to a source, or fail all of its rows."""
        for name in filter(None, map(self._local_name, self.names)):
            if not self._read_local:
                raise InferqError("forbidden", f"{redact(name)} is a local path. Give URLs or s3:// sources.")
            if name != STDIN and not os.path.lexists(self._path(name)):
                raise InferqError("bad_input", no_such_source(name))
        if "" in self.names:
            raise InferqError("bad_input", no_such_source(""))
        first = self._first_workable()
        if self._options.key is not None:
            self.key_column = keys.find_column(first, self._options.key, "--key")
        if self._options.box_column is not None:
            self.box_column = keys.find_column(first, self._options.box_column, "--box-column")
        if self.key_column or self.box_column:
            self._first_workable()

    def _first_workable(self) -> Chunk:
        rows, problem = 0, None
        for chunk in self.chunks():
            if any(not entry.problem for entry in chunk.entries):
                return chunk
            rows, problem = rows + len(chunk.entries), problem or chunk.entries[0].problem
        if problem:
            summary = f"None of the {rows:,} rows of {self.label} can be embedded. The first: " if rows > 1 else ""
            hint = " For a column of texts, give --text-column." if self._options.column else ""
            raise InferqError(problem[0], summary + passwords.from_text(problem[1]) + hint)
        passed = f" ({self.skipped:,} other files were passed over)" if self.skipped else ""
        wanted = "images" if self._options.text_column is None else "tables with rows"
        raise InferqError("bad_input", f"There are no {wanted} in {self.label}{passed}.")

    def count(self, most: int) -> int:
        """The rows, or some number from `most` on."""
        rows, chunks = 0, self._plain_chunks(CHUNK_BYTES)
        while rows < most and (chunk := next(chunks, None)):
            rows += len(chunk.entries)
        return rows

    @property
    def label(self) -> str:
        first = self.names[0]
        shown = f"the {first.label}" if isinstance(first, Copy) else redact(passwords.from_text(first))
        more = f" and {len(self.names) - 1:,} more" if self.names[1:] else ""
        return ("standard input" if first == STDIN else shown) + more

    def chunks(self, chunk_bytes: int | None = CHUNK_BYTES) -> Iterator[Chunk]:
        chunks = self._plain_chunks(chunk_bytes)
        chunks = keys.with_keys(chunks, self.key_column) if self.key_column else chunks
        return keys.with_boxes(chunks, self.box_column) if self.box_column else chunks

    def _plain_chunks(self, chunk_bytes: int | None) -> Iterator[Chunk]:
        self.skipped, self.damage, self._chunk_bytes = 0, None, chunk_bytes or math.inf
        found = itertools.chain.from_iterable(map(self._expand, self.names))
        for single, group in itertools.groupby(found, lambda each: isinstance(each, InputRow)):
            if not single:
                yield from (each for each in group if isinstance(each, Chunk) and each.entries)
                continue
            self._refuse_if_text()
            entries = (each for each in group if isinstance(each, InputRow))
            while batch := list(itertools.islice(entries, CHUNK_ROWS)):
                yield Chunk(batch)

    def _expand(self, name: str | Copy) -> Found:
        if isinstance(name, Copy):
            return self._copy(name)
        if name.startswith("s3://"):
            return self._in_s3(name)
        if is_data_uri(name):
            return [inline_entry(name, None, self._settings.max_image_bytes)]
        if self._local_name(name):
            return self._on_disk(name)
        if manifests.suffix(path := name.partition("?")[0]) in manifests.SUFFIXES or archives.is_archive(path):
            raise InferqError("bad_input", f"{redact(name)} is not an image. Download it, and name the file.")
        return [location_entry(name, self._here, self._read_local)]

    @staticmethod
    def _local_name(name: str | Copy) -> str | None:
        return name if isinstance(name, str) and not is_remote(name) else None

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._here / (path_of(name) if is_url(name) else name)))

    def _is_pipe(self, name: str) -> bool:
        return name == STDIN or self._path(name).is_fifo()

    def _on_disk(self, name: str) -> Found:
        file = LocalFile(self._path(name))
        with _errors_named(name):
            if self._is_pipe(name):
                return self._copy(self._piped(name))
            if file.path.is_dir():
                return self._folder(file.name.rstrip("/") + "/", functools.partial(files.walk, file.path, self._out))
            if archives.is_archive(name):
                return self._shard(file, self._archive(file))
            if has_image_name(name) or (manifests.suffix(name) not in manifests.SUFFIXES and file.may_be_image()):
                return [file.entry()]
        return [unread_entry(file.name)] if unread_format(name) else self._manifest(name, file)

    def _piped(self, name: str) -> Copy:
        """A pipe or standard input could be read only once."""
        if sum(map(self._is_pipe, filter(None, map(self._local_name, self.names)))) > 1:
            raise InferqError("bad_input", "Only one source can be standard input or a pipe.")
        if name == STDIN and sys.stdin.isatty():
            raise InferqError("bad_input", "The source - is standard input, but nothing is piped to it.")
        if self._pipe is None:
            with open(sys.stdin.fileno() if name == STDIN else self._path(name), "rb", closefd=name != STDIN) as pipe:
                label, what = "standard input" if name == STDIN else name, "A copy of the piped manifest"
                self._pipe = Copy(label, what, functools.partial(shutil.copyfileobj, pipe))
        return self._pipe

    def _in_s3(self, uri: str) -> Found:
        if has_image_name(uri):
            return [InputRow(uri, uri)]
        # A caller who may not read local files acts through another's credentials, and is held to the workers' policy.
        if not self._read_local and not Policy(self._settings.fetch_allow).allows_s3(uri):
            raise InferqError("fetch_denied", f"{printable(uri, 300)} is outside INFERQ_FETCH_ALLOW.")
        stored = self._s3.head(uri) if split_uri(uri)[1] and not uri.endswith("/") else None
        if stored is None:
            prefix = uri.rstrip("/") + "/"
            return self._folder(prefix, functools.partial(files.listing, self._s3, prefix, self._out))
        file = S3File(self._s3, stored)
        if archives.is_archive(uri):
            return self._shard(file, self._archive(file))
        if stored.size and starts_like_image(self._s3.read(uri, 0, 16)):
            return [InputRow(uri, uri)]
        return [unread_entry(uri)] if unread_format(uri) else self._manifest(uri, file)

    def _folder(self, folder: str, listing: Callable[[Callable[[], None]], Iterator[File]]) -> Found:
        of_text = self._options.text_column is not None
        with _errors_named(folder):
            if folder not in self._contents:
                self._contents[folder] = folders.content_of(folder, listing(lambda: None), of_text=of_text)
            content = self._contents[folder]
            for file in listing(self._skip):
                name = file.name
                if content == "pictures" and folders.is_picture(file):
                    yield unread_entry(name) if unread_format(name) else file.entry()
                elif folders.is_archive(file, content):
                    yield from self._shard(file, self._archive(file))
                elif folders.is_table(file, folder, content):
                    partition = functools.partial(_with_constants, folders.partition(file, folder))
                    yield from self._shard(file, map(partition, self._manifest(name, file)))
                else:
                    self._skip()

    def _shard(self, file: File, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """What cannot be read of it is one failed row."""
        try:
            yield from chunks
        except Unreadable as error:
            self.damage = self.damage or error.message
            yield Chunk([InputRow(storable(file.name), problem=(error.code, error.message))])

    def _archive(self, file: File) -> Iterator[Chunk]:
        with _errors_named(file.name), file.open() as stream:
            try:
                archive = archives.opened(stream)
            except archives.ERRORS as error:
                raise samples.damaged(file.name, error) from None
            index = self._last_archive
            if index is None or (index.file.name, index.stamp) != (file.name, file.stamp()):
                index = samples.Samples(file, archive, self._settings.max_image_bytes, self._options.encoding)
                self._last_archive = index
            if not index.images and not index.damage and isinstance(archive, archives.Zip):
                yield from self._zipped_manifests(file, archive)
                return
            self._refuse_if_text()
            yield from index.chunks(archive, self._chunk_bytes)
        self.skipped += index.skipped
        if index.damage:
            raise index.damage

    def _zipped_manifests(self, file: File, archive: archives.Zip) -> Iterator[Chunk]:
        members = [each for each in archive.members() if not any(map(files.is_hidden, each.name.split("/")))]
        for member in members:
            suffix, name = manifests.suffix(member.name), f"{file.name}#{member.name}"
            if suffix not in manifests.SUFFIXES or (suffix == ".txt" and members[1:]):
                self._skip()
                continue
            try:
                yield from self._rows(name, name, archive.open(member), file.folder)
            except archives.ERRORS as error:
                raise samples.damaged(file.name, error) from None

    def _copy(self, copy: Copy) -> Iterator[Chunk]:
        return self._rows(copy.label, copy.label, copy.path.open("rb"), self._here)

    def _manifest(self, shown: str, file: File) -> Iterator[Chunk]:
        with _errors_named(shown):
            yield from self._rows(shown, file.name, file.open(), file.folder)

    def _rows(self, shown: str, label: str, stream: IO[bytes], base: Path | str) -> Iterator[Chunk]:
        self.manifest_folders.add(storable(str(base)))
        options, is_text = self._options, self._options.text_column is not None
        wanted = options.text_column if is_text else options.column
        cells = Cells(wanted, is_text, base, label, self._read_local, self._settings.max_image_bytes)
        with stream:
            yield from manifests.read(shown, stream, cells, options.encoding, self._chunk_bytes)

    def _refuse_if_text(self) -> None:
        if self._options.text_column is not None:
            raise InferqError("bad_input", f"--text-column reads tables, and {self.label} has images.")

    def _skip(self) -> None:
        self.skipped += 1


@contextlib.contextmanager
def _errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(str(error.filename or name), error.strerror) from None


def _with_constants(values: dict[str, str | None], chunk: Chunk) -> Chunk:
    own = [] if chunk.columns is None else chunk.columns.column_names
    values = {name: value for name, value in values.items() if name not in own}
    names = distinct([*own, *map(storable, values)])[len(own) :]
    added = {
        name: pa.repeat(pa.scalar(value and storable(value), pa.string()), len(chunk.entries))
        for name, value in zip(names, values.values(), strict=True)
    }
    return Chunk(chunk.entries, with_columns(chunk.columns, added), chunk.row_bytes, chunk.source_column)
