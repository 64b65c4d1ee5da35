"""Keeps a download in memory while it is small and quick, and on disk otherwise."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO

from inferq.errors import WorkerFault

_IN_MEMORY = 1 << 20


class Spool:
    """`room` is how much may stay in memory."""

    def __init__(self) -> None:
        self.size = 0
        self.room = _IN_MEMORY
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None

    @property
    def in_memory(self) -> bool:
        return self._file is None

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[IO[bytes]]:
        """The file, to write to. It is buffered, since a raw one may take only a part of a write and not raise."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(self._chunks)
                self._chunks = []
            yield self._file
            self._file.flush()
        except OSError as error:
            folder = tempfile.tempdir or "its temporary folder"
            raise WorkerFault(f"The worker cannot keep a download in {folder}: {error.strerror}.") from None
        self.size = self._file.tell()

    def write(self, chunk: bytes) -> None:
        if self._file is None and self.size + len(chunk) <= self.room:
            self._chunks.append(chunk)
            self.size += len(chunk)
        else:
            with self.on_disk() as file:
                file.write(chunk)

    def read(self) -> bytes:
        if (file := self._file) is None:
            return b"".join(self._chunks)
        return os.pread(file.fileno(), self.size, 0)

    def clear(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # It tries once more to write what did not fit.
                self._file.close()
        self.size, self._chunks, self._file = 0, [], None
