"""Tries a call again after faults that may pass."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from inferq.errors import TransientError

log = logging.getLogger(__name__)

_WARNING_SECONDS = 10


@dataclass
class Backoff:
    """Pauses grow by `factor` from `first` to `longest`, until the `tries` or the `seconds` are used up."""

    first: float
    longest: float = math.inf
    factor: float = 2
    tries: float = math.inf
    seconds: float = math.inf
    _warned_at: float = 0

    async def retry[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        started, tries = time.monotonic(), 0
        while True:
            tries += 1
            try:
                return await attempt()
            except TransientError as error:
                usual = random.uniform(0.75, 1.25) * self.first * self.factor ** min(tries - 1, 20)
                now, pause = time.monotonic(), min(error.wait or usual, self.longest)
                if tries >= self.tries:
                    raise error.adding(f"Tried {tries} time(s).") from None
                if now + pause - started >= self.seconds:
                    raise error.adding(f"There is no time to wait {pause:.1f} s.") if error.wait else error from None
                if now - max(started, self._warned_at) > _WARNING_SECONDS:
                    self._warned_at = now
                    log.warning("%s Trying on.", error)
            await asyncio.sleep(pause)
