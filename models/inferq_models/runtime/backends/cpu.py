"""ONNX Runtime on the cores."""

from inferq_models.runtime.runner import OrtBackend

BACKEND = OrtBackend()
