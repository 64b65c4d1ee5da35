"""Notices work that hangs."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from inferq_worker.work.item import Item


class Watchdog:
    """Knows what each thread is in the middle of, and since when."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[float, Sequence[Item]]] = {}

    @contextlib.contextmanager
    def running(self, items: Sequence[Item]) -> Iterator[None]:
        thread = threading.get_ident()
        self._running[thread] = time.monotonic(), items
        try:
            yield
        finally:
            del self._running[thread]

    def overdue(self, seconds: float) -> list[Sequence[Item]]:
        late = [items for since, items in list(self._running.values()) if time.monotonic() - since > seconds]
        # A Python model's calls run in the name of one item of its batch, which is no more to blame than the others.
        return [items for items in late if not items or not any({*items} < {*other} for other in late)]
