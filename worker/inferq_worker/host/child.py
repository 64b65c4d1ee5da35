"""One worker process, as its supervisor sees it."""

import contextlib
import os
import subprocess
import sys
import time
from typing import IO

import psutil

from inferq.display import exit_status
from inferq.settings import Settings
from inferq_worker.host.assignments import Assignment
from inferq_worker.host.child_protocol import CAUSE, READY
from inferq_worker.host.die_with_parent import kill_group, tied

_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # fp32 means fp32 in TensorRT too, which has no option for it.
    "NVIDIA_TF32_OVERRIDE": "0",
    # The worker's own threads fill the cores; more from BLAS, obstore or tokenizers would only compete with them.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKIO_WORKER_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Left alone, glibc maps and unmaps every decoded image, and pays for the page faults each time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "4",
}


class Child:
    def __init__(self, settings: Settings, assignment: Assignment, output: IO[bytes] | None) -> None:
        self._pipe, writing = os.pipe()
        os.set_blocking(self._pipe, False)
        self.process = subprocess.Popen(
            tied(sys.executable, "-P", "-m", "inferq_worker.main", assignment.model_dump_json(), str(writing)),
            # The device is fixed before the process exists, so before anything in it can touch CUDA.
            env=_ENVIRONMENT | settings.environment() | {"CUDA_VISIBLE_DEVICES": assignment.gpu or ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            start_new_session=True,
        )
        os.close(writing)
        self.heard = time.monotonic()
        self.ready_at: float | None = None
        self.spoke = False
        self._cause = ""

    def listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if said := os.read(self._pipe, 1 << 16):
                beats, _, cause = said.partition(CAUSE)
                self.heard, self.spoke = time.monotonic(), self.spoke or bool(beats)
                self._cause += cause.decode(errors="replace")
                if READY in beats:
                    self.ready_at = self.ready_at or self.heard

    @property
    def ending(self) -> str:
        """Why it ended, in its own words if it left any."""
        return self._cause or f"It ended with {exit_status(self.process.returncode)}. Its log may say why."

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.process.pid).status() not in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
        except psutil.Error:
            return True

    def close(self) -> None:
        kill_group(self.process.pid)
        self.process.wait()
        self.listen()
        os.close(self._pipe)
