"""ONNX Runtime on the cores."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from inferq.errors import InferqError
from inferq.host.limits import has_bf16
from inferq.specs import ModelSpec
from inferq_models.runtime.backend import Device, Runner
from inferq_models.runtime.runner import OrtBackend

INSTALL_OPENVINO = "This CPU has bf16, which about doubles the speed. To use it, install inferq[openvino]."


class Cpu(OrtBackend):
    def load_reduced(self, spec: ModelSpec, folder: Path, device: Device) -> Runner | None:
        if not has_bf16():
            return None
        if not find_spec("openvino"):
            raise InferqError("unavailable", INSTALL_OPENVINO)
        device = replace(device, name="openvino")
        return device.backend.load(spec, folder, device)


BACKEND = Cpu()
