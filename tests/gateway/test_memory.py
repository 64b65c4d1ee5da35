"""The memory budget, measured on real gateways."""

import asyncio
import contextlib
import gzip
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgpack
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb

from inferq import Client, tensors
from inferq.host import allocator
from inferq.jobstore import keys
from inferq_gateway.kserve.codec import HEADER_LENGTH
from inferq_gateway.memory.budget import Budget
from inferq_gateway.routes.predict import message_types
from tests.gateway.serving import AUTH, Gateway, Memory, binary_call
from tests.support import graphs
from tests.support.processes import until
from tests.support.stacks import redis_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 1_000_000
BUDGET = 64 * MB
CALLERS = 12
COUNT = 2 * MB
TOP, EMBED = "/v2/models/gw-top/infer", "/v1/jobs/embed?model=light"
PNG, JSON = {"content-type": "image/png"}, {"content-type": "application/json"}
BINARY = {"content-type": "application/x-protobuf"}
RPC = "/inference.GRPCInferenceService/Model"


@pytest.fixture(scope="module")
def tight(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    texts = {
        "gw-top": "g (float[N] x) => (float[1] y) { y = ReduceMax(x) }",
        "gw-fill": "g (int64[1] x) => (float[N] y) { y = ConstantOfShape(x) }",
    }
    with Client(stack.settings) as q:
        uploads = [q.models.upload(k, graphs.save(folder / f"{k}.onnx", v), max_batch=0) for k, v in texts.items()]
        with Gateway(stack, gateway_memory_bytes=BUDGET, max_json_bytes=4 * MB) as gateway:
            for job in uploads:
                job.result(120)
            gateway.http.post(TOP, **binary_call(x=np.zeros(100_000, np.float32))).raise_for_status()
            yield gateway


def json_call(count):
    return json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [count], "data": [0.5] * count}]}).encode()


def message(model, array):
    about = {"name": "x", "datatype": tensors.datatype_of(array), "shape": array.shape}
    return pb.ModelInferRequest(model_name=model, inputs=[about], raw_input_contents=[array.tobytes()])


def call_grpc(gateway, requests, streamed=False):
    with grpc.insecure_channel(gateway.grpc_address, [("grpc.max_receive_message_length", -1)]) as channel:
        options = {"metadata": list(AUTH.items()), "timeout": 60}
        if not streamed:
            return pb.ModelInferResponse.FromString(channel.unary_unary(f"{RPC}Infer")(requests, **options))
        replies = channel.stream_stream(f"{RPC}StreamInfer")(iter(requests), **options)
        return list(map(pb.ModelStreamInferResponse.FromString, replies))


def http_request(kind):
    data = bytes(4 * COUNT)
    match kind:
        case "image":
            return EMBED, {"content": data, "headers": PNG}
        case "form":
            return EMBED, {"files": {"file": data}}
        case "chunked":
            return EMBED, {"content": [data], "headers": PNG}
        case "gzip":
            return EMBED, {"content": gzip.compress(data, 1), "headers": PNG | {"content-encoding": "gzip"}}
        case "json":
            return TOP, {"content": json_call(500_000)}
        case "job":
            return "/v1/jobs/infer", {"json": {"model": "gw-top", "inputs": {"x": [0.5] * 300_000}}}
        case "binary":
            return TOP, binary_call(x=np.zeros(COUNT, np.float32))
        case "reply":
            return "/v2/models/gw-fill/infer", binary_call(x=np.array([COUNT]))
    tensor = {"dims": [COUNT], "data_type": 1, "raw_data": data}
    body = message_types()[0](inputs={"x": tensor}).SerializeToString()
    return "/v1/models/gw-top:predict", {"content": body, "headers": BINARY}


@contextlib.contextmanager
def bounded(gateway, most=1.5 * BUDGET):
    """The default is what all callers' bodies take together. Threads and buffers add up to 28 MB to the shares."""
    memory = Memory(gateway)
    with ThreadPoolExecutor(2 * CALLERS) as threads:
        yield threads
    assert memory.peak() < most
    until(lambda: memory.now() < BUDGET / 2)  # Parsing JSON leaves Python some half-used arenas, which it reuses.


@pytest.mark.parametrize("kind", ["image", "form", "chunked", "gzip", "json", "job", "binary", "predict", "reply"])
def test_callers_wait_for_the_budget(tight, kind):
    path, request = http_request(kind)
    with bounded(tight) as threads:
        statuses = set(threads.map(lambda _: tight.http.post(path, **request).status_code, range(CALLERS)))
    assert statuses in ({200}, {202})


def test_grpc_callers_wait_for_the_budget(tight):
    request = message("gw-top", np.ones(COUNT, np.float32)).SerializeToString()
    with bounded(tight) as threads:
        replies = list(threads.map(lambda _: call_grpc(tight, request), range(CALLERS)))
    assert {reply.raw_output_contents[0] for reply in replies} == {np.float32(1).tobytes()}


