"""Waits out a service that is unavailable."""

import asyncio
import logging
import time

from inferq.errors import InferqError

log = logging.getLogger(__name__)


class Backoff:
    """A call is tried for `patience` seconds, with pauses that double from `step` to `longest`."""

    def __init__(self, patience: float, step: float, longest: float) -> None:
        self._patience, self._step, self._longest = patience, step, longest
        self._warned = 0.0

    async def pause(self, error: InferqError, started: float, tries: int) -> None:
        """Raises `error` if there is no time for another try. The second try follows the first at once."""
        now, delay = time.monotonic(), min(self._step * (2 ** min(tries - 1, 16) - 1), self._longest)
        if now + delay - started >= self._patience:
            raise error from None
        if now - max(started, self._warned) > 10:
            self._warned = now
            log.warning("%s Trying on.", error)
        await asyncio.sleep(delay)
