"""Decides whose fault an error is. What follows from it is the same for a job and for a bulk row.

| Blame   | Example                          | What follows                                                         |
|---------|----------------------------------|----------------------------------------------------------------------|
| item    | a damaged picture                | It fails alone.                                                      |
| model   | a graph that does not load       | Its jobs fail, and its runs stop.                                    |
| worker  | a full disk, wrong credentials   | The work is handed back. The worker says `unhealthy`, and pauses.    |
| service | S3 is down                       | The work is handed back. The worker says `waiting`, and pauses.      |
| origin  | a host that does not answer      | The work is handed back for INFERQ_OUTAGE_SECONDS, and then fails.   |
| release | a message from a later inferq    | The work is handed back, for a worker that understands it.           |
"""

import enum
import logging

from inferq.display import printable
from inferq.errors import InferqError, ModelFault, TooNew, Unavailable, WorkerFault
from inferq.storage.failures import NoAccess
from inferq_worker.work.backlog import Lane
from inferq_worker.work.delivery import Delivery
from inferq_worker.work.errors import HostPaused, OriginFault

log = logging.getLogger(__name__)

_PROBING_SECONDS = 8


class Blame(enum.Enum):
    ITEM = enum.auto()
    MODEL = enum.auto()
    WORKER = enum.auto()
    SERVICE = enum.auto()
    ORIGIN = enum.auto()
    RELEASE = enum.auto()


_BLAMES = (
    (ModelFault, Blame.MODEL),
    ((WorkerFault, NoAccess), Blame.WORKER),
    (Unavailable, Blame.SERVICE),
    (OriginFault, Blame.ORIGIN),
    (TooNew, Blame.RELEASE),
)


def blame(error: InferqError) -> Blame:
    return next((whose for kinds, whose in _BLAMES if isinstance(error, kinds)), Blame.ITEM)


def explained(error: Exception, work: str) -> InferqError:
    """Any error as one of inferq's own. `work` names the job, part or model that met it."""
    if isinstance(error, InferqError):
        return error
    if isinstance(error, OSError) and error.errno:
        where = f" for {printable(str(error.filename), 300)}" if error.filename else ""
        return WorkerFault(f"The worker's machine failed{where}: {error.strerror}.")
    if isinstance(error, MemoryError):
        return WorkerFault("The worker ran out of memory.")
    log.error("%s met an unexpected error.", work, exc_info=error, extra={"job": work})
    return InferqError("model_failed", f"The worker met {type(error).__name__}: {printable(str(error), 500)}")


def may_wait(delivery: Delivery, error: InferqError) -> bool:
    """Whether an item that met this error is tried again later. If not, it fails."""
    if not isinstance(error, OriginFault):
        return blame(error) not in (Blame.ITEM, Blame.MODEL)
    patience, waited = delivery.deployment.settings.outage_seconds, delivery.waited_for_origin
    if isinstance(error, HostPaused):
        # The item itself has not been tried, so it waits for a few fresh probes at least.
        return error.down_seconds < patience or waited < min(patience, _PROBING_SECONDS)
    # A job has a caller, who had rather hear of a failed download now.
    return (delivery.lane is Lane.BULK or error.jobs_wait) and waited < patience and (error.wait or 0) <= patience
