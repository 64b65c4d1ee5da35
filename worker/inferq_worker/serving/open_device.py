"""Opens the device that a worker process was assigned, and makes sure that it works."""

import logging
import os
import re
from dataclasses import replace

from inferq.settings import Settings
from inferq_models.runtime.runner import Device
from inferq_worker.host import gpus
from inferq_worker.host.assignments import Assignment
from inferq_worker.host.child_protocol import BROKEN

log = logging.getLogger(__name__)


def open_device(settings: Settings, assignment: Assignment) -> Device:
    """Raises if a GPU was assigned and CUDA does not work."""
    if assignment.gpu is None:
        return Device("cpu", assignment.threads)
    from inferq_models.runtime import cuda_check

    driver = gpus.driver()
    kind = re.sub(r"[^\w.]+", "-", f"{assignment.gpu_name} {driver.version if driver else ''}")
    device = Device(
        assignment.provider, assignment.threads, assignment.gpu_bytes, settings.home / "cache" / "engines" / kind
    )
    works = cuda_check.check(device, driver.cuda if driver else None)

    def leave_if_broken() -> None:
        # Some CUDA errors spoil every later call. Leaving as a crash would has the jobs tried again, one at a time.
        if not works():
            log.error("%s no longer works in this process. Leaving, to be replaced.", assignment.device)
            os._exit(BROKEN)

    return replace(device, after_failure=leave_if_broken)
