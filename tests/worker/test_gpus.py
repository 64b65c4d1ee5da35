"""GPU workers, with stand-ins for NVML and CUDA. Those marked `gpu` need the real thing."""

import json
import re
from pathlib import Path

import numpy as np
import psutil
import pytest

from inferq_models import builders
from inferq_models.images.feed import PIXELS, feed
from inferq_models.runtime.backend import Device
from inferq_models.runtime.index_check import Lookups
from inferq_models.runtime.pixel_runner import PixelRunner
from inferq_models.runtime.runner import OnnxRunner
from inferq_worker.host import assignments, gpus
from tests.support import graphs
from tests.support.pictures import cosine, picture
from tests.worker.conftest import FIRST, SECOND, STANDINS

without_gpu = pytest.mark.skipif(bool(gpus.driver()), reason="needs a machine without a GPU")

# Listed for CUDAExecutionProvider, in float and float16 at opset 17, in ONNX Runtime's docs/OperatorKernels.md.
CUDA_KERNELS = {
    *("Add", "Cast", "Concat", "Conv", "ConvTranspose", "Cos", "Div", "Equal", "LayerNormalization", "MatMul", "Max"),
    *("Mul", "Pad", "ReduceMax", "Relu", "Reshape", "Resize", "Sin", "Slice", "Softmax", "Split", "Sub", "Transpose"),
    *("Identity", "Unsqueeze", "FastGelu", "Gelu", "MultiHeadAttention", "QuickGelu"),
    *(
        "BiasGelu",
        "SkipLayerNormalization",
        "ArgMax",
        "CumSum",
        "Expand",
        "Gather",
        "Not",
        "Range",
        "ReduceMean",
        "Shape",
        "Tanh",
    ),
}


@pytest.mark.parametrize(
    ("options", "env", "pinned"),
    [
        (["--workers", "2"], {}, {"gpu0": FIRST, "gpu1": SECOND}),
        (["--workers", "1", "--gpus", "1"], {}, {"gpu1": SECOND}),
        (["--workers", "1"], {"CUDA_VISIBLE_DEVICES": "GPU-bbbb"}, {"gpu1": SECOND}),
        (["--workers", "1", "--cpu"], {}, {"cpu": ""}),
    ],
)
def test_each_process_is_pinned_named_and_given_its_cores(gpu_workers, options, env, pinned):
    _, reports = gpu_workers(*options, count=len(pinned), **env)
    found = {w.name.partition("-")[0]: psutil.Process(w.pid).environ()["CUDA_VISIBLE_DEVICES"] for w in reports()}
    assert found == pinned
    assert sum(worker.cores for worker in reports()) == max(assignments.usable_cores(), len(pinned))


@pytest.mark.parametrize(
    ("cores", "memory", "gpu_memory", "shares"),
    [
        (2, 24, [], [1, 1]),
        (2, 4, [], [2]),
        (8, 16, [], [4, 4]),
        (16, 128, [], [1] * 16),
        (16, 128, [80], [2] * 8),
        (8, 128, [16], [4, 4]),
        (2, 128, [80] * 4, [1] * 4),
    ],
)
def test_there_is_a_process_for_each_core_where_memory_allows(monkeypatch, cores, memory, gpu_memory, shares):
    monkeypatch.setattr(assignments, "usable_cores", lambda: cores)
    monkeypatch.setattr(assignments, "usable_memory", lambda: memory << 30)
    monkeypatch.setattr(
        gpus, "visible", lambda: [gpus.Gpu(n, f"GPU-{n}", "A", gb << 30) for n, gb in enumerate(gpu_memory)]
    )
    plan = assignments.plan(None, ["default"])
    assert [each.cores for each in plan] == shares
    assert {each.threads for each in plan} == {min(cores, 4)}


def test_sixteen_cores_feed_a_gpu_through_several_processes(monkeypatch):
    monkeypatch.setattr(assignments, "usable_cores", lambda: 32)
    monkeypatch.setattr(gpus, "visible", lambda: [gpus.Gpu(0, FIRST, "A", 1000), gpus.Gpu(1, SECOND, "A", 1000)])
    plan = assignments.plan(None, ["default"])
    assert [(each.gpu, each.cores, each.gpu_bytes) for each in plan] == [(FIRST, 4, 212), (SECOND, 4, 212)] * 4


def test_the_gpu_path_gives_right_results_and_survives_a_fatal_error(gpu_workers, tmp_path):
    q, reports = gpu_workers("--gpus", "1", "--workers", "1", count=1)
    jobs = q.embed_many([picture(seed) for seed in range(45)], "light", reuse=False)
    for seed, job in enumerate(jobs):
        assert cosine(job.result(60), graphs.light_embedding(picture(seed))) > 0.999
    assert {(job.status().device, job.status().provider) for job in jobs} == {("cuda:1", "CUDAExecutionProvider")}
    asked = [json.loads(line)["CUDAExecutionProvider"] for line in (tmp_path / "sessions").read_text().splitlines()]
    assert {(each["use_tf32"], each["gpu_mem_limit"]) for each in asked} == {("0", str(int(0.85 * 16e9)))}

    (before,) = reports()
    assert before.device_memory_bytes == 10**9
    (tmp_path / f"broken-{before.pid}").touch()
    status = q.embed(picture(1), "light", reuse=False).wait(60)
    assert (status.state, status.attempts) == ("succeeded", 2)
    assert [worker.pid != before.pid for worker in reports()] == [True]


