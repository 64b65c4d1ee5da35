"""Threads that work through items in batches: jobs before bulk rows, and only like with like."""

import asyncio
import contextlib
import math
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from inferq.concurrency.coalescer import settle
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.work.backlog import Lane
from inferq_worker.work.item import Item

_INLINE_SECONDS = 0.0002
_FIRST_REGROW_SECONDS, _LAST_REGROW_SECONDS = 1.0, 300.0


@dataclass(frozen=True)
class BatchPolicy:
    """A batch has at most `rows` rows, and no more than take about `seconds`. It waits up to `delay` to fill.

    Threads that are `low_priority` give way to the process's others when cores are short.
    Batches that will be `padded` to a power of two aim for one.
    Work that `may_run_inline` takes the same time whatever its values. It is done on the event loop if that is quicker
    than waking a thread, which saves a tiny job a twentieth of its round trip.
    """

    threads: int
    rows: int
    seconds: float
    delay: float = 0
    low_priority: bool = False
    padded: bool = False
    may_run_inline: bool = False


@dataclass(slots=True)
class _Entry[P, R]:
    item: Item
    payload: P
    rows: int
    future: asyncio.Future[R]
    since: float
    most: int | None


class Batcher[P, R]:
    """`work` gets the payloads of a batch and answers for each; an exception in place of an answer fails one item.

    If `work` itself raises, the batch is halved until the guilty item is alone. With `together=False` a thread
    still takes a batch at a time, which saves wake-ups, but gives `work` one payload per call. Each thread spends its
    life inside a `within()` of its own.
    """

    def __init__(
        self,
        stage: str,
        work: Callable[[list[P]], Sequence[R | Exception]],
        policy: BatchPolicy,
        watchdog: Watchdog,
        *,
        together: bool = True,
        within: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._stage = stage
        self._work = work
        self._watchdog = watchdog
        self._together = together
        self._loop = asyncio.get_running_loop()
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[Lane, dict[Hashable, deque[_Entry[P, R]]]] = {lane: {} for lane in Lane}
        self._signalled = self._closed = False
        self._most_rows = policy.rows
        self._regrow_at, self._regrow_seconds = -math.inf, _FIRST_REGROW_SECONDS
        self.policy = policy
        self.row_seconds: float | None = None
        self.busy_seconds = self.waited_seconds = 0.0
        self.batch_sizes: Counter[int] = Counter()

        def live() -> None:
            with within():
                self._serve()

        for _ in range(policy.threads):
            threading.Thread(target=live, name=stage, daemon=True).start()

    @property
    def rows(self) -> int:
        """The size of batch that it now aims for."""
        rows = max(1, int(self.policy.seconds / (self.row_seconds or self.policy.seconds)))
        return min(self._most_rows, 1 << round(math.log2(rows)) if self.policy.padded else rows)

    def submit(
        self, item: Item, payload: P, key: Hashable = None, rows: int = 1, most: int | None = None
    ) -> asyncio.Future[R]:
        """Only items with equal `key` share a batch, which has `most` rows if that is given."""
        future: asyncio.Future[R] = self._loop.create_future()
        entry = _Entry(item, payload, rows, future, time.monotonic(), most)
        with self._changed:
            self._queues[item.delivery.lane].setdefault(key, deque()).append(entry)
        if not self._signalled:
            # Threads are woken once this turn of the loop is over, when all that arrived together is queued.
            self._signalled = True
            self._loop.call_soon(self._signal)
        return future

    def _signal(self) -> None:
        self._signalled = False
        with self._changed:
            batch = self._take() if self._fits_inline() else None
            if batch is None:
                self._changed.notify()
        if batch:
            _answer(batch, self._run(batch))

    def _fits_inline(self) -> bool:
        jobs = self._queues[Lane.JOBS]
        if not self.policy.may_run_inline or self.row_seconds is None or len(jobs) != 1:
            return False
        (queue,) = jobs.values()
        most = _INLINE_SECONDS / self.row_seconds
        return len(queue) <= most and sum(entry.rows for entry in queue) <= most

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.nice(10 * self.policy.low_priority)  # On Linux this is the thread's own.
                Path("/proc/thread-self/comm").write_text(self._stage)  # for top and profilers
        while (batch := self._next()) is not None:
            answers = self._run(batch) if self._together and batch else self._run_each(batch)
            self._loop.call_soon_threadsafe(_answer, batch, answers)
            del batch, answers

    def _next(self) -> list[_Entry[P, R]] | None:
        with self._changed:
            while not self._closed:
                if not self._waiting():
                    self._changed.wait()
                elif (wait := self._time_to_fill()) > 0:
                    self._changed.wait(wait)
                else:
                    return self._take()
        return None

    def _waiting(self) -> dict[Hashable, deque[_Entry[P, R]]]:
        """The queues of the lane whose turn it is."""
        return self._queues[Lane.JOBS] or self._queues[Lane.BULK]

    def _time_to_fill(self) -> float:
        """How much longer the only batch may wait for more rows."""
        if not self.policy.delay:
            return 0
        queue, *others = self._waiting().values()
        if others or len(queue) >= self._most_rows or sum(entry.rows for entry in queue) >= self._most_rows:
            return 0
        return queue[0].since + self.policy.delay - time.monotonic()

    def _take(self) -> list[_Entry[P, R]]:
        """The next batch. The lock is held, and something waits."""
        queues = self._waiting()
        key, queue = next(iter(queues.items()))
        most = self.rows if self._together else min(self.rows, -(-len(queue) // self.policy.threads))
        if self.policy.delay and len(queue) < self._most_rows and len(queues) == 1:
            most = self._most_rows
        if queue[0].most:
            most = min(queue[0].most, self._most_rows)
        batch: list[_Entry[P, R]] = []
        rows = 0
        while queue and (not batch or rows + queue[0].rows <= most):
            if not (entry := queue.popleft()).future.done():
                batch.append(entry)
                rows += entry.rows
        now = time.monotonic()
        self.waited_seconds += sum((now - entry.since) * len(entry.item.ids) for entry in batch)
        del queues[key]
        if queue:
            queues[key] = queue
        if self._waiting():
            self._changed.notify()
        return batch

    def _run_each(self, batch: list[_Entry[P, R]]) -> list[R | Exception]:
        """Puts the rest of the batch back for other threads if it turns out slow."""
        answers: list[R | Exception] = []
        deadline = time.monotonic() + self.policy.seconds
        for entry in batch:
            if answers and time.monotonic() > deadline:
                with self._changed:
                    queue = self._queues[entry.item.delivery.lane].setdefault(None, deque())
                    queue.extendleft(reversed(batch[len(answers) :]))
                    self._changed.notify()
                del batch[len(answers) :]
                break
            answers += self._run([entry])
        return answers

    def _run(self, batch: list[_Entry[P, R]]) -> list[R | Exception]:
        rows, started = sum(entry.rows for entry in batch), time.perf_counter()
        try:
            with self._watchdog.running([entry.item for entry in batch]):
                answers = list(self._work([entry.payload for entry in batch]))
        except Exception as error:
            if len(batch) == 1:
                return [error]
            answers = self._run(batch[: len(batch) // 2]) + self._run(batch[len(batch) // 2 :])
            if not any(isinstance(answer, Exception) for answer in answers):
                self._shrink(rows // 2)
            return answers
        if self._most_rows < self.policy.rows and time.monotonic() > self._regrow_at:
            self._most_rows = min(2 * self._most_rows, self.policy.rows)
        seconds = time.perf_counter() - started
        each = seconds / max(rows, 1)
        self.row_seconds = each if self.row_seconds is None else 0.75 * self.row_seconds + 0.25 * each
        self.busy_seconds += seconds
        if self._together:
            self.batch_sizes[rows] += 1
        for entry in batch:
            entry.item.spent(self._stage, each * entry.rows)
            entry.item.batch_size = rows
        return answers

    def _shrink(self, rows: int) -> None:
        """No item was at fault, so perhaps the size was. Larger batches are tried again, but ever more rarely."""
        self._most_rows, now = max(1, min(self._most_rows, rows)), time.monotonic()
        if now > self._regrow_at:
            recurs = now < self._regrow_at + _LAST_REGROW_SECONDS
            self._regrow_seconds = (
                min(2 * self._regrow_seconds, _LAST_REGROW_SECONDS) if recurs else _FIRST_REGROW_SECONDS
            )
            self._regrow_at = now + self._regrow_seconds


def _answer[P, R](batch: list[_Entry[P, R]], answers: list[R | Exception]) -> None:
    for entry, answer in zip(batch, answers, strict=True):
        settle(entry.future, answer)
