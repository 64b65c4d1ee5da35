"""A gateway in a process of its own."""

import contextlib
import socket
import subprocess
import sys
import tempfile

import httpx

from tests.support.processes import until

TOKEN = "the-token"
AUTH = {"authorization": f"Bearer {TOKEN}"}


def free_ports(count):
    with contextlib.ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", trust_env=False).is_success


class Gateway:
    """Keyword arguments override the stack's settings. It must end without having logged a traceback."""

    def __init__(self, stack, *arguments, **overrides):
        self.port, grpc_port = free_ports(2)
        self.address, self.grpc_address = f"127.0.0.1:{self.port}", f"127.0.0.1:{grpc_port}"
        self.url = f"http://{self.address}"
        settings = stack.settings.model_copy(update={"token": TOKEN, **overrides})
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "inferq_gateway", f"--port={self.port}", f"--grpc-port={grpc_port}", *arguments],
            env=settings.environment(),
            stderr=self._log,
        )
        self.http = httpx.Client(base_url=self.url, headers=AUTH, timeout=60, trust_env=False)

    def __enter__(self):
        until(lambda: self.process.poll() is not None or answers(self.url), 60, every=0.1)
        assert self.process.poll() is None, self.log()
        return self

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            assert self.process.wait(30) == 0
            assert "Traceback" not in self.log(), self.log()
        finally:
            self.process.kill()
            self._log.close()


def add_sub_call(a=1.0, b=2.0):
    given = {"a": a, "b": b}
    return {"inputs": [{"name": k, "datatype": "FP32", "shape": [1, 16], "data": [v] * 16} for k, v in given.items()]}
