"""Add/sub on 16 floats through the gateway, beside LitServe and mosec, and the cost of callers who wait.

The peers add and subtract in NumPy, and each is measured with whichever of its batch settings did best in a
short trial with that many clients.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import redis
from gateway_load import Grpc, Http, measure, once
from rig import row
from tensors import many_rate
from tritonclient.grpc import service_pb2

from inferq import Settings
from inferq.jobstore import keys
from inferq_ops.stack.services import free_port

MODEL = "tiny"
CLIENTS = (1, 32)
SECONDS = 3
WAITERS = 1000
PEERS = {
    "litserve": [(32, 0, 0), (32, 1, 0), (32, 1, 1), (32, 0, 1)],
    "mosec": [(32, 1), (16, 1), (8, 1)],
}
INPUTS = {"a": np.arange(16, dtype=np.float32) / 4, "b": np.ones(16, np.float32)}


@dataclass(frozen=True)
class Contender:
    system: str
    protocol: str
    tuning: str
    target: Http | Grpc
    process: psutil.Process

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Peers are frozen between their turns, since some poll for work even when there is none."""
        os.killpg(self.process.pid, signal.SIGCONT)
        yield
        if self.system != "inferq":
            os.killpg(self.process.pid, signal.SIGSTOP)

    def turn(self, clients: int, seconds: float) -> dict[str, float]:
        with self.awake():
            measure(self.target, clients, 0.3)
            before = self._cpu_seconds()
            found = vars(measure(self.target, clients, seconds))
            return found | {"server_cpu_us": (self._cpu_seconds() - before) / found["requests"] * 1e6}

    def _cpu_seconds(self) -> float:
        """For inferq this is the gateway alone, without Redis and the worker."""
        return sum(sum(each.cpu_times()[:2]) for each in (self.process, *self.process.children(recursive=True)))


def until(attempt: Callable[[], object]) -> object:
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            if value := attempt():
                return value
        time.sleep(0.2)
    raise TimeoutError("A server did not get ready. Its output above may say why.")


def start(exits: contextlib.ExitStack, command: list[object], env: dict[str, str], **options) -> psutil.Process:
    folder = exits.enter_context(tempfile.TemporaryDirectory())  # for the sockets that the peers leave behind
    env = env | {"TMPDIR": folder, "DO_NOT_TRACK": "1"}
    process = psutil.Popen(
        list(map(str, command)), env=env, stdout=subprocess.DEVNULL, start_new_session=True, **options
    )
    exits.callback(process.wait)
    exits.callback(os.killpg, process.pid, signal.SIGKILL)
    return process


def our_gateway(exits: contextlib.ExitStack, settings: Settings) -> list[Contender]:
    port, grpc_port = free_port(), free_port()
    command = [sys.executable, "-m", "inferq_gateway", "--port", port, "--grpc-port", grpc_port]
    process = start(exits, command, settings.environment())
    about = [{"name": name, "datatype": "FP32", "shape": [1, 16]} for name in INPUTS]
    body = json.dumps({"inputs": [each | {"data": INPUTS[each["name"]].tolist()} for each in about]}).encode()
    raw = [each.tobytes() for each in INPUTS.values()]
    message = service_pb2.ModelInferRequest(model_name=MODEL, inputs=about, raw_input_contents=raw).SerializeToString()
    until(lambda: socket.create_connection(("127.0.0.1", port)).close() or True)
    return [
        Contender("inferq", "http", "", Http(port, f"/v2/models/{MODEL}/infer", body, settings.token), process),
        Contender("inferq", "grpc", "", Grpc(grpc_port, message, settings.token), process),
    ]


def _peer(exits: contextlib.ExitStack, python: Path, name: str, tuning: tuple[int, ...]) -> Contender:
    port = free_port()
    process = start(exits, [python, Path(__file__).with_name(f"gateway_{name}.py"), port, *tuning], dict(os.environ))
    body = json.dumps({name: array.tolist() for name, array in INPUTS.items()}).encode()
    label = f"batch {tuning[0]}, wait {tuning[1]} ms" + ", fast_queue" * any(tuning[2:])
    return _checked(Contender(name, "http", label, Http(port, "/inference", body, "unused"), process))


