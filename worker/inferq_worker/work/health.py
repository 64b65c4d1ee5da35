"""Whether a worker can work, and how long it pauses while it cannot."""

import logging
import time

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0
_PROVEN_SECONDS = 3
_FORGOTTEN_SECONDS = 60


class Health:
    """A fault counts until work of the same model has gone well for a moment, or until it has long not come again."""

    def __init__(self) -> None:
        self.resume_at = 0.0
        """The worker takes nothing before this time."""
        self._pause = 0.0
        self._fault: tuple[str, str] | None = None
        self._model = ""
        self._recovered = False

    def fail(self, state: str, problem: str, model: str) -> None:
        self._fault, self._model, self._recovered = (state, problem), model, False
        if (now := time.monotonic()) >= self.resume_at:
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self.resume_at = now + self._pause
            log.error("%s Handing the work back, and pausing for %g s.", problem, self._pause)

    def succeed(self, model: str) -> None:
        """While anything succeeds the pauses stay short, so that one job which cannot be done holds up no others."""
        if self._fault and time.monotonic() >= self.resume_at:
            self._pause = 0
            self._recovered = self._recovered or model == self._model

    def state(self) -> tuple[str, str | None]:
        """`ok`, or else the state and the problem that `fail` was given."""
        calm = time.monotonic() - self.resume_at
        if self._fault and calm > (_PROVEN_SECONDS if self._recovered else _FORGOTTEN_SECONDS):
            self._fault, self._pause = None, 0
        return self._fault or ("ok", None)
