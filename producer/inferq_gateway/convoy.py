"""Makes callers who arrive under load go together, so that they share a message and its round trips."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

_LONGEST_WAIT = 0.01


@dataclass
class _Group:
    members: int = 0
    go: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None


class Convoy:
    """Holds callers until as many wait as the last two groups had under way. A lone caller is never held.

    Left alone, a steady load breaks into many small groups, and a message costs far more than a job in it does.
    Older groups do not count, so callers of a slow model do not hold up those of a fast one.
    """

    def __init__(self) -> None:
        self._last, self._next = _Group(), _Group()
        self._expected = 1

    @contextlib.asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        group = self._next
        group.members += 1
        if group.members >= self._expected:
            self._depart()
        elif group.timer is None:
            group.timer = asyncio.get_running_loop().call_later(_LONGEST_WAIT, self._depart)
        try:
            await group.go.wait()
            yield
        finally:
            group.members -= 1

    def _depart(self) -> None:
        group = self._next
        self._expected = group.members + self._last.members
        self._last, self._next = group, _Group()
        group.go.set()
        if group.timer:
            group.timer.cancel()
