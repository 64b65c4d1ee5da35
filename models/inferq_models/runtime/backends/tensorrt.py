"""ONNX Runtime with TensorRT. It writes cached engines in place, and does not notice when the disk is full."""

import contextlib
import ctypes
import ctypes.util
import hashlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferq.errors import WorkerFault
from inferq.host.home import disk_problem
from inferq.specs import ModelSpec
from inferq_models.runtime.backend import Device, Runner
from inferq_models.runtime.backends.cuda import Cuda
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import Providers

log = logging.getLogger(__name__)

_UNREADABLE = re.compile("TensorRT EP (could not deserialize|failed to deserialize|Failed to Build Engine)")


class TensorRt(Cuda):
    provider = "TensorrtExecutionProvider"

    def load(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> Runner:
        with contextlib.suppress(_DamagedEngine):
            return self.load_as_it_is(spec, folder, device, shared)
        return self.load_as_it_is(spec, folder, device, shared)

    def load_reduced(self, spec: ModelSpec, folder: Path, device: Device) -> Runner:
        """TensorRT fuses and converts by itself."""
        return self.load(spec.but(precision="fp16"), folder, device)

    def providers(self, device: Device, spec: ModelSpec | None) -> Providers:
        if spec is None:
            return super().providers(device, spec)
        options = {"trt_fp16_enable": str(spec.precision == "fp16")}
        if engines := _engine_folder(spec, device.cache):
            options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(engines)}
        return [(self.provider, options), *super().providers(device, spec)]

    def raise_if_own(self, error: Exception, spec: ModelSpec, device: Device) -> None:
        """Empties the cache if `error` may come from a file in it."""
        engines = _engine_folder(spec, device.cache) if _UNREADABLE.search(str(error)) else None
        if files := list(engines.glob("*")) if engines else []:
            for file in files:
                with contextlib.suppress(OSError):
                    file.unlink()
            raise _DamagedEngine(
                f"A TensorRT engine of {spec.ref} in {engines} was damaged, and will be built again. "
                "Check that the disk has room."
            ) from None


class _DamagedEngine(WorkerFault):
    pass


def _engine_folder(spec: ModelSpec, root: Path | None) -> Path | None:
    """None where no engine can be kept. The model then runs all the same."""
    if not root or not spec.fingerprint:
        return None
    # TensorRT tells cached engines apart by the graph's shape alone, so versions that share a folder share weights.
    key = f"{spec.fingerprint} {spec.entry} {spec.precision} {ort.__version__} {_tensorrt_version()}"
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and not disk_problem(folder):
            return folder
    log.warning("%s is full or read-only, so TensorRT builds the engine of %s at every load.", root, spec.ref)
    return None


def _tensorrt_version() -> int | None:
    try:
        return int(ctypes.CDLL(ctypes.util.find_library("nvinfer") or "libnvinfer.so.10").getInferLibVersion())
    except OSError:
        return None


BACKEND = TensorRt()