def test_a_stream_of_large_requests_and_replies_keeps_its_order(tight):
    counts = [COUNT, 1, COUNT - 1, COUNT - 2]
    requests = [message("gw-fill", np.array([count])) for count in counts]
    requests[1:1] = [message("gw-top", np.ones(COUNT, np.float32))] * 3
    with bounded(tight):
        replies = call_grpc(tight, [each.SerializeToString() for each in requests], streamed=True)
    assert [each.infer_response.outputs[0].shape[0] for each in replies] == [COUNT, 1, 1, 1, *counts[1:]]


def test_json_past_the_limit_is_refused(tight):
    body = json_call(MB)
    packed = {"content": gzip.compress(body, 1), "headers": JSON | {"content-encoding": "gzip"}}
    with bounded(tight, 10 * MB):
        replies = [tight.http.post(TOP, content=body, headers={HEADER_LENGTH: str(len(body))})]
        replies.append(tight.http.put("/v1/embeddings/light/k", content=body, headers=JSON))
        for path in (TOP, "/v1/jobs/infer", "/v1/models/gw-top:predict"):
            replies += [tight.http.post(path, content=body, headers=JSON), tight.http.post(path, **packed)]
    for reply in replies:
        assert reply.status_code == 413 and "4 MB (INFERQ_MAX_JSON_BYTES)" in reply.text and "binary" in reply.text


def test_short_bodies_that_would_swell_are_refused(tight):
    typed = message_types()[0](inputs={"x": {"dims": [COUNT], "data_type": 7, "int64_data": [1] * COUNT}})
    padded = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [5001], "data": ["x" * 20_000, *[1] * 5000]}]}
    with bounded(tight, 20 * MB):
        for reply in (
            tight.http.post(TOP, content=b"[" + b"[]," * MB + b"[]]"),
            tight.http.post("/v1/models/gw-top:predict", content=typed.SerializeToString(), headers=BINARY),
            tight.http.post("/v2/models/gw-fill/infer", **binary_call(x=np.array([2 * COUNT]))),
        ):
            assert reply.status_code == 413 and "INFERQ_GATEWAY_MEMORY_BYTES" in reply.text
        assert tight.http.post(TOP, json=padded).status_code == 400


def test_the_defaults_take_a_batch_of_images_as_json(gateway, tight):
    values = np.random.default_rng(0).random(8 * 3 * 224 * 224, np.float32)
    call = {"inputs": [{"name": "x", "datatype": "FP32", "shape": values.shape, "data": values.tolist()}]}
    assert np.float32(gateway.http.post(TOP, json=call).json()["outputs"][0]["data"][0]) == values.max()


def test_callers_who_wait_for_a_job_keep_neither_body_nor_share(idle_stack):
    redis, rows = redis_of(idle_stack), np.zeros((256, 16), np.float32)
    call = binary_call(a=rows, b=rows)
    # Padding makes the body large, where the model takes only a small batch.
    head = int(call["headers"][HEADER_LENGTH])
    body = b" " * 8 * MB + call["content"]
    headers = {HEADER_LENGTH: str(head + 8 * MB)}
    request = pb.ModelInferRequest(
        model_name="add-sub",
        parameters={"padding": {"string_param": " " * 500_000}},
        inputs=[{"name": name, "datatype": "FP32", "shape": [256, 16]} for name in "ab"],
        raw_input_contents=[rows.tobytes()] * 2,
    ).SerializeToString()
    before = redis.zcard(keys.OPEN)
    with Gateway(idle_stack, gateway_memory_bytes=BUDGET) as gateway, contextlib.ExitStack() as callers:
        memory = Memory(gateway)
        infer = callers.enter_context(grpc.insecure_channel(gateway.grpc_address)).unary_unary(f"{RPC}Infer")
        calls = [infer.future(request, metadata=list(AUTH.items())) for _ in range(5 * CALLERS)]
        for _ in range(CALLERS):
            callers.enter_context(gateway.begin("/v2/models/add-sub/infer", len(body), headers)).sendall(body)
        until(lambda: redis.zcard(keys.OPEN) == before + CALLERS + len(calls))
        # The open calls take 12 to 21 MB. Kept messages, the smaller of the two kinds, would add this much to that.
        until(lambda: memory.now() < len(calls) * len(request))
    until(lambda: redis.zcard(keys.OPEN) == before)


def test_a_small_share_does_not_call_off_the_trim_that_follows_a_large_one(stack, monkeypatch):
    trims = []
    monkeypatch.setattr(allocator, "trim", lambda: trims.append(None))

    async def main():
        budget = Budget(stack.settings.model_copy(update={"gateway_memory_bytes": BUDGET}))
        for cost in (BUDGET // 2, 100_000):
            await budget.take(cost)
            budget.release()
        assert len(trims) == 1  # The large body is still in use at this one.
        await asyncio.to_thread(until, lambda: len(trims) == 2, 10)

    asyncio.run(main())


def test_staging_writes_what_msgpack_would():
    large = np.arange(1 << 16).reshape(256, -1)
    arrays = {"a": large.T, "b": large > 9, "c": large[:128].astype(np.float16), "d": large[:0]}
    assert tensors.to_staged(arrays) == msgpack.packb(tensors.pack_all(arrays))
