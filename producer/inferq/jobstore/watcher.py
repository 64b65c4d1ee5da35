"""Waits for any number of jobs on one Redis connection.

Workers announce ended jobs on a channel named after the start of their ids, which all jobs of one client share.
An announcement can be lost with a connection, so the records are also read again from time to time.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from inferq import records
from inferq.errors import InferqError
from inferq.jobstore import keys
from inferq.jobstore.connection import RedisConnection
from inferq.jobstore.jobs import JobStore

_REREAD_SECONDS = 2.0
_REREAD_RATE = 2000
_MOST_UNHEARD = 10_000


class Endings:
    """The jobs that have ended since `next` last answered: each id with its final record, or None if it has none."""

    def __init__(self) -> None:
        self._ended: list[tuple[str, bytes | None]] = []
        self._news = asyncio.Event()

    def add(self, job_id: str, record: bytes | None) -> None:
        self._ended.append((job_id, record))
        self._news.set()

    async def next(self) -> list[tuple[str, bytes | None]]:
        """Waits until there is at least one."""
        await self._news.wait()
        self._news.clear()
        ended, self._ended = self._ended, []
        return ended


class Watcher:
    def __init__(self, redis: RedisConnection, jobs: JobStore, own_prefix: str) -> None:
        self._redis = redis
        self._jobs = jobs
        self._prefix = own_prefix
        self._own = keys.NEWS + own_prefix
        self._listeners: dict[str, tuple[Endings, ...]] = {}
        self._channels: Counter[str] = Counter({self._own: 1})
        self._subscribed: set[str] = set()
        self._unread: dict[str, None] = {}
        self._unheard: set[str] = set()
        self._listening = False
        self._wake = asyncio.Event()
        self._pubsub: PubSub | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @contextlib.contextmanager
    def watching(self, ids: Sequence[str]) -> Iterator[Endings]:
        """Tells of each of the jobs at most once, while the block lasts."""
        listener = Endings()
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._read())]
        foreign = [keys.NEWS + each for each in {each[:8] for each in ids} if each != self._prefix]
        if foreign:
            self._channels += Counter(foreign)
        alone = (listener,)  # Shared, since an object for each job would soon set off the garbage collector.
        for each in ids:
            self._listeners[each] = self._listeners.get(each, ()) + alone
        if not self._unheard.issuperset(ids):
            self._reread(each for each in ids if each not in self._unheard)
        try:
            yield listener
        finally:
            if foreign:
                self._channels -= Counter(foreign)
                self._wake.set()
            for each in ids:
                if each in self._listeners and (rest := [e for e in self._listeners.pop(each) if e is not listener]):
                    self._listeners[each] = tuple(rest)

    def expect(self, ids: Iterable[str]) -> None:
        """Notes this client's jobs just before their submit. Until one is announced, there is no need to read it."""
        if self._listening and len(self._unheard) < _MOST_UNHEARD:
            self._unheard.update([each for each in ids if each.startswith(self._prefix)])

    def _reread(self, ids: Iterable[str]) -> None:
        self._unread.update((each, None) for each in ids if each in self._listeners)
        if self._unread:
            self._wake.set()

    async def _read(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            await self._follow_channels()
            ids, self._unread = list(self._unread), {}
            try:
                found = await self._jobs.read_many(ids)
            except InferqError:
                continue  # Waiters outlast an outage: the next sweep reads these again.
            for job_id, raw in zip(ids, found, strict=True):
                if raw is None or records.is_final(raw):
                    self._tell(job_id, raw)

    def _tell(self, job_id: str, raw: bytes | None) -> None:
        self._unheard.discard(job_id)
        for listener in self._listeners.pop(job_id, ()):
            listener.add(job_id, raw)

    async def _follow_channels(self) -> None:
        if self._pubsub is None or self._channels.keys() == self._subscribed:
            return
        pubsub, before, self._subscribed = self._pubsub, self._subscribed, set(self._channels)
        added, dropped = self._subscribed - before, before - self._subscribed
        with contextlib.suppress(RedisError, OSError):  # The listener meets the same fault, and starts afresh.
            if added:
                await pubsub.subscribe(*added)
            if dropped:
                await pubsub.unsubscribe(*dropped)

    async def _listen(self) -> None:
        while True:
            pubsub = self._redis.client.pubsub()
            try:
                await pubsub.subscribe(self._own)
                self._pubsub, self._subscribed = pubsub, {self._own}
                self._wake.set()
                await self._hear(pubsub)
            except RedisError, OSError:
                self._reread(self._listeners)
            finally:
                self._pubsub, self._listening = None, False
                self._unheard.clear()
                await pubsub.aclose()
            await asyncio.sleep(0.25)

    async def _hear(self, pubsub: PubSub) -> None:
        swept = heard = time.monotonic()
        while time.monotonic() - heard < 5 * _REREAD_SECONDS:
            message = await pubsub.get_message(timeout=_REREAD_SECONDS / 2)
            now = time.monotonic()
            if message is None:
                if now - heard > 2 * _REREAD_SECONDS:
                    await pubsub.ping()
            else:
                heard = now
                if message["type"] == "message":
                    lines = message["data"].split(b"\n")
                    for job_id, raw in zip(lines[::2], lines[1::2], strict=True):
                        self._tell(job_id.decode(), raw)
                elif message["type"] == "subscribe":
                    self._listening = True
                    prefix = message["channel"].decode().removeprefix(keys.NEWS)
                    self._reread(each for each in self._listeners if each.startswith(prefix))
            if now - swept > max(_REREAD_SECONDS, len(self._listeners) / _REREAD_RATE):
                swept = now
                self._unheard.clear()
                self._reread(self._listeners)

    async def close(self) -> None:
        # Asking a sentinel can swallow a cancellation, so it is repeated until it takes.
        while running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running, timeout=0.05)
        self._tasks = []
