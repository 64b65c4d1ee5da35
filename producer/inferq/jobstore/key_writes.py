"""Redis's part in ordering the writes to a caller's key: who is writing it, and when it was deleted."""

from typing import Literal, NamedTuple

from inferq.concurrency.coalescer import Coalescer
from inferq.jobstore.connection import RedisConnection

Turn = Literal["alone", "contested", "busy", "deleted", "lost"]

_PATIENCE_SECONDS = 2
_REMEMBERED_SECONDS = 30 * 86_400


class KeyWrite(NamedTuple):
    """One `writer`'s write to a key. A worker's counts only while its `lease` stands and the job `work` is open."""

    key: str
    writer: str
    stamp: int
    deletes: bool
    lease: str | None
    work: str | None


class KeyWrites:
    """A write ends through `Leases.finish`, so that a job's write shares the script that ends the job."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self.begin = Coalescer(self._begin)
        """`busy` means that another write has just begun, and `contested` that one began earlier and never ended."""

    async def _begin(self, writes: list[KeyWrite]) -> list[Turn]:
        answers = await self._redis.run(
            "key_writes",
            durable=any(write.deletes for write in writes),
            writes=[write._asdict() for write in writes],
            patience=_PATIENCE_SECONDS,
            seconds=_REMEMBERED_SECONDS,
        )
        return [each.decode() for each in answers]
