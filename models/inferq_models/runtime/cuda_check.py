"""Finds out whether CUDA really works in this process, and why not."""

import contextlib
import ctypes
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from inferq.errors import InferqError, WorkerFault
from inferq.specs import ModelSpec, TensorSpec
from inferq_models.faults import writing
from inferq_models.runtime.backend import Device
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import OnnxRunner

_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC
_HEADER = '<ir_version: 9, opset_import: ["": 19]> canary (float[1,1,2,2] x) => (float[1,1,1,1] y)'
# Each gives 16 for an input of ones. Every node depends on that input, so none is folded away.
_OWN_KERNELS = """<int64[2] axes = {2, 3}> { twice = Add(x, x) square = Mul(twice, twice) share = Softmax(square)
    part = Div(twice, share) y = ReduceSum(part, axes) }"""
_CUDNN_AND_CUBLAS = "{ sum = Conv(x, x) y = MatMul(sum, sum) }"
_NO_CODE = re.compile("no kernel image|invalid device function|named symbol not found")


def check(device: Device) -> Callable[[], bool]:
    """Runs small models on the device, or raises with the cause and the remedy. Gives a function to ask again."""
    runners: list[OnnxRunner] = []

    def works() -> bool:
        try:
            return all(map(_is_right, runners))
        except InferqError:
            return False

    _sleep_while_waiting()
    # TensorRT would run all with kernels of its own, but it leaves the operators that it lacks to ONNX Runtime's.
    for graph, on in (_OWN_KERNELS, replace(device, name="cuda")), (_CUDNN_AND_CUBLAS, device):
        try:
            runners.append(_load(graph, on))
            if not _is_right(runners[-1]):
                raise InferqError("model_failed", "A test model gave a wrong result. Check the GPU with nvidia-smi.")
        except InferqError as error:
            cause = _cause(error, on) or error.message
            raise InferqError("unavailable", f"CUDA does not work here. {cause} To use no GPU, pass --cpu.") from None
    return works


def _load(graph: str, device: Device) -> OnnxRunner:
    x, y = (TensorSpec(name=name, datatype="FP32", shape=None) for name in "xy")
    spec = ModelSpec(name="A test model", version=0, inputs=(x,), outputs=(y,))
    with writing(), tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(f"{_HEADER} {graph}"), Path(folder, spec.entry))
        return OnnxRunner(spec, Path(folder), device)


def _is_right(runner: OnnxRunner) -> bool:
    return bool(abs(runner.run({"x": np.ones((1, 1, 2, 2), np.float32)}, ["y"])["y"].item() - 16) < 0.01)


def _sleep_while_waiting() -> None:
    """By default a thread spins while the GPU works, on a core that could be decoding."""
    with contextlib.suppress(OSError, AttributeError):  # The check itself says what is missing.
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxSetFlags_v2(0, _BLOCKING_SYNC)


def _cause(error: InferqError, device: Device) -> str | None:
    if isinstance(error, WorkerFault):
        return None
    if found := _NO_CODE.search(error.message):
        return (
            f"This build of ONNX Runtime {ort.__version__} has no code for this GPU's architecture ({found[0]}). "
            "Install one built for the compute capability that `nvidia-smi --query-gpu=compute_cap --format=csv` "
            "shows, or choose another GPU with --gpus."
        )
    if device.backend.provider not in ort.get_available_providers():
        return f"This ONNX Runtime has no {device.backend.provider}. Uninstall onnxruntime, then install inferq[gpu]."
    major = int(ort.cuda_version.partition(".")[0])
    if (driver_cuda := device.driver_cuda) and driver_cuda[0] < major:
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
    return "TensorRT may be missing. Install it, or leave out --tensorrt." if device.name == "tensorrt" else None
