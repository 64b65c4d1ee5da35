"""Work that nobody waits for."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any

from inferq.errors import InferqError

log = logging.getLogger(__name__)


class Background:
    """Keeps each task alive until it ends, and logs its error."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Future[Any]] = set()

    def __call__(self, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        self.tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Future[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("%s", error, exc_info=None if isinstance(error, InferqError) else error)
