"""Temporary files, and the error for a disk that has no room for them."""

import contextlib
import itertools
import os
import sqlite3
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO

from inferq.display import printable
from inferq.errors import InferqError


class TemporaryFileError(InferqError):
    """The fault lies with this machine's disk, not with the run."""


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    """Goes round the file's own block, since closing a file writes the rest of its buffer."""
    try:
        yield
    except OSError as error:
        folder = printable(tempfile.tempdir or "the temporary folder", 300)
        raise TemporaryFileError(
            "bad_input",
            f"{what} cannot be written in {folder}: {error.strerror}. "
            "Make room there or set TMPDIR to another folder, then repeat the command.",
        ) from None


def database() -> sqlite3.Connection:
    """An empty one that spills to a temporary file, which goes with it. One thread at a time may use it."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.executescript("PRAGMA page_size = 8192; PRAGMA cache_size = -32768; PRAGMA journal_mode = OFF")
    return connection


class Records:
    """Byte strings in a temporary file, in SQLite's folder, since /tmp is often in memory. One thread at a time."""

    def __init__(self) -> None:
        folder = os.environ.get("TMPDIR") or "/var/tmp"
        self._file = tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)

    def add(self, records: Sequence[bytes]) -> list[int]:
        """Answers where each starts."""
        starts = list(itertools.accumulate(map(len, records), initial=self._file.tell()))
        with indexing(OSError):
            self._file.write(b"".join(records))
            self._file.flush()
        return starts[:-1]

    def read(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Each span is a start and a length."""
        file = self._file.fileno()
        if sys.platform == "linux":  # The disk then fetches them all at once.
            for start, length in spans:
                os.posix_fadvise(file, start, length, os.POSIX_FADV_WILLNEED)
        return [os.pread(file, length, start) for start, length in spans]


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # What a full disk did not take is of no more use.
        file.close()


@contextlib.contextmanager
def indexing(fault: type[Exception] = sqlite3.OperationalError) -> Iterator[None]:
    try:
        yield
    except fault as error:
        raise TemporaryFileError(
            "bad_input",
            f"The index of the run's keys cannot be written ({error}). "
            "Make room in TMPDIR, or without that in /var/tmp, then repeat the command.",
        ) from None