def test_an_index_outside_its_table_is_refused_as_on_a_cpu(tmp_path):
    text = """g (int32[N,T] ids) => (float[M,2] y) <int64[1] flat = {-1}> {
        wide = Cast <to = 7> (ids) row = Reshape(wide, flat) y = Gather(table, row) }"""
    lookups = Lookups(graphs.save(tmp_path / "m.onnx", text, table=np.ones((300, 2), np.float32)))
    lookups.check({"ids": np.int32([[-300, 299]])})
    for index in (300, -301):
        with pytest.raises(ValueError, match=f"ids holds {index}, out of data bounds"):
            lookups.check({"ids": np.int32([[0, index]])})


def test_tensorrt_engines_are_cached_apart_for_each_model(gpu_workers, tmp_path):
    q, _ = gpu_workers("--tensorrt", "--gpus", "0", "--workers", "1", count=1)
    assert q.embed(picture(1), "light", reuse=False).wait(60).provider == "TensorrtExecutionProvider"
    q.infer("add-sub", {"a": [[1] * 16], "b": [[1] * 16]}).result(60)
    asked = [
        json.loads(line).get("TensorrtExecutionProvider") for line in (tmp_path / "sessions").read_text().splitlines()
    ]
    caches = [each["trt_engine_cache_path"] for each in asked if each and "trt_engine_cache_path" in each]
    assert len(set(caches)) == len(caches) == 2


@without_gpu
def test_a_worker_refuses_to_start_if_cuda_does_not_load(cli):
    """The ONNX Runtime here is the real GPU wheel, which would carry on with the CPU."""
    refused = cli("worker", env={"PYTHONPATH": str(STANDINS / "nvml")}, status=1, timeout=90).stderr
    assert re.search(r"CUDA does not work here\. .*(does not load|has no CUDA).*Install|install", refused)
    assert "--cpu" in refused


@without_gpu
def test_a_gpu_that_is_not_there_is_named(cli):
    assert "no NVIDIA driver" in cli("worker", "--gpus", "0", status=1).stderr
    nvml = {"PYTHONPATH": str(STANDINS / "nvml")}
    assert "the GPUs here are 0 (GPU-aaaa" in cli("worker", "--gpus", "2", env=nvml, status=1).stderr
    assert "here are 1 (" in cli("worker", "--gpus", "0", env=nvml | {"CUDA_VISIBLE_DEVICES": "1"}, status=1).stderr
    assert "names '7'" in cli("worker", env=nvml | {"CUDA_VISIBLE_DEVICES": "7"}, status=1).stderr


def test_the_builders_emit_only_operators_that_cuda_has():
    sources = "".join(path.read_text() for path in Path(builders.__file__).parent.glob("*.py"))
    emitted = set(re.findall(r'\b(?:graph|self|make_node|_node)\(\s*"([A-Z]\w+)"', sources))
    assert {"MatMul", "MultiHeadAttention", "ConvTranspose"} <= emitted <= CUDA_KERNELS


def compare(q, name, folder, device):
    """The lowest cosine between the CPU's plain path and the feeding path on `device`, over several batch sizes."""
    spec = q.models.get(name)
    folder = q.models.download(name, folder, extract=True) / str(spec.version)
    plain, feeding = OnnxRunner(spec, folder, Device()), PixelRunner(spec, folder, device)
    pixels = np.random.default_rng(0).integers(0, 256, (7, *spec.image.preprocess.fixed_size, 3), np.uint8)
    expected = [plain.run(feed(spec, each), ["embedding"])["embedding"] for each in pixels]
    batches = [feeding.run({PIXELS: pixels[:rows]}, ["embedding"])["embedding"] for rows in (7, 1, 3, 5)]
    assert list(map(len, batches)) == [7, 1, 3, 5]
    return min(cosine(got, want) for batch in batches for got, want in zip(batch, expected, strict=False))


def test_padding_and_normalising_on_the_device_change_no_result(q, tmp_path):
    assert compare(q, "light", tmp_path, Device()) > 0.99999


@pytest.mark.gpu
@pytest.mark.skipif(not gpus.driver(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.99999), ("fp16", 0.999)])
def test_cuda_agrees_with_the_cpu(q, tmp_path, precision, least):
    added = q.models.upload("on-gpu", "hf:facebook/dinov2-small", precision=precision).result(600)
    assert compare(q, added.ref, tmp_path, Device("cuda")) > least
    assert q.embed(picture(1), added.ref, reuse=False).wait(120).provider == "CUDAExecutionProvider"
