"""The one place that imports ONNX Runtime, whose telemetry is on unless it is turned off before the import."""

import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

__all__ = ["ort", "small_session"]


def small_session(model: Any) -> Any:
    """For an ONNX model of inferq's own, which runs on the calling thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
