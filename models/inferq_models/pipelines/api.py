"""What a Python model gets when it imports `triton_python_backend_utils`."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from inferq import triton
from inferq.tensors import DTYPES, Array
from inferq_models.pipelines import host
from inferq_models.pipelines.configs import TYPE_NUMBERS, ModelConfig  # noqa: F401
from inferq_models.pipelines.exchange import (  # noqa: F401
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
    as_bytes,
    type_number,
)
from inferq_models.pipelines.metrics import MetricFamily  # noqa: F401

TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = "CPU", "GPU"
TRITON_STRING_TO_NUMPY = {f"TYPE_{name.replace('BYTES', 'STRING')}": dtype.type for name, dtype in DTYPES.items()}

Config = Mapping[str, Any]


def _log(message: str, level: int = logging.INFO) -> None:
    logging.getLogger(__name__).log(level, "%s", message)


class Logger:
    """Writes to the worker's log."""

    VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    log = staticmethod(_log)
    log_verbose = staticmethod(partial(_log, level=VERBOSE))
    log_info = staticmethod(partial(_log, level=INFO))
    log_warn = staticmethod(partial(_log, level=WARNING))
    log_error = staticmethod(partial(_log, level=ERROR))


class PreferredMemory:
    """A preference that is never acted on: answers are always in CPU memory."""

    def __init__(self, preferred_memory_type: str, preferred_device_id: int = 0) -> None:
        self.memory_type, self.device_id = preferred_memory_type, preferred_device_id


def get_model_dir() -> str:
    return str(host.current().home)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _entry(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _entry(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> type[np.generic]:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type[np.generic] | None:
    return next((DTYPES[name].type for name, number in TYPE_NUMBERS.items() if number == data_type), None)


def numpy_to_triton_type(data_type: DTypeLike) -> int | None:
    return type_number(np.empty(0, data_type))


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return triton.join_strings(as_bytes(input_tensor).flat)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(triton.split_strings(bytes(encoded_tensor))[0], object)


def _tensor(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    return next((each for each in tensors if each.name() == name), None)


def _entry(entries: Iterable[Config], name: str) -> Config | None:
    return next((each for each in entries if each["name"] == name), None)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"inferq does not support triton_python_backend_utils.{name}")
