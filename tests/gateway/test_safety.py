"""Guards, limits and callers who leave, on a stack with no worker."""

import contextlib
import gzip
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton

from inferq.jobstore import keys
from inferq_gateway.access import OPEN_PATHS
from tests.gateway.serving import AUTH, Gateway, add_sub_call, answers, free_ports
from tests.support.processes import Command, until
from tests.support.stacks import redis_of

INFER = "/v2/models/add-sub/infer"
WAITERS = 200


@pytest.fixture(scope="module")
def idle(idle_stack):
    with Gateway(idle_stack, max_request_bytes=150_000_000, max_image_bytes=1000, max_queued_jobs=WAITERS) as gateway:
        yield gateway


@pytest.fixture
def redis(idle_stack):
    """No job may be left open, and no record behind."""
    redis = redis_of(idle_stack)
    before = set(redis.keys(f"{keys.RECORD}*"))
    yield redis
    until(lambda: set(redis.keys(f"{keys.RECORD}*")) == before and not redis.exists(keys.OPEN, keys.NEEDS))


def send(gateway, path=INFER, call=None):
    body = json.dumps(call or add_sub_call())
    caller = gateway.begin(path, len(body), {})
    caller.sendall(body.encode())
    return caller


def test_every_route_but_health_and_docs_needs_the_token(idle):
    with httpx.Client(base_url=idle.url, trust_env=False) as anonymous:
        for path, methods in anonymous.get("/openapi.json").json()["paths"].items():
            for method in methods:
                status = anonymous.request(method, re.sub("{.*?}", "x", path)).status_code
                assert (status == 401) != (path in OPEN_PATHS), path
        addresses = re.findall(r'(?:src=|href=|url: )"(.*?)"', anonymous.get("/docs").text)
        assert len(addresses) == 4
        for address in addresses:
            assert address.startswith("/") and anonymous.get(address).is_success


def test_readiness_names_what_is_missing(idle, idle_stack):
    reply = idle.http.get("/readyz")
    assert (reply.status_code, reply.json()) == (503, {"ready": False, "redis": True, "s3": True, "workers": False})
    assert idle.http.get("/v2/models/add-sub/ready").status_code == 400
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        where = f"127.0.0.1:{closed.getsockname()[1]}"
        with Gateway(idle_stack, redis_url=f"redis://{where}", s3_endpoint=f"http://{where}") as cut_off:
            assert not any(cut_off.http.get("/readyz").json().values())
            assert cut_off.http.post(INFER, json=add_sub_call()).status_code == 503


def test_with_no_token_web_pages_are_refused(idle_stack):
    with Gateway(idle_stack, "--no-token", cors_origins=("https://app.example",)) as gateway:

        def get(headers):
            return httpx.get(f"{gateway.url}/v1/models", headers=headers, trust_env=False)

        for headers in ({}, {"host": "localhost:1"}, {"host": "[::1]"}, {"origin": gateway.url}):
            assert get(headers).status_code == 200
        for name, value in [
            ("host", "site.example"),
            ("host", "127.0.0.1.site.example"),
            ("origin", "https://site.example"),
            ("origin", "http://localhost:3000"),
            ("origin", "null"),
            ("sec-fetch-site", "cross-site"),
        ]:
            assert get({name: value}).status_code == 403
        allowed = get({"origin": "https://app.example"}).raise_for_status()
        assert allowed.headers["access-control-allow-origin"] == "https://app.example"


def test_the_command(idle_stack, idle):
    cli, (port, grpc_port) = Command(INFERQ_HOME=idle_stack.settings.home), free_ports(2)
    with contextlib.closing(cli):
        assert "no token" in cli("gateway", status=1).stderr
        assert "loopback only" in cli("gateway", "--no-token", "--host", "0.0.0.0", status=1).stderr
        assert "Cannot listen" in cli("gateway", "--no-token", "--port", idle.port, status=1).stderr
        process = cli.start("gateway", "--no-token", "--port", port, "--grpc-port", grpc_port)
        until(lambda: answers(f"http://127.0.0.1:{port}"), every=0.1)
        process.terminate()
        assert process.wait(30) == 0


def test_bodies_past_the_limit_are_not_held(idle):
    process, peak = psutil.Process(idle.process.pid), 0
    before, bomb = process.memory_info().rss, gzip.compress(bytes(200_000_000), 1)
    with ThreadPoolExecutor() as threads:
        replies = [
            threads.submit(idle.http.post, INFER, content=bomb, headers={"content-encoding": "gzip"}),
            threads.submit(idle.http.post, INFER, content=(bytes(1_000_000) for _ in range(160))),
            threads.submit(idle.http.post, "/v1/jobs/embed?model=light", files={"file": bytes(100_000)}),
        ]
        while not all(reply.done() for reply in replies):
            peak = max(peak, process.memory_info().rss)
    assert [reply.result().status_code for reply in replies] == [413] * 3
    assert peak - before < 75_000_000
    for body, encoding in ((bomb[:50], "gzip"), (b"{}", "deflate"), (gzip.compress(b"{}") + b"x", "gzip"), (b"", "br")):
        assert idle.http.post(INFER, content=body, headers={"content-encoding": encoding}).status_code == 400


def test_waiting_callers_hold_no_thread_fill_the_queue_and_leave_nothing(idle, redis):
    process = psutil.Process(idle.process.pid)
    threads = process.num_threads()
    with contextlib.ExitStack() as callers:
        callers.enter_context(send(idle, "/embedding", {"img_url": idle.url, "onnx_name": "light"}))
        for _ in range(WAITERS - 1):
            callers.enter_context(send(idle))
        until(lambda: redis.zcard(keys.OPEN) == WAITERS)
        assert process.num_threads() < threads + WAITERS / 4
        full = idle.http.post(INFER, json=add_sub_call())
        assert (full.status_code, "retry-after" in full.headers) == (429, True)


def test_callers_who_leave_at_once_leave_nothing(idle, redis):
    before = redis.llen(f"{keys.QUEUE}default")
    for _ in range(20):
        send(idle).close()
    inputs = [triton.InferInput(name, [1, 16], "FP32") for name in "ab"]
    for each in inputs:
        each.set_data_from_numpy(np.ones((1, 16), np.float32))
    with triton.InferenceServerClient(idle.grpc_address) as client:
        for seconds in np.geomspace(0.0005, 0.3, 12):
            with pytest.raises(triton.InferenceServerException, match="DEADLINE"):
                client.infer("add-sub", inputs, headers=AUTH, client_timeout=seconds)
        until(lambda: not redis.exists(keys.OPEN))
        client.start_stream(lambda result, error: None, headers=AUTH)
        client.async_stream_infer("add-sub", inputs)
        until(lambda: redis.exists(keys.OPEN))
        client.stop_stream(cancel_requests=True)
    assert redis.llen(f"{keys.QUEUE}default") > before


def test_stopping_tells_waiting_callers_and_cancels_their_jobs(idle_stack, redis):
    with Gateway(idle_stack) as gateway, send(gateway) as caller:
        until(lambda: redis.exists(keys.OPEN))
        gateway.process.terminate()
        assert caller.recv(100).startswith(b"HTTP/1.1 503")
        gateway.process.wait(30)
