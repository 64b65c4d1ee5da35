"""Makes callers who arrive under load go together, so that they share a message and its round trips."""

import asyncio
from collections.abc import Callable

_LONGEST_WAIT = 0.01


class RequestGrouper[T, R]:
    """Holds callers until as many wait as the last two groups had under way. A lone caller is never held.

    Left alone, a steady load breaks into many small groups, and a message costs far more than a job in it does.
    Older groups do not count, so callers of a slow model do not hold up those of a fast one.
    """

    def __init__(self, send: Callable[[list[tuple[T, asyncio.Future[R]]]], None]) -> None:
        """`send` is given each group, and sees that its futures are settled."""
        self._send = send
        self._last: list[tuple[T, asyncio.Future[R]]] = []
        self._next: list[tuple[T, asyncio.Future[R]]] = []
        self._expected = 1
        self._timer: asyncio.TimerHandle | None = None

    def join(self, load: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[R] = loop.create_future()
        self._next.append((load, future))
        if len(self._next) >= self._expected:
            self._send_group()
        elif self._timer is None:
            self._timer = loop.call_later(_LONGEST_WAIT, self._send_group)
        return future

    def _send_group(self) -> None:
        if self._timer:
            self._timer.cancel()
        group = [member for member in self._next if not member[1].done()]
        self._expected = len(group) + sum(not future.done() for _, future in self._last)
        self._last, self._next, self._timer = group, [], None
        if group:
            group[0][1].add_done_callback(lambda _: self._recount(group))
            self._send(group)

    def _recount(self, returned: list[tuple[T, asyncio.Future[R]]]) -> None:
        """Those who were on their way here when the group left would otherwise never be waited for."""
        if returned is self._last:
            self._expected = max(self._expected, len(returned) + len(self._next))
