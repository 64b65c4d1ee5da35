"""A gateway in a process of its own."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from inferq_gateway.kserve import codec
from inferq_ops.stack.services import free_port
from tests.support.processes import until

TOKEN = "the-token"
AUTH = {"authorization": f"Bearer {TOKEN}"}


def free_ports(count):
    return [free_port() for _ in range(count)]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", trust_env=False).is_success


class Gateway:
    """Keyword arguments override the stack's settings. It must end without having logged a traceback or a warning."""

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

    def begin(self, path, length, headers):
        """A connection on which the head of a POST has been sent."""
        caller = socket.create_connection(("127.0.0.1", self.port), 30)
        fields = {"host": "localhost", "content-length": length, **AUTH, **headers}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
        caller.sendall("\r\n".join(lines).encode())
        return caller

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            assert self.process.wait(30) == 0
            assert not re.search("Traceback|Warning:", self.log()), self.log()
        finally:
            self.process.kill()
            self._log.close()


class Memory:
    """A gateway's resident bytes, over what it had when this was made."""

    def __init__(self, gateway):
        self._folder = Path(f"/proc/{gateway.process.pid}")
        (self._folder / "clear_refs").write_text("5")  # Resets the peak.
        self._start = self._read("VmRSS")

    def _read(self, name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", (self._folder / "status").read_text())[1])

    def now(self):
        return self._read("VmRSS") - self._start

    def peak(self):
        return self._read("VmHWM") - self._start


def binary_call(**arrays):
    entries = [codec.describe(k, v) | {"parameters": {"binary_data_size": v.nbytes}} for k, v in arrays.items()]
    head = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(each.tobytes() for each in arrays.values())])
    return {"content": body, "headers": {codec.HEADER_LENGTH: str(len(head))}}


def add_sub_call(a=1.0, b=2.0):
    given = {"a": a, "b": b}
    return {"inputs": [{"name": k, "datatype": "FP32", "shape": [1, 16], "data": [v] * 16} for k, v in given.items()]}
