import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.models import kit
from tests.models.kit import DOUBLE, cosine, downloaded, embedder, encode, model, photo, runner

RANDOM = np.random.default_rng(0)
LAYER = model(
    "(float[N,64] x) => (float[N,128] y) { y = Gemm<transB=1>(x, w, b) }",
    w=RANDOM.normal(size=(128, 64)).astype("f"),
    b=RANDOM.normal(size=128).astype("f"),
)


@pytest.mark.parametrize(("precision", "max_batch"), [("fp16", 256), ("int8", 1)])
def test_an_image_model(upload, tmp_path, precision, max_batch):
    (full,) = upload(kit.tiny_vit(tmp_path))
    pictures = {f"{seed}.jpg": encode(photo(seed), "JPEG") for seed in range(3)}
    (reduced,) = upload(tmp_path, precision=precision, samples={**pictures, "notes.txt": "mine"})
    spec = reduced.spec
    assert (spec.name, spec.precision, spec.max_batch) == (f"m-{precision}", precision, max_batch)
    assert spec.fingerprint != full.spec.fingerprint
    assert spec.files["model.onnx"].size < 0.7 * full.spec.files["model.onnx"].size
    cosines = [cosine(embedder(full)(each), embedder(reduced)(each)) for each in pictures.values()]
    assert spec.agreement.model_dump() == pytest.approx(
        {"mean": np.mean(cosines), "lowest": min(cosines), "samples": 3}
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_tensor_model_keeps_float32_at_its_edges(upload, precision):
    (full,), (reduced,) = (
        upload({"a.onnx": LAYER}),
        upload({"a.onnx": LAYER}, name=f"m-{precision}", precision=precision),
    )
    assert (reduced.spec.name, reduced.spec.inputs) == (f"m-{precision}", full.spec.inputs)
    inputs = {"x": np.linspace(-1, 1, 128, dtype="f").reshape(2, 64)}
    expected, actual = (runner(each).run(inputs, ["y"])["y"] for each in (full, reduced))
    assert actual.dtype == np.float32
    assert cosine(expected, actual) > 0.999


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, whose CPU has AVX2 and no VNNI")
@pytest.mark.slow
def test_int8_does_not_overflow_without_vnni(upload):
    graph = model("(float[N,64] x) => (float[N,8] y) { y = MatMul(x, w) }", w=np.ones((64, 8), "f"))
    (reduced,) = upload({"a.onnx": graph}, precision="int8")
    program = f"""import numpy, pathlib
from inferq_models.runtime.runner import *
spec = ModelSpec.model_validate_json({reduced.spec.model_dump_json()!r})
runner = OnnxRunner(spec, pathlib.Path({str(reduced.folder)!r}), Device())
print(runner.run({{"x": numpy.ones((1, 64), "f")}}, [])["y"].min())"""
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", program]
    assert float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) == pytest.approx(64, rel=0.01)


def test_poor_agreement_on_the_users_samples_is_refused(refusal, tmp_path):
    weight = RANDOM.normal(size=(64, 64)).astype("f")
    weight[0] = 0
    graph = model("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weight)
    np.savez(tmp_path / "a.npz", x=np.array([[1e5, *RANDOM.normal(size=63)]], "f"))
    assert "0.99 is required" in refusal({"a.onnx": graph}, precision="int8", samples={"a.npz": tmp_path / "a.npz"})


def test_what_cannot_be_reduced(upload, refusal):
    assert "has none" in refusal({"a.onnx": model(DOUBLE)}, precision="int8")
    graph = "(float[N,3,8,8] x) => (float[N,2] y) { c = Conv(x, k) flat = Flatten(c) y = MatMul(flat, w) }"
    network = model(graph, k=np.ones((4, 3, 8, 8), "f"), w=np.ones((4, 2), "f"))
    assert "mostly convolutions" in refusal({"a.onnx": network}, precision="int8")
    assert "one row at a time" in refusal({"a.onnx": LAYER}, precision="int8", max_batch=8)
    assert "int8 already" in refusal(downloaded(upload({"a.onnx": LAYER}, precision="int8")[0]), precision="fp32")
