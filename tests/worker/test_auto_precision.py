"""`--precision auto`: what a version stores, and what each device makes of it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from inferq import load_run
from inferq.host.limits import has_bf16
from inferq_models.runtime.auto_precision import Runners
from inferq_models.runtime.backend import Device
from inferq_models.runtime.backends import cpu
from tests.models import kit
from tests.support import graphs
from tests.support.pictures import cosine, picture

with_bf16 = pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")
WEIGHTS = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
# The small difference of two large products, which 16 bits cannot hold unless x is small.
FRAGILE = """g (float[N,64] x) => (float[N,64] y) {
    near = MatMul(x, w) square = Mul(x, x) large = MatMul(square, v) shifted = Add(near, large)
    rounded = MatMul(shifted, eye) y = Sub(rounded, large) }"""
FRAGILE_WEIGHTS = {"w": WEIGHTS, "v": WEIGHTS.T / 20, "eye": np.eye(64, dtype=np.float32)}
NO_NETWORK = r"""
#include <stdio.h>
#include <stdlib.h>
static int refuse(const char* call) {
    FILE* log = fopen(getenv("CALLS"), "a"); fprintf(log, "%s\n", call); fclose(log); return -1;
}
int socket() { return refuse("socket"); }
int connect() { return refuse("connect"); }
int getaddrinfo() { return refuse("getaddrinfo"); }
"""


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return kit.tiny_vit(tmp_path_factory.mktemp("vit"))


def add(q, source, **options):
    return q.models.get(q.models.upload(f"m{os.urandom(4).hex()}", source, **options).result(120).ref)


def folder_of(q, spec, tmp_path):
    return q.models.download(spec.ref, tmp_path, extract=True) / str(spec.version)


def test_only_built_graphs_are_auto_by_default_and_all_store_fp32(q, vit, tmp_path):
    built, exact = add(q, vit), add(q, vit, precision="fp32")
    assert [(each.precision, each.auto_precision) for each in (built, exact, q.models.get("light"))] == [
        ("fp32", True),
        ("fp32", False),
        ("fp32", False),
    ]
    assert (built.files["model.onnx"], built.max_batch) == (exact.files["model.onnx"], 256)
    again = [add(q, q.models.download(each.ref, tmp_path)) for each in (built, exact)]
    assert [each.auto_precision for each in again] == [True, False]

    jobs = [q.embed(picture(1), each.ref) for each in (built, exact)]
    assert 0.9995 < cosine(*(job.result(60) for job in jobs)) <= 1.000001
    usual = ("bf16", "OpenVINO") if has_bf16() else ("fp32", "CPUExecutionProvider")
    assert [(job.status().precision, job.status().provider) for job in jobs] == [
        usual,
        ("fp32", "CPUExecutionProvider"),
    ]


@with_bf16
def test_a_version_keeps_its_samples_and_stays_exact_where_they_disagree(q, tmp_path):
    graph, specs = graphs.save(tmp_path / "m.onnx", FRAGILE, **FRAGILE_WEIGHTS), {}
    for scale in (1, 10_000):
        (tmp_path / str(scale)).mkdir()
        np.savez(tmp_path / f"{scale}/x.npz", x=scale * WEIGHTS[:1])
        first = add(q, graph, precision="auto", samples=tmp_path / str(scale), max_batch=8)
        specs[scale] = add(q, q.models.download(first.ref, tmp_path))
        assert specs[scale].files["inferq.samples/0.npz"] == first.files["inferq.samples/0.npz"]
    jobs = [q.infer(spec.ref, {"x": WEIGHTS[:3]}) for spec in specs.values()]
    assert [job.wait(60).precision for job in jobs] == ["bf16", "fp32"]
    assert min(map(cosine, *(job.result()["y"] for job in jobs), strict=True)) > 0.9995
    runners = Runners(specs[10_000], folder_of(q, specs[10_000], tmp_path), Device())
    assert "runs in fp32. In bf16 it agrees only to cosine 0." in runners.note


def test_a_gpu_runs_fp16_and_a_batch_that_overflows_again_in_fp32(q, gpu_workers, vit, tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"
    product, built = add(q, graphs.save(tmp_path / "m.onnx", text, w=WEIGHTS), precision="auto"), add(q, vit)
    on_gpu, _ = gpu_workers("--gpus", "0", "--workers", "1", count=1)
    for scale, precision in ((1, "fp16"), (1e5, "fp32"), (1, "fp16")):
        job = on_gpu.infer(product.ref, {"x": np.float32(scale) * WEIGHTS[:1]})
        assert cosine(job.result(60)["y"][0], WEIGHTS[0] @ WEIGHTS) > 0.9999
        assert job.status().precision == precision
    job = on_gpu.embed(picture(1), built.ref, reuse=False)
    assert cosine(job.result(60), q.embed(picture(1), add(q, vit, precision="fp32").ref).result(60)) > 0.9995
    assert (job.status().precision, job.status().provider) == ("fp16", "CUDAExecutionProvider")


@with_bf16
def test_a_runs_summary_names_its_precision_and_the_extra_where_that_would_help(own_cli, vit, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    own_cli("models", "add", "m", vit)
    assert "m:1 (bf16) into" in own_cli("embed", tmp_path / "a.png", "-m", "m", "-o", tmp_path / "quick").stdout

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['openvino'] = None")
    without = {"PYTHONPATH": str(tmp_path)}
    said = own_cli("embed", tmp_path / "a.png", "-m", "m", "-o", tmp_path / "slow", env=without).stdout
    assert "m:1 (fp32) into" in said
    assert cpu.INSTALL_OPENVINO in said
    assert json.loads(own_cli("runs", "show", tmp_path / "slow", "--json").stdout)["precisions"] == ["fp32"]
    assert cosine(*(load_run(tmp_path / name)[0][0] for name in ("quick", "slow"))) > 0.9995
    findings = {each["check"]: each for each in json.loads(own_cli("doctor", "--json", env=without).stdout)}
    assert findings["bf16"]["remedy"] == "Install inferq[openvino]."


@pytest.mark.skipif(not find_spec("openvino") or not shutil.which("cc"), reason="needs OpenVINO and a C compiler")
def test_openvino_reports_nothing_even_if_its_first_models_load_at_once(q, vit, tmp_path):
    """Every call by which Python, native code or a child process could reach a network is noted, and refused."""
    spec = add(q, vit)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "guard.so", "-"], input=NO_NETWORK.encode(), check=True
    )
    (home := tmp_path / "empty").mkdir()
    # Nothing that would turn its telemetry off, such as CI or DO_NOT_TRACK.
    env = {"HOME": str(home), "LD_PRELOAD": str(tmp_path / "guard.so"), "CALLS": str(tmp_path / "calls")}
    program = f"""
import pathlib, sys, numpy
from concurrent.futures import ThreadPoolExecutor
from inferq.specs import ModelSpec
from inferq_models.runtime.backend import Device
device, spec = Device("openvino"), ModelSpec.model_validate_json({spec.model_dump_json()!r})
load, folder = device.backend.load, pathlib.Path({str(folder_of(q, spec, tmp_path))!r})
*_, runner = ThreadPoolExecutor(3).map(lambda _: load(spec, folder, device), range(3))
print(runner.run({{"pixels": numpy.zeros((2, 32, 32, 3), "uint8")}}, [])["embedding"].shape)
print([name for name in sys.modules if "telemetry" in name or ".ovc" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "(2, 32)\n[]\n"
    assert not (tmp_path / "calls").exists()
    assert not list(home.iterdir())

    with socket.create_server(("127.0.0.1", 0)) as server:
        control = f"import socket; socket.socket().connect({server.getsockname()})"
        assert subprocess.run([sys.executable, "-c", control], env=env, capture_output=True).returncode
    assert (tmp_path / "calls").read_text() == "socket\n"
