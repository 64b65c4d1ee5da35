"""Redis's part in ordering the writes to a caller's key: who is writing it, and when it was deleted."""

from typing import Literal, NamedTuple

from inferq.coalescer import Coalescer
from inferq.jobstore.link import Link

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
    def __init__(self, link: Link) -> None:
        self._link = link
        self._send = Coalescer(self._send_together)

    async def begin(self, write: KeyWrite) -> Turn:
        """`busy` means that another write has just begun, and `contested` that one began earlier and never ended."""
        return await self._send((write, True))

    async def end(self, write: KeyWrite) -> None:
        await self._send((write, False))

    async def _send_together(self, steps: list[tuple[KeyWrite, bool]]) -> list[Turn]:
        begun = [write for write, begins in steps if begins]
        answers = await self._link.run(
            "key_writes",
            durable=any(write.deletes for write in begun),
            begun=[write._asdict() for write in begun],
            ended=[write._asdict() for write, begins in steps if not begins],
            patience=_PATIENCE_SECONDS,
            seconds=_REMEMBERED_SECONDS,
        )
        turns = iter(answers)
        return [next(turns).decode() if begins else "alone" for _, begins in steps]
