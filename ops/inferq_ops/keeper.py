"""Keeps Redis and MinIO running for as long as any command uses them.

Each user holds a shared lock on one file, which the kernel drops however that user ends. So the moment this process
gets the exclusive lock is the moment to stop. It reads its orders from standard input, and imports next to nothing.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from inferq_worker.lifeline import tied

_QUICK_DEATHS = 3


class _Service:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders = orders
        self.quick_deaths = 0
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        with Path(self._orders["log"]).open("ab") as log:
            self.process = subprocess.Popen(
                tied(*self._orders["command"]),
                env=self._orders["env"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def revive(self) -> None:
        if (status := self.process.poll()) is not None:
            self.quick_deaths = self.quick_deaths + 1 if status > 0 and time.monotonic() - self._started < 10 else 0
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
        while not unused.wait(0.1) and all(service.quick_deaths < _QUICK_DEATHS for service in services):
            for service in services:
                service.revive()
    finally:
        Path(orders["notice"]).unlink(missing_ok=True)
        for service in services:
            service.process.terminate()
        for service in services:
            service.end()
        # Before the users' lock goes, so that the next user never takes this process for a running keeper.
        os.close(orders["lock"])


if __name__ == "__main__":
    main()
