"""The errors that only a worker meets."""

from inferq.errors import InferqError, TransientError


class WorkLost(Exception):
    """The work is no longer this worker's: its lease was lost, or it has ended some other way."""


class OriginFault(TransientError):
    """A download or a callback failed in a way that may pass, with this HTTP `status` or none."""

    status: int | None = None
    jobs_wait = False
    """Whether a job waits it out, as a bulk row always does."""


class HostPaused(OriginFault):
    """A download was not tried, since its host does not answer others. It has failed them for `down_seconds`."""

    down_seconds = 0.0


def malformed(cause: Exception) -> InferqError:
    return InferqError("bad_input", f"The job's message is malformed ({type(cause).__name__}). Submit it again.")
