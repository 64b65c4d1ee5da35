"""Makes callers who arrive under load go together, so that they share a message and its round trips."""

import asyncio

_LONGEST_WAIT = 0.005


class Convoy:
    """Holds callers until as many wait as are under way. One who finds nobody ahead goes at once.

    Left alone, a steady load breaks into many small groups, and a message costs far more than a job in it does.
    """

    def __init__(self) -> None:
        self._inside = 0
        self._held = 0
        self._gate = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> None:
        self._inside += 1
        self._held += 1
        if 2 * self._held >= self._inside:
            return self._open()
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LONGEST_WAIT, self._open)
        try:
            await self._gate.wait()
        except asyncio.CancelledError:
            self._inside -= 1
            raise
        return None

    async def __aexit__(self, *_: object) -> None:
        self._inside -= 1
        if self._held and self._held >= self._inside:
            self._open()

    def _open(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._held, self._timer = 0, None
        self._gate.set()
        self._gate.clear()
