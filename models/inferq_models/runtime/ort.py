"""The one place that imports ONNX Runtime, whose telemetry is on unless it is turned off before the import."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

__all__ = ["ort"]