def _checked(contender: Contender) -> Contender:
    with contender.awake():
        reply = until(lambda: once(contender.target))
    if contender.protocol == "grpc":
        given = np.frombuffer(service_pb2.ModelInferResponse.FromString(reply).raw_output_contents[0], np.float32)
    else:
        given = json.loads(reply)["outputs"][0]["data"] if contender.system == "inferq" else json.loads(reply)["sum"]
    np.testing.assert_array_equal(given, INPUTS["a"] + INPUTS["b"])
    return contender


def _race(ours: list[Contender], peers: list[list[Contender]], clients: int, rounds: int) -> list[dict]:
    field = ours + [max(tunings, key=lambda each: each.turn(clients, 1)["per_second"]) for tunings in peers]
    turns: dict[Contender, list[dict[str, float]]] = {each: [] for each in field}
    for number in range(rounds):
        for each in reversed(field) if number % 2 else field:
            turns[each].append(each.turn(clients, SECONDS))
    return [
        {"case": "add-sub", "system": each.system, "protocol": each.protocol, "tuning": each.tuning, "clients": clients}
        | {name: round(statistics.median(turn[name] for turn in found), 2) for name in found[0] if name != "requests"}
        for each, found in turns.items()
    ]


def _waiting(settings: Settings) -> dict:
    """The gateway sends these jobs to a pool that no worker serves, so all the callers wait."""
    pool, store = f"bench-{secrets.token_hex(4)}", redis.Redis.from_url(settings.redis_url, protocol=2)
    with contextlib.ExitStack() as exits:
        exits.callback(store.delete, keys.QUEUE + pool)
        gateway = our_gateway(exits, settings.model_copy(update={"pool": pool}))[0]
        process, others = gateway.process, store.zcard(keys.OPEN)
        threads = process.num_threads()
        with contextlib.ExitStack() as callers:
            for _ in range(WAITERS):
                caller = callers.enter_context(socket.create_connection(("127.0.0.1", gateway.target.port)))
                caller.sendall(gateway.target.request())
            until(lambda: store.zcard(keys.OPEN) >= others + WAITERS)
            found = {"threads": process.num_threads(), "memory_mb": round(process.memory_info().rss / 1e6)}
        until(lambda: store.zcard(keys.OPEN) <= others)
    return {"case": "waiting", "system": "inferq", "clients": WAITERS, "threads_before": threads, **found}


def gateway(rig):
    settings = rig.stack.settings.model_copy(update={"token": secrets.token_hex(16)})
    rig.model(MODEL)
    with contextlib.ExitStack() as exits:
        ours = list(map(_checked, our_gateway(exits, settings)))
        peers = [[_peer(exits, rig.peers, name, each) for each in PEERS[name]] for name in PEERS]
        one, many = (_race(ours, peers, clients, rig.rounds) for clients in CLIENTS)
    for protocol, alone, crowd in zip(("HTTP", "gRPC"), one, many, strict=False):
        work = f"Tiny tensors over {protocol}, 32 clients"
        yield row(work, crowd["per_second"], "requests/s", "LitServe", many[2]["per_second"], "≥ 2")
        yield row(work, crowd["per_second"], "requests/s", "mosec", many[3]["per_second"])
        yield row(
            f"Tiny tensors over {protocol}, one client, p50",
            alone["p50_ms"],
            "ms",
            "LitServe",
            one[2]["p50_ms"],
            "≤ 2.5",
        )
    rate = rig.medians(ours=lambda: many_rate(rig))["ours"]
    yield row("Tiny tensors by `infer_many`", rate, "jobs/s", "mosec over HTTP", many[3]["per_second"], "≥ 1")
    found = _waiting(settings)
    yield row("The gateway's memory with 1,000 callers waiting", found["memory_mb"], "MB", target="< 300 MB")
    yield row("Its threads then", found["threads"], "threads", "with none waiting", found["threads_before"], "1")
