"""Opens the device that a worker process was assigned, and makes sure that it works."""

import logging
import os
import re
from dataclasses import replace

from inferq.errors import InferqError
from inferq.settings import Settings
from inferq_models.runtime.backend import Device
from inferq_worker.host import gpus
from inferq_worker.host.assignments import Assignment
from inferq_worker.host.child_protocol import BROKEN

log = logging.getLogger(__name__)


def open_device(settings: Settings, assignment: Assignment) -> Device:
    """Raises if the assigned back end does not work here."""
    driver = gpus.driver() if assignment.gpu else None
    kind = re.sub(r"[^\w.]+", "-", f"{assignment.gpu_name} {driver.version if driver else ''}")
    cache = settings.home / "cache" / "engines" / kind
    device = Device(
        assignment.backend, assignment.threads, assignment.gpu_bytes, cache, driver.cuda if driver else None
    )
    works = device.backend.check(device)

    def leave_if_broken() -> None:
        # Some CUDA errors spoil every later call. This exit counts as a crash, so the jobs are tried one at a time.
        if not works():
            log.error("%s no longer works in this process. Leaving, to be replaced.", assignment.device)
            os._exit(BROKEN)

    try:
        device = replace(device, decoder=device.backend.open_decoder(device) if settings.gpu_decode else None)
    except InferqError as error:
        log.warning("%s", error)
        device = replace(device, note=error.message)
    return replace(device, after_failure=leave_if_broken)
