"""The memory for decoding large pictures, shared by all worker processes of a host or container.

Each claim is a locked file, with its bytes in its name and its place in the line as its content. It is granted once
it fits beside all that are ahead of it. The kernel drops the lock of a process that is killed, and a claim that its
process has stopped touching is passed over, so no process can hold up the others.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from inferq.errors import WorkerFault

_SHARED_MEMORY = "/dev/shm"  # Each container has its own, while several may share INFERQ_HOME.
_POLL_SECONDS = 0.05


class Budget:
    """Processes on one host that give the same `total` share it. A claim lapses after `patience` seconds untouched."""

    def __init__(self, total: int, patience: float) -> None:
        self.total = total
        self._patience = patience
        self._prefix = f"inferq-decoding-{os.getuid()}-{socket.gethostname()}-{total}-"

    async def spend[T](self, count: int, start: Callable[[], asyncio.Future[T]]) -> T:
        """Calls `start` once `count` bytes are free. They are held until its work ends, even if nobody waits."""
        with contextlib.ExitStack() as held:
            folder = Path(_SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else tempfile.gettempdir())
            try:
                claim = held.enter_context(
                    contextlib.closing(_Claim(folder, f"{self._prefix}{count}-", self._patience))
                )
                while count + self._ahead_of(claim) > self.total:
                    await asyncio.sleep(_POLL_SECONDS)
            except OSError as error:
                raise WorkerFault(
                    f"The worker cannot claim memory for decoding in {folder}: {error.strerror}. Make room there."
                ) from None
            work = start()
            release = held.pop_all().close
        work.add_done_callback(lambda _: release())
        return await asyncio.shield(work)

    def _ahead_of(self, claim: _Claim) -> int:
        own, ahead = (claim.place(), claim.path), 0
        for path in claim.path.parent.glob(f"{self._prefix}*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                if path == claim.path or status.st_uid != os.getuid():
                    continue
                lapsed = time.time() - status.st_mtime > self._patience
                with path.open("rb") as file:
                    try:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        # One that is still taking its place may turn out to be ahead.
                        if not lapsed and (int(file.read() or 0), path) < own:
                            ahead += int(path.name.removeprefix(self._prefix).partition("-")[0])
                    else:
                        if lapsed:  # A new one is about to be locked.
                            path.unlink()
        return ahead


class _Claim:
    def __init__(self, folder: Path, prefix: str, patience: float) -> None:
        self._file, name = tempfile.mkstemp(prefix=prefix, dir=folder)
        self.path = Path(name)
        self._patience = patience
        self._place = self._asked = 0
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._touch()

    def _touch(self) -> None:
        os.utime(self._file)
        self._timer = asyncio.get_running_loop().call_later(self._patience / 10, self._touch)

    def place(self) -> int:
        """Its place in the line. After a freeze, in which others may have passed it, it goes to the back."""
        now = time.monotonic_ns()
        if not self._place or now - self._asked > self._patience * 1e9 / 2:
            self._place = now
            os.pwrite(self._file, b"%020d" % now, 0)
        self._asked = now
        return self._place

    def close(self) -> None:
        self._timer.cancel()
        self.path.unlink(missing_ok=True)
        os.close(self._file)
