"""Temporary files, and the error for a disk that has no room for them."""

import contextlib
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
