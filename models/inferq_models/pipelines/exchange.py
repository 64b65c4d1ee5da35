"""The tensors, requests and responses of Triton's Python backend."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from inferq.errors import InferqError, WorkerFault
from inferq.tensors import Array, datatype_of
from inferq_models.pipelines import host
from inferq_models.pipelines.configs import TYPE_NUMBERS

_DLPACK_CPU = (1, 0)


class TritonModelException(Exception):
    pass


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)

    def __init__(self, message: object, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message


def unsupported(what: str) -> TritonModelException:
    return TritonModelException(f"inferq does not support {what}")


def type_number(array: Array) -> int | None:
    return TYPE_NUMBERS.get(datatype_of(array))


def as_bytes(array: Array) -> Array:
    """Strings as Triton hands them to a model."""
    values = [bytes(each) if isinstance(each, bytes) else str(each).encode() for each in array.flat]
    return np.array(values, object).reshape(array.shape)


def _text(name: str | bytes) -> str:
    """Triton takes bytes for any name, and a model often has one from a tensor."""
    return name.decode() if isinstance(name, bytes) else name


class _Capsule:
    """NumPy takes DLPack from objects, while Triton's API passes bare capsules too."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


class Tensor:
    def __init__(self, name: str, numpy_array: Array) -> None:
        self._name, self._array = _text(name), np.asarray(numpy_array)
        if type_number(self._array) is None:
            raise unsupported(f"the type {self._array.dtype}, which the tensor {name} has")

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return type_number(self._array)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> object:
        return self.__dlpack__()

    @staticmethod
    def from_dlpack(name: str, dlpack: Any) -> Tensor:
        try:
            return Tensor(name, np.from_dlpack(dlpack if hasattr(dlpack, "__dlpack__") else _Capsule(dlpack)))
        except (BufferError, RuntimeError) as error:
            raise unsupported(f"Tensor.from_dlpack but for NumPy's types in CPU memory ({name}: {error})") from None

    def __dlpack__(self, **options: Any) -> Any:
        # A capsule cannot say that it is read-only, so NumPy makes none of such an array.
        return np.require(self._array, requirements="W").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        if parameters:
            raise unsupported("the parameters of an InferenceResponse")
        self._tensors, self._error = list(output_tensors or ()), error
        if not all(isinstance(each, Tensor) for each in self._tensors):
            raise TypeError("output_tensors takes a list of pb_utils.Tensor")

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return "{}"


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Mapping[str, object] | str | None = None,
    ) -> None:
        self._parameters = parameters if isinstance(parameters, str) else json.dumps(parameters or {})
        model_name = _text(model_name)
        self.set_flags(flags)
        self._id, self._correlation_id, self._timeout = _text(request_id), correlation_id, timeout
        self._inputs, self._outputs = list(inputs), list(map(_text, requested_output_names))
        self._ref = model_name if int(model_version) < 1 else f"{model_name}:{model_version}"
        self._host = host.current()

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> list[str]:
        return self._outputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def timeout(self) -> int:
        return self._timeout

    def flags(self) -> int:
        return 0

    def set_flags(self, flags: int) -> None:
        if flags:
            raise unsupported("the flags of an InferenceRequest, which belong to sequence batching")

    def parameters(self) -> str:
        return self._parameters or "{}"

    def trace(self) -> None:
        """Nothing is traced, but models pass this on to the requests that they make."""

    def is_cancelled(self) -> bool:
        return False

    def get_response_sender(self) -> NoReturn:
        raise unsupported("InferenceRequest.get_response_sender, which belongs to decoupled models")

    def set_release_flags(self, flags: int) -> NoReturn:
        raise unsupported("InferenceRequest.set_release_flags")

    def exec(self, decoupled: bool = False) -> InferenceResponse:
        if decoupled:
            raise unsupported("exec(decoupled=True)")
        inputs = {each.name(): each.as_numpy() for each in self._inputs}
        try:
            outputs = self._host.call(self._ref, host.Request(self._id, inputs, self._outputs, self._parameters))
        except WorkerFault:
            raise
        except InferqError as error:
            code = TritonError.NOT_FOUND if error.code == "unknown_model" else TritonError.INTERNAL
            return InferenceResponse(error=TritonError(error.message, code))
        return InferenceResponse(
            [Tensor(name, as_bytes(array) if array.dtype == object else array) for name, array in outputs.items()]
        )

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[InferenceResponse]:
        return asyncio.get_running_loop().run_in_executor(None, self.exec, decoupled)
