"""What one step of a pipeline adds to a job, and what a key-value cache saves."""

import runpy
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
from rig import row

EXAMPLES = Path(__file__).resolve().parents[2] / "models" / "examples"
STEPS, JOBS_PER_ROUND, PROMPT, NEW_TOKENS = 50, 20, 256, 64

TENSORS = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 16 }
output { name: "y" data_type: TYPE_FP32 dims: 16 }
"""
GRAPH = """<ir_version: 9, opset_import: ["": 19]>
step (float[N, 16] x) => (float[N, 16] y) <float one = {1}> { y = Add(x, one) }"""
CODE = """import triton_python_backend_utils as pb_utils

def call(model, x, times):
    for _ in range(times):
        inputs = [pb_utils.Tensor("x", x)]
        request = pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=["y"])
        x = request.exec().output_tensors()[0].as_numpy()
    return x

class TritonPythonModel:
    def execute(self, requests):
        rows = [request.inputs()[0].as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", {})]) for x in rows]
"""
KINDS = {
    "onnx-steps": "ensemble step, ONNX",
    "python-steps": "ensemble step, Python",
    "model-calls": "call to another model",
    "graph-calls": "call to an own graph",
}


def _chain(model, length):
    names = ["x", *(f"t{index}" for index in range(1, length)), "y"]
    steps = "".join(
        f'step {{ model_name: "{model}" input_map {{ key: "x" value: "{names[index]}" }} '
        f'output_map {{ key: "y" value: "{names[index + 1]}" }} }}\n'
        for index in range(length)
    )
    return f'platform: "ensemble"\n{TENSORS}ensemble_scheduling {{ {steps} }}'


def _write_models(repository):
    """Every step adds 1, so an answer shows how many have run."""
    graph = onnx.parser.parse_model(GRAPH).SerializeToString()
    files = {"bench-onnx/config.pbtxt": TENSORS, "bench-onnx/1/model.onnx": graph}
    expressions = {"bench-python": "x + 1"}
    for length in (1, 1 + STEPS):
        files[f"bench-onnx-steps-{length}/config.pbtxt"] = _chain("bench-onnx", length)
        files[f"bench-python-steps-{length}/config.pbtxt"] = _chain("bench-python", length)
        files[f"bench-graph-calls-{length}/1/own.onnx"] = graph
        expressions[f"bench-model-calls-{length}"] = f"call('bench-onnx', x, {length})"
        expressions[f"bench-graph-calls-{length}"] = f"call('own', x, {length})"
    for name, expression in expressions.items():
        files[f"{name}/config.pbtxt"] = f'backend: "python"\n{TENSORS}'
        files[f"{name}/1/model.py"] = CODE.format(expression)
    for name, content in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_bytes(content.encode() if isinstance(content, str) else content)
    shutil.copytree(EXAMPLES / "generator", repository / "generator")
    runpy.run_path(str(EXAMPLES / "make_graphs.py"))["generator"](repository)
    (repository / "generator").rename(repository / "bench-generator")


def _compare(client, first, second, times):
    """The median seconds and the outputs of two jobs, which take turns after one untimed run each."""
    outputs = [client.infer(*job).result(120) for job in (first, second)]
    seconds = [], []
    for _ in range(times):
        for job, taken in zip((first, second), seconds, strict=True):
            start = time.perf_counter()
            client.infer(*job).result(120)
            taken.append(time.perf_counter() - start)
    return [statistics.median(each) for each in seconds], outputs


def _step(client, kind, rounds):
    inputs = {"x": np.zeros((1, 16), np.float32)}
    jobs = [(f"bench-{kind}-{length}", inputs) for length in (1, 1 + STEPS)]
    (short, long), outputs = _compare(client, *jobs, rounds * JOBS_PER_ROUND)
    if [each["y"][0, 0] for each in outputs] != [1, 1 + STEPS]:
        raise RuntimeError(f"Not all steps of {kind} ran.")
    return row(f"Time added by one {KINDS[kind]}", (long - short) / STEPS * 1000, "ms", target="< 0.2 ms")


def _generation(client, rounds):
    inputs = {"prompt": np.random.default_rng(0).integers(0, 256, PROMPT), "count": [NEW_TOKENS]}
    jobs = [("bench-generator", {**inputs, "use_cache": [use]}) for use in (True, False)]
    (cached, rerun), (one, other) = _compare(client, *jobs, rounds)
    np.testing.assert_array_equal(one["tokens"], other["tokens"])
    work = f"{NEW_TOKENS} tokens after a prompt of {PROMPT}, with the cache"
    return row(work, NEW_TOKENS / cached, "tokens/s", "rerunning the full graph", NEW_TOKENS / rerun, "≥ 5")


def pipelines(rig):
    """Times whole jobs from the client, one at a time."""
    _write_models(rig.folder / "pipelines")
    rig.q.models.upload("bench", rig.folder / "pipelines").result(300)
    for kind in KINDS:
        yield _step(rig.q, kind, rig.rounds)
    yield _generation(rig.q, rig.rounds)
