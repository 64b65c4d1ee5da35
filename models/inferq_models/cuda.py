"""Finds out whether CUDA really works in this process, and why not."""

import contextlib
import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from inferq.errors import InferqError
from inferq.specs import ModelSpec, TensorSpec
from inferq_models.runner import PROVIDERS, Device, OnnxRunner
from inferq_models.runtime import ort

_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC
# A convolution and a product, so that cuDNN and cuBLAS both have to work.
_CANARY = """<ir_version: 9, opset_import: ["": 19]> canary (float[1,1,2,2] x) => (float[1,1,1,1] y) {
    sum = Conv(x, x)
    y = MatMul(sum, sum) }"""


def check(device: Device, driver_cuda: tuple[int, int] | None) -> Callable[[], bool]:
    """Runs a small model on the device, or raises with the cause and the remedy. Gives a function to ask again."""
    x, y = (TensorSpec(name=name, datatype="FP32", shape=None) for name in "xy")
    spec = ModelSpec(name="A test model", version=0, inputs=(x,), outputs=(y,))

    def run() -> bool:
        return bool(runner.run({"x": np.ones((1, 1, 2, 2), np.float32)}, ["y"])["y"].item() == 16)

    def works() -> bool:
        try:
            return run()
        except InferqError:
            return False

    _sleep_while_waiting()
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(onnx.parser.parse_model(_CANARY), Path(folder, spec.entry))
            runner = OnnxRunner(spec, Path(folder), device)
        if not run():
            raise InferqError("model_failed", "A test model gave a wrong result. Check the GPU with nvidia-smi.")
    except InferqError as error:
        cause = _cause(device, driver_cuda) or error.message
        raise InferqError("unavailable", f"CUDA does not work here. {cause} To use no GPU, pass --cpu.") from None
    return works


def _sleep_while_waiting() -> None:
    """By default a thread spins while the GPU works, on a core that could be decoding."""
    with contextlib.suppress(OSError, AttributeError):  # The check itself says what is missing.
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxSetFlags_v2(0, _BLOCKING_SYNC)


def _cause(device: Device, driver_cuda: tuple[int, int] | None) -> str | None:
    if PROVIDERS[device.provider] not in ort.get_available_providers():
        return (
            f"This ONNX Runtime has no {PROVIDERS[device.provider]}. Uninstall onnxruntime, then install inferq[gpu]."
        )
    major = int(ort.cuda_version.partition(".")[0])
    if driver_cuda and driver_cuda[0] < major:
        return (
            f"ONNX Runtime {ort.__version__} needs CUDA {major}, and the driver supports CUDA {driver_cuda[0]}. "
            "Upgrade the NVIDIA driver."
        )
    remedies = {
        **dict.fromkeys((f"libcudart.so.{major}", f"libcublas.so.{major}", "libcudnn.so.9"), "Install inferq[gpu]."),
        "libcuda.so.1": "Install the NVIDIA driver, or give the container its compute capability.",
    }
    for library, remedy in remedies.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            return f"{library} does not load. {remedy}"
    return "TensorRT may be missing. Install it, or leave out --tensorrt." if device.provider == "tensorrt" else None
