"""Tells a fault of the machine, such as a full disk, from a fault of the model."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from inferq.display import printable
from inferq.errors import InferqError, WorkerFault

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK = (*NO_ROOM, errno.EROFS, errno.EIO, errno.EMFILE, errno.ENFILE)
# The words of C++, ONNX Runtime's arena, CUDA, cuBLAS and cuDNN, and the system.
_NO_MEMORY = re.compile(
    "bad_alloc|Failed to allocate memory|Available memory of|out of memory|_ALLOC(ATION)?_FAILED|Cannot allocate memory"
)


def disk_fault(number: int, where: object) -> WorkerFault:
    return WorkerFault(
        printable(f"{where} cannot be used: {os.strerror(number)}. Make room on its disk, or make it writable.")
    )


def raise_if_disk(error: BaseException, folder: object = "A temporary folder") -> None:
    """Raises WorkerFault if the disk is behind `error`. `folder` is named where the error names no file."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, InferqError):
        if isinstance(cause, OSError) and cause.errno:
            # A firewall denies permission too, but names no file.
            if cause.errno in _DISK or (cause.errno == errno.EACCES and cause.filename):
                raise disk_fault(cause.errno, cause.filename2 or cause.filename or folder) from None
            if "No usable temporary directory" in str(cause):
                raise WorkerFault(f"{cause.strerror}. Make room in one, or set TMPDIR.") from None
        else:  # Libraries in Rust and C++ keep only the system's words.
            for number in _DISK:
                if os.strerror(number) in str(cause):
                    raise disk_fault(number, folder) from None
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)


@contextmanager
def writing(folder: object = "A temporary folder") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_disk(error, folder)
        raise


def raise_if_memory(error: Exception, model: str, provider: str) -> None:
    """Raises WorkerFault if loading the model failed for lack of memory."""
    found = _NO_MEMORY.search(str(error))
    if found or isinstance(error, MemoryError):
        raise WorkerFault(
            f"{model} does not load on {provider} for lack of memory ({found[0] if found else 'MemoryError'}). "
            "Free some, start fewer processes with --workers, or give the model a pool of larger workers."
        ) from None
