"""The gateway and Flower, as `inferq up` runs them."""

import contextlib
import logging
import subprocess
import sys
import time
from collections.abc import Sequence

from inferq.errors import InferqError
from inferq.settings import Settings
from inferq_ops.stack.services import LOOPBACK, answers, free_port
from inferq_worker.host.die_with_parent import tied

log = logging.getLogger(__name__)


class WebProcess:
    """A server process that is started again if it ends. It lasts no longer than the calling thread."""

    def __init__(self, name: str, settings: Settings, arguments: Sequence[object], port: int, health: str) -> None:
        self._name = name
        self._command = tied(sys.executable, "-P", "-m", *map(str, arguments))
        self._env = settings.environment()
        self._health = port, health
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(self._command, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True)

    def wait_until_ready(self) -> None:
        while not answers(*self._health):
            if self._process.poll() is not None:
                raise InferqError("unavailable", f"{self._name} did not start. The lines above say why.")
            time.sleep(0.05)

    def revive(self) -> None:
        if (status := self._process.poll()) is not None:
            log.warning("%s ended with status %d. Starting it again.", self._name, status)
            time.sleep(1)
            self._start()

    def close(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        self._process.kill()
        self._process.wait()


def start(settings: Settings, exits: contextlib.ExitStack) -> tuple[list[WebProcess], dict[str, str]]:
    """The running processes, and the variables that reach them. With no `settings.token` the gateway asks for none."""
    web, grpc, flower = map(free_port, (8000, 8001, 5555))
    options = ["--host", LOOPBACK, "--port", web, "--grpc-port", grpc, *([] if settings.token else ["--no-token"])]
    processes = [
        exits.enter_context(contextlib.closing(WebProcess(name, settings, arguments, port, health)))
        for name, arguments, port, health in (
            ("The gateway", ["inferq_gateway", *options], web, "/healthz"),
            ("Flower", ["inferq_ops.flower_server", LOOPBACK, flower], flower, "/healthcheck"),
        )
    ]
    return processes, {
        "INFERQ_GATEWAY_URL": f"http://{LOOPBACK}:{web}",
        "INFERQ_GRPC_ADDRESS": f"{LOOPBACK}:{grpc}",
        "INFERQ_FLOWER_URL": f"http://{LOOPBACK}:{flower}",
        "INFERQ_FLOWER_PASSWORD": settings.flower_password or "",
        **({"INFERQ_TOKEN": settings.token} if settings.token else {}),
    }
