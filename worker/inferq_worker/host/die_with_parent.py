"""Starts a program that cannot outlive its parent, however that ends.

Run as a script, this asks Linux to kill the process when its parent goes, and then becomes the program.
"""

import contextlib
import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def tied(*command: str | os.PathLike[str]) -> list[str]:
    """The command line that runs `command` for no longer than the calling thread lives."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *map(str, command)]


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[2], sys.argv[2:])
