"""Clients that stall or trickle, and a temporary disk that fills."""

import contextlib
import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2 as pb

from inferq import Client
from tests.gateway.serving import AUTH, Gateway, Memory, add_sub_call, binary_call
from tests.support import graphs
from tests.support.processes import until

MB = 1_000_000
EMBED, PNG = "/v1/jobs/embed?model=light", {"content-type": "image/png"}
INFER = "/inference.GRPCInferenceService/ModelInfer"
FILL = "g (int64[1] x) => (float[N] y) { y = ConstantOfShape(x) }"
UNBUFFERED = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
ALL = 56 * MB  # that large bodies may take

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="measures or limits another process")


@pytest.fixture(scope="module")
def strict(stack):
    with Gateway(stack, gateway_memory_bytes=64 * MB, gateway_stall_seconds=0.5) as gateway:
        yield gateway


def holder(gateway):
    """A caller who has all of the budget: it is asked for its body only then."""
    caller = gateway.begin(EMBED, ALL, PNG | {"expect": "100-continue"})
    assert caller.recv(100).startswith(b"HTTP/1.1 100")
    return caller


def is_answered(caller, seconds=0):
    return bool(select.select([caller], [], [], seconds)[0])


def test_stalls_in_the_headers_or_the_body_get_408(strict):
    with contextlib.ExitStack() as stack:
        silent, in_head = (stack.enter_context(socket.create_connection(("127.0.0.1", strict.port), 30)) for _ in "ab")
        in_head.sendall(b"GET /healthz HTTP/1.1\r\nHo")
        in_bodies = [
            stack.enter_context(strict.begin(path, length, PNG))
            for path, length in ((EMBED, 100), (EMBED, MB), ("/v1/models/gw-stalled", MB))
        ]
        for caller in (silent, in_head, *in_bodies):
            reply = caller.makefile("rb").read()
            assert reply.startswith(b"HTTP/1.1 408") and b"INFERQ_GATEWAY_STALL_SECONDS" in reply


def test_endless_headers_are_cut_off(strict):
    with socket.create_connection(("127.0.0.1", strict.port), 30) as caller, pytest.raises(ConnectionError):
        caller.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 50 * MB)


def test_a_trickle_frees_its_share_and_those_who_waited_are_not_timed_out(strict):
    with holder(strict) as slow, ThreadPoolExecutor() as threads:
        # Together they wait for longer than a client may stall.
        stalled = [strict.begin(EMBED, ALL, PNG | {"expect": "100-continue"}) for _ in range(2)]
        waiting = threads.submit(strict.http.post, EMBED, content=bytes(5 * MB), headers=PNG)
        with contextlib.suppress(ConnectionError):
            while not is_answered(slow, 0.02):
                slow.sendall(b"x")
        assert waiting.result().status_code == 202
        for caller in stalled:
            with caller:
                assert caller.makefile("rb").read().startswith(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 408")


def test_small_requests_pass_large_ones_which_get_503_at_shutdown(stack):
    with Gateway(stack, gateway_memory_bytes=64 * MB) as gateway, holder(gateway) as first:
        with gateway.begin(EMBED, ALL, PNG | {"expect": "100-continue"}) as second:
            assert gateway.http.post("/v2/models/add-sub/infer", json=add_sub_call()).status_code == 200
            assert gateway.http.post(EMBED, content=bytes(MB), headers=PNG).status_code == 202
            assert not is_answered(first) and not is_answered(second)
            gateway.process.terminate()
            assert second.recv(100).startswith(b"HTTP/1.1 503")
        gateway.process.wait(30)


@pytest.fixture(scope="module")
def large_reply(stack, tmp_path_factory):
    """The input for which `gw-unread` gives a reply that takes all of the budget."""
    path = graphs.save(tmp_path_factory.mktemp("unread") / "g.onnx", FILL)
    with Client(stack.settings) as q:
        q.models.upload("gw-unread", path, max_batch=0).result(120)
    return np.array([2_700_000])


@on_linux
def test_a_stream_that_is_not_read_frees_its_share(strict, large_reply):
    about = {"name": "x", "datatype": "INT64", "shape": [1]}
    request = pb.ModelInferRequest(model_name="gw-unread", inputs=[about], raw_input_contents=[large_reply.tobytes()])
    memory = Memory(strict)
    with grpc.insecure_channel(strict.grpc_address, UNBUFFERED) as channel:
        stream = channel.stream_stream(INFER.replace("ModelInfer", "ModelStreamInfer"))
        replies = stream(iter([request.SerializeToString()] * 2), metadata=list(AUTH.items()), timeout=30)
        until(lambda: memory.now() > 10 * MB)
        holder(strict).close()
        with pytest.raises(grpc.RpcError, match="not read"):
            list(replies)


def test_a_reply_that_is_not_read_frees_its_share(strict, large_reply):
    call = binary_call(x=large_reply)
    with strict.begin("/v2/models/gw-unread/infer", len(call["content"]), call["headers"]) as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        caller.sendall(call["content"])
        assert caller.recv(12) == b"HTTP/1.1 200"
        holder(strict).close()
        with contextlib.suppress(ConnectionError):
            assert len(caller.makefile("rb").read()) < 10 * MB


def test_a_grpc_call_without_its_message_times_out_and_delays_no_other(strict):
    over, options = threading.Event(), {"metadata": list(AUTH.items()), "timeout": 30}
    with grpc.insecure_channel(strict.grpc_address) as channel:
        stalled = channel.stream_unary(INFER).future(iter(over.wait, True), **options)
        with pytest.raises(grpc.RpcError, match="no model absent"):
            channel.unary_unary(INFER)(pb.ModelInferRequest(model_name="absent").SerializeToString(), **options)
        assert (stalled.code(), "STALL_SECONDS" in stalled.details()) == (grpc.StatusCode.DEADLINE_EXCEEDED, True)
        over.set()


@on_linux
@pytest.mark.parametrize("missing", [1, 500_000])
def test_a_file_that_cannot_be_written_whole_is_a_503(strict, missing):
    """Past the limit on a file's size, as on a full disk, a write is cut short and the next one fails."""
    process, data = psutil.Process(strict.process.pid), bytes(MB)
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    try:
        process.rlimit(psutil.RLIMIT_FSIZE, (MB - missing, before[1]))
        replies = [
            strict.http.post(EMBED, content=[data], headers=PNG),
            strict.http.post(EMBED, files={"file": data}),
            strict.http.post("/v1/models/gw-cut", content=data),
        ]
        process.rlimit(psutil.RLIMIT_FSIZE, (1000, before[1]))
        replies.append(strict.http.get("/v1/models/light/download"))
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, before)
    for reply in replies:
        assert reply.status_code == 503 and "temporary folder" in reply.text
