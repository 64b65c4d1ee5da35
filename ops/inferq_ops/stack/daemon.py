"""Keeps Redis and MinIO running for as long as any command uses them.

Each user holds a shared lock on one file, which the kernel drops however that user ends. So the moment this process
gets the exclusive lock is the moment to stop. It reads its orders from standard input, and imports next to nothing.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from inferq_worker.host.die_with_parent import tied

_QUICK_DEATHS = 3
_STEADY_SECONDS = 10
_LONGEST_PAUSE = 5


class _Service:
    """One that keeps ending says so with a lock, which needs no room on the disk, while it waits for its next start."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders = orders
        self._failing = os.open(orders["failing"], os.O_RDONLY)
        self._quick_deaths = 0
        self._due: float | None = None
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        with contextlib.ExitStack() as files:
            log: IO[bytes] | int = subprocess.DEVNULL
            with contextlib.suppress(OSError):
                log = files.enter_context(Path(self._orders["log"]).open("ab"))
            self.process = subprocess.Popen(
                tied(*self._orders["command"]),
                env=self._orders["env"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def revive(self) -> None:
        if (status := self.process.poll()) is None:
            return
        now = time.monotonic()
        if self._due is None:
            quick = status not in (0, -signal.SIGKILL, -signal.SIGTERM) and now - self._started < _STEADY_SECONDS
            self._quick_deaths = self._quick_deaths + 1 if quick else 0
            self._due = now + min(0.1 * (2 ** min(self._quick_deaths, 10) - 1), _LONGEST_PAUSE)
            if self._quick_deaths >= _QUICK_DEATHS:
                fcntl.flock(self._failing, fcntl.LOCK_EX)
        if now >= self._due:
            self._due = None
            fcntl.flock(self._failing, fcntl.LOCK_UN)
            self._start()

    def end(self) -> None:
        try:
            self.process.wait(self._orders["stop_seconds"])
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def main() -> None:
    orders = json.load(sys.stdin)
    unused = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    users = os.open(orders["users"], os.O_RDONLY)

    def await_last_user() -> None:
        fcntl.flock(users, fcntl.LOCK_EX)
        unused.set()

    threading.Thread(target=await_last_user, daemon=True).start()
    services = [_Service(each) for each in orders["services"]]
    try:
        while not unused.wait(0.1):
            for service in services:
                service.revive()
    finally:
        with contextlib.suppress(OSError):
            Path(orders["notice"]).unlink()
        for service in services:
            service.process.terminate()
        for service in services:
            service.end()
        # Before the users' lock goes, so that the next user never takes this process for a running daemon.
        os.close(orders["lock"])


if __name__ == "__main__":
    main()
