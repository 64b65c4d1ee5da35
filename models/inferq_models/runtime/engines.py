"""The cache of TensorRT's engines. ONNX Runtime writes them in place, and does not notice when the disk is full."""

import contextlib
import ctypes
import ctypes.util
import hashlib
import logging
import os
import re
from pathlib import Path

from inferq.host.home import disk_problem
from inferq.specs import ModelSpec
from inferq_models.runtime.ort import ort

log = logging.getLogger(__name__)

_UNREADABLE = re.compile("TensorRT EP (could not deserialize|failed to deserialize|Failed to Build Engine)")


def folder_for(spec: ModelSpec, root: Path | None) -> Path | None:
    """None where no engine can be kept. The model then runs all the same."""
    if not root or not spec.fingerprint:
        return None
    # TensorRT tells cached engines apart by the graph's shape alone, so versions that share a folder share weights.
    key = f"{spec.fingerprint} {spec.entry} {ort.__version__} {_tensorrt_version()}"
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and not disk_problem(folder):
            return folder
    log.warning("%s is full or read-only, so TensorRT builds the engine of %s at every load.", root, spec.ref)
    return None


def discard_if_damaged(folder: Path | None, error: Exception) -> bool:
    """Whether `error` may come from a file in the cache, which is then emptied."""
    files = list(folder.glob("*")) if folder and _UNREADABLE.search(str(error)) else []
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
    return bool(files)


def _tensorrt_version() -> int | None:
    try:
        return int(ctypes.CDLL(ctypes.util.find_library("nvinfer") or "libnvinfer.so.10").getInferLibVersion())
    except OSError:
        return None
