"""Temporary files, and the error for a disk that has no room for them."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator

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


@contextlib.contextmanager
def indexing() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise TemporaryFileError(
            "bad_input",
            f"The index of the run's keys cannot be written ({error}). "
            "Make room in TMPDIR, or without that in /var/tmp, then repeat the command.",
        ) from None
