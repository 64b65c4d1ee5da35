"""The real tritonclient, in all four of its forms."""

import asyncio
import importlib
import inspect
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.gateway.serving import AUTH, add_sub_call
from tests.support.processes import until

A, B = np.arange(32, dtype=np.float32).reshape(2, 16), np.ones((2, 16), np.float32)


def tensors(module, options=None, **arrays):
    inputs = [
        module.InferInput(name, list(each.shape), np_to_triton_dtype(each.dtype)) for name, each in arrays.items()
    ]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array, **options or {})
    return inputs


class Triton:
    """Calls the client with the token, awaits what needs it, and gives gRPC's messages as dicts."""

    def __init__(self, form, gateway, runner):
        self.module, self.is_grpc, self._runner = (
            importlib.import_module(f"tritonclient.{form}"),
            "grpc" in form,
            runner,
        )

        async def connect():
            return self.module.InferenceServerClient(gateway.grpc_address if self.is_grpc else gateway.address)

        self.client = runner.run(connect())

    def settle(self, value):
        return self._runner.run(value) if inspect.iscoroutine(value) else value

    def __getattr__(self, name):
        method = getattr(self.client, name)
        extra = {"as_json": True} if "as_json" in inspect.signature(method).parameters else {}
        return lambda *args, headers=AUTH, **kwargs: self.settle(method(*args, headers=dict(headers), **kwargs | extra))

    def tensors(self, **arrays):
        return tensors(self.module, **arrays)


@pytest.fixture(params=["http", "http.aio", "grpc", "grpc.aio"])
def triton(request, gateway):
    with asyncio.Runner() as runner:
        client = Triton(request.param, gateway, runner)
        yield client
        client.settle(client.client.close())


def test_health_needs_no_token_and_the_rest_does(triton):
    assert triton.is_server_live(headers={}) and triton.is_server_ready(headers={})
    for headers in ({}, {"authorization": "Bearer wrong"}):
        with pytest.raises(InferenceServerException, match="INFERQ_TOKEN"):
            triton.infer("add-sub", triton.tensors(a=A, b=B), headers=headers)


def test_a_space_before_the_token_is_no_part_of_it(gateway):
    """perf_analyzer passes on the one that follows the colon of its -H."""
    with tritonclient.grpc.InferenceServerClient(gateway.grpc_address) as client:
        assert client.is_model_ready("add-sub", headers={"authorization": f" {AUTH['authorization']}"})


def test_metadata_and_config(triton):
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    assert triton.is_model_ready("add-sub") and triton.is_model_ready("add-sub", "1")
    assert not any(triton.is_model_ready(*ref) for ref in (["absent"], ["add-sub", "9"], ["no name"]))
    metadata = triton.get_model_metadata("add-sub")
    assert (metadata["versions"], metadata["platform"]) == (["1"], "onnxruntime_onnx")
    assert [(each["name"], list(map(int, each["shape"]))) for each in metadata["inputs"]] == [
        ("a", [-1, 16]),
        ("b", [-1, 16]),
    ]
    config = triton.get_model_config("add-sub", "1")
    config = config["config"] if triton.is_grpc else config
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (256, "TYPE_FP32")
    if not triton.is_grpc:
        assert (config["input"][0]["dims"], config["input"][0]["format"]) == ([16], "FORMAT_NONE")


def test_infer_with_version_id_and_chosen_outputs(triton):
    result = triton.infer("add-sub", triton.tensors(a=A, b=B))
    np.testing.assert_array_equal([result.as_numpy("sum"), result.as_numpy("difference")], [A + B, A - B])
    outputs = [triton.module.InferRequestedOutput("difference")]
    result = triton.infer("add-sub", triton.tensors(a=A, b=B), "1", outputs, request_id="é-7")
    reply = result.get_response(as_json=True) if triton.is_grpc else result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("é-7", "add-sub", "1")
    assert [each["name"] for each in reply["outputs"]] == ["difference"]


@pytest.mark.parametrize("count", [0, 3, 100_000])
def test_mixed_types(triton, count):
    x, text = np.arange(count, dtype=np.float32), np.array([f"ü{n}".encode() for n in range(count)], object)
    half = (x % 100).astype(np.float16)
    result = triton.infer("gw-mixed", triton.tensors(x=x, text=text, flag=x > 1, half=half))
    for name, expected in {"whole": x.astype(np.int64), "echo": text, "flipped": x <= 1, "half_again": half}.items():
        np.testing.assert_array_equal(result.as_numpy(name), expected, strict=bool(count))


