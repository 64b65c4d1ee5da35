import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inferq.errors import InferqError
from inferq_models.runtime.backend import Device
from inferq_models.runtime.pooling import extract
from inferq_models.runtime.runner import OnnxRunner
from tests.models.kit import DOUBLE, EIGHT_PIXELS, MEAN_COLOUR, model, runner


def test_strings_may_be_text_or_bytes(upload):
    loaded = runner(upload({"a.onnx": model("(string[N] x) => (string[N] y) { y = Identity(x) }")})[0])
    assert loaded.run({"x": np.array(["né", "猫".encode(), ""], object)}, ["y"])["y"].tolist() == ["né", "猫", ""]
    with pytest.raises(InferqError, match="utf-8"):
        loaded.run({"x": np.array([b"\xff"], object)}, ["y"])


def test_threads_share_a_runner_and_arrays_may_be_strided_or_empty(upload):
    loaded = runner(upload({"a.onnx": model(DOUBLE)})[0])
    inputs = [np.arange(rows * 4, dtype="f").reshape(4, rows).T for rows in range(40)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(lambda x: loaded.run({"x": x}, ["y"])["y"], inputs), strict=True):
            assert np.array_equal(y, 2 * x)


def test_a_failure_leaves_the_runner_usable(upload):
    graph = model("(int64[N] x) => (float[N] y) { y = Gather(table, x) }", table=np.arange(3, dtype="f"))
    loaded = runner(upload({"a.onnx": graph})[0])
    with pytest.raises(InferqError, match="out of data bounds") as caught:
        loaded.run({"x": np.array([9])}, ["y"])
    assert caught.value.code == "model_failed"
    assert loaded.run({"x": np.array([2])}, ["y"])["y"] == 2


def test_an_embedding_is_never_nan(upload):
    (prepared,) = upload({"a.onnx": model(MEAN_COLOUR)}, preprocess=EIGHT_PIXELS, normalize=True)
    assert extract(prepared.spec, "y", np.zeros((1, 3))).tolist() == [0, 0, 0]
    with pytest.raises(InferqError, match="NaN"):
        extract(prepared.spec, "y", np.array([[0, np.inf, 0]]))


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_the_cpu_never_stands_in_for_a_gpu(upload, provider):
    (prepared,) = upload({"a.onnx": model(DOUBLE)})
    with pytest.raises(InferqError, match=provider):
        OnnxRunner(prepared.spec, prepared.folder, Device(provider))
