"""Makes the process give freed memory back to the system. Only glibc needs telling."""

import ctypes

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure() -> None:
    """Left alone, glibc raises both thresholds as large blocks are freed, until each thread's heap keeps 64 MB."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def trim() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