def test_json_tensors_keep_their_values(gateway):
    import tritonclient.http as module

    x, text = np.array([0.1, np.inf, np.nan], np.float32), np.array(["a", "", "ü"], object)
    inputs = tensors(module, {"binary_data": False}, x=x, text=text, flag=x > 1)
    inputs += tensors(module, half=np.ones(3, np.float16))
    outputs = [module.InferRequestedOutput(name, binary_data=name == "flipped") for name in ("same", "flipped", "echo")]
    with module.InferenceServerClient(gateway.address) as client:
        result = client.infer("gw-mixed", inputs, outputs=outputs, headers=dict(AUTH))
    np.testing.assert_array_equal(result.as_numpy("same"), x)
    assert result.get_output("echo")["data"] == ["a", "", "ü"]
    assert result.as_numpy("flipped").tolist() == [True, False, True]


def test_classification(triton):
    scores = np.array([[0.25, 2, -1], [3, 1, 3.5]], np.float32)
    outputs = [triton.module.InferRequestedOutput("y", class_count=2)]
    assert triton.infer("gw-classes", triton.tensors(x=scores), outputs=outputs).as_numpy("y").tolist() == [
        [b"2.000000:1:bee", b"0.250000:0:ant"],
        [b"3.500000:2:cat", b"3.000000:0:ant"],
    ]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, http, algorithm):
    names = ["compression"] if triton.is_grpc else ["request_compression", "response_compression"]
    result = triton.infer("add-sub", triton.tensors(a=A, b=B), **{f"{name}_algorithm": algorithm for name in names})
    np.testing.assert_array_equal(result.as_numpy("sum"), A + B)
    reply = http.post("/v2/models/add-sub/infer", json=add_sub_call(), headers={"accept-encoding": algorithm})
    assert reply.headers["content-encoding"] == algorithm


def test_errors(triton):
    shared = triton.tensors(a=A, b=B)
    shared[0].set_shared_memory("region", 128)
    for model, inputs, statuses, words in [
        ("absent", triton.tensors(a=A, b=B), ("404", "StatusCode.NOT_FOUND"), "no model absent"),
        ("add-sub", triton.tensors(a=A), ("400", "StatusCode.INVALID_ARGUMENT"), "expects the inputs a, b"),
        ("add-sub", shared, ("400", "StatusCode.INVALID_ARGUMENT"), "shared memory"),
    ]:
        with pytest.raises(InferenceServerException, match=words) as caught:
            triton.infer(model, inputs)
        assert triton.module.__name__.endswith("http.aio") or caught.value.status() in statuses


def test_shared_memory_can_be_cleared_but_not_registered(triton):
    triton.unregister_system_shared_memory()
    triton.unregister_cuda_shared_memory()
    assert not triton.get_system_shared_memory_status()
    with pytest.raises(InferenceServerException, match="does not support shared memory"):
        triton.register_system_shared_memory("region", "/key", 8)


def test_unload_and_load(triton):
    def state():
        index = triton.get_model_repository_index()
        return next(
            each["state"] for each in (index["models"] if triton.is_grpc else index) if each["name"] == "gw-classes"
        )

    triton.unload_model("gw-classes")
    assert (state(), triton.is_model_ready("gw-classes")) == ("UNAVAILABLE", False)
    triton.load_model("gw-classes")
    assert (state(), triton.is_model_ready("gw-classes")) == ("READY", True)
    with pytest.raises(InferenceServerException, match="no model absent"):
        triton.load_model("absent")
    with pytest.raises(InferenceServerException, match="new version"):
        triton.load_model("gw-classes", config='{"max_batch_size": 2}')


def test_statistics(triton):
    triton.infer("add-sub", triton.tensors(a=A, b=B))
    until(lambda: int(triton.get_inference_statistics("add-sub")["model_stats"][0].get("execution_count", 0)))
    assert {"add-sub", "light"} <= {each["name"] for each in triton.get_inference_statistics()["model_stats"]}


def test_a_stream_answers_in_order_and_survives_an_error(gateway):
    replies = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(gateway.grpc_address) as client:
        client.start_stream(lambda result, error: replies.put(error or result), headers=AUTH)
        for n in range(40):
            client.async_stream_infer("absent" if n == 5 else "add-sub", tensors(tritonclient.grpc, a=A * n, b=B))
        for n in range(40):
            reply = replies.get(timeout=60)
            assert "no model absent" in str(reply) if n == 5 else (reply.as_numpy("sum") == A * n + B).all()


def test_grpc_takes_typed_contents_and_guards_every_method(gateway):
    request = service_pb2.ModelInferRequest(model_name="add-sub")
    for name in "ab":
        request.inputs.add(name=name, datatype="FP32", shape=[1, 16], contents={"fp32_contents": [1.5] * 16})
    with grpc.insecure_channel(gateway.grpc_address) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=list(AUTH.items()))
        assert np.frombuffer(reply.raw_output_contents[0], np.float32).tolist() == [3] * 16
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods[2:]:
            call = channel.unary_unary(f"/inference.GRPCInferenceService/{method.name}")
            assert call.future(b"").code() == grpc.StatusCode.UNAUTHENTICATED
            assert call.future(b"\xff", metadata=list(AUTH.items())).code() != grpc.StatusCode.UNKNOWN
