"""Says what keeps the Redis and MinIO of one INFERQ_HOME from working."""

import logging
import math
import time
from pathlib import Path

from inferq.errors import InferqError
from inferq.host.home import Notice, disk_problem, services_notice

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 60
_CALM_SECONDS = 3  # A service that keeps ending seems well during each try.


class Health:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._said: str | None = None
        self._said_at = self._seen_at = -math.inf

    def failing(self, service: str) -> Notice:
        """Held by the daemon between the starts of a service that keeps ending."""
        return Notice(self._home, f"{service}-failing")

    def _disk(self) -> str | None:
        problem = disk_problem(self._home)
        return problem and f"INFERQ_HOME, {self._home}, {problem}, so Redis and MinIO cannot store anything."

    def check_disk(self) -> None:
        if problem := self._disk():
            raise InferqError("unavailable", f"{problem} Make room there, or set INFERQ_HOME to another folder.")

    def _problem(self) -> str | None:
        if problem := self._disk():
            return f"{problem} Make room there, and they will go on with the accepted jobs."
        logs = self._home / "logs"
        for service in ("redis", "minio"):
            if self.failing(service).is_held():
                return f"{service} keeps ending, and is being started again. The logs in {logs} say why."
        return None if services_notice(self._home).is_held() else f"Redis and MinIO have stopped. See {logs}."

    def report(self) -> None:
        """Logs a problem when it arises, now and then while it lasts, and when it is over."""
        problem, now = self._problem(), time.monotonic()
        if problem:
            self._seen_at = now
            if problem != self._said or now - self._said_at > _REPEAT_SECONDS:
                self._said, self._said_at = problem, now
                log.error("%s", problem)
        elif self._said and now - self._seen_at > _CALM_SECONDS:
            self._said = None
            log.warning("Redis and MinIO in %s are working again.", self._home)
