"""Runs a `TritonPythonModel`."""

import asyncio
import contextlib
import inspect
import logging
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from inferq.display import printable, storable
from inferq.errors import Code, InferqError, WorkerFault
from inferq.specs import ModelSpec, TensorSpec
from inferq.storage.layout import CONFIG
from inferq.tensors import DTYPES, Array, Tensors, datatype_of, reshape
from inferq_models.faults import NO_ROOM, disk_fault
from inferq_models.formats import triton_config
from inferq_models.pipelines import configs, host
from inferq_models.pipelines.exchange import InferenceRequest, InferenceResponse, Tensor, TritonError, as_bytes
from inferq_models.pipelines.host import Request
from inferq_models.pipelines.namespace import Namespace
from inferq_models.runtime.backend import Device

log = logging.getLogger(__name__)

_CALLS_AT_ONCE = 64


class MissingLibrary(InferqError):
    pass


def forbidden(name: str) -> InferqError:
    return InferqError(
        "forbidden",
        f"{name} is a Python model, and this worker does not run uploaded code. "
        "Its operator can allow that with INFERQ_ALLOW_PYTHON_MODELS=1.",
    )


class Program:
    """What the instances of one version share. `home` is the version's folder in Triton's layout."""

    def __init__(self, spec: ModelSpec, home: Path, device: Device) -> None:
        from inferq_models.pipelines.graphs import Graphs  # A worker with no Python model does without onnx.

        self.spec, self.home = spec, home
        self.label = spec.ref if spec.version else spec.name
        self.config = triton_config.read(home.parent / CONFIG)
        self.graphs = Graphs(spec, home, device)
        groups = self.config.instance_group
        self.instances: int = sum(max(each.count, 1) for each in groups) or 1
        on_cpu = not device.is_accelerator or (groups and all(each.kind == each.KIND_CPU for each in groups))
        self.kind = "CPU" if on_cpu else "GPU"


class Instance:
    """One import of the model's code and one object of its class. It serves one thread at a time."""

    def __init__(self, program: Program) -> None:
        self.home = program.home
        self._program = program
        self._namespace = Namespace(program.home, self)
        self._inputs = {each.name: each for each in program.spec.inputs}
        self._outputs = {each.name: each for each in program.spec.outputs}
        self._model: Any = None
        self._call: host.Call | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def complete_config(self) -> Any:
        """The config as `auto_complete_config` leaves it."""
        model_class = self._model_class()
        if not hasattr(model_class, "auto_complete_config"):
            return self._program.config
        with self._running("auto_complete_config"):
            given = configs.ModelConfig(configs.to_json(self._program.config))
            return configs.from_json(str(model_class.auto_complete_config(given) or given))

    def initialize(self, index: int = 0) -> None:
        program, model_class = self._program, self._model_class()
        arguments = {
            "model_config": configs.to_json(program.config),
            "model_instance_kind": program.kind,
            "model_instance_name": f"{program.spec.name}_0_{index}",
            "model_instance_device_id": "0",  # A worker sees only its own GPU.
            "model_repository": str(self.home.parent),
            "model_version": self.home.name,
            "model_name": program.spec.name,
        }
        with self._running("initialize"):
            model = model_class()
            if hasattr(model, "initialize"):
                model.initialize(arguments)
        self._model = model

    def execute(self, requests: Sequence[Request], call: host.Call) -> list[Tensors | InferqError]:
        """An answer or an error for each request. It raises if the model's code does."""
        self._call = call
        try:
            with self._running("execute"):
                responses = self._model.execute([self._request(each) for each in requests])
                if inspect.isawaitable(responses):
                    responses = self._event_loop().run_until_complete(responses)
        finally:
            self._call = None
        if not isinstance(responses, list | tuple) or len(responses) != len(requests):
            given = f"{len(responses)} responses" if isinstance(responses, list | tuple) else type(responses).__name__
            raise self._error(f"answered {len(requests)} request(s) with {given}. Return a list with one for each.")
        return [self._answer(request, response) for request, response in zip(requests, responses, strict=True)]

    def call(self, ref: str, request: Request) -> Tensors:
        if file := self._program.graphs.find(ref):
            return self._program.graphs.run(file, request.inputs, request.outputs)
        if self._call is None:
            raise self._error(f"called {ref} outside execute, where it can call only its own graphs.")
        return self._call(ref, request)

    def close(self) -> None:
        try:
            with self._running("finalize"):
                if hasattr(self._model, "finalize"):
                    self._model.finalize()
        except InferqError as error:
            log.warning("%s", error)
        self._model = None
        self._namespace.close()
        if self._loop:
            self._loop.close()

    def _model_class(self) -> Any:
        entry = self._program.spec.entry
        with self._running("its import"):
            model_class = getattr(self._namespace.load(entry), "TritonPythonModel", None)
        if not hasattr(model_class, "execute"):
            raise self._error(f"has no class TritonPythonModel with a method execute. Define one in {entry}.")
        return model_class

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(ThreadPoolExecutor(_CALLS_AT_ONCE))
        return self._loop

    def _request(self, request: Request) -> InferenceRequest:
        tensors = []
        for name, array in request.inputs.items():
            spec = self._inputs[name]
            # The model may write to its inputs, which other steps read too, and so does a retry.
            own = as_bytes(array) if spec.datatype == "BYTES" else array.copy()
            tensors.append(Tensor(name, own if spec.reshape is None else reshape(own, spec.shape, spec.reshape)))
        return InferenceRequest(
            request.id, 0, tensors, request.outputs or list(self._outputs), parameters=request.parameters
        )

    def _answer(self, request: Request, response: object) -> Tensors | InferqError:
        if not isinstance(response, InferenceResponse):
            return self._error(f"answered with {type(response).__name__}. Return an InferenceResponse.")
        if (error := response.error()) is not None:
            invalid = isinstance(error, TritonError) and error.code() == TritonError.INVALID_ARG
            return self._error(f"answered with an error: {error}", "bad_input" if invalid else "model_failed")
        given = {each.name(): each.as_numpy() for each in response.output_tensors()}
        names = request.outputs or self._outputs
        if missing := [name for name in names if name not in given]:
            return self._error(f"gave no output {missing[0]}, which its config lists; it gave {list(given)}.")
        try:
            return {name: _conform(self._outputs[name], given[name]) for name in names}
        except ValueError as error:
            return self._error(f"gave an output that does not suit its config: {error}.")

    @contextlib.contextmanager
    def _running(self, stage: str) -> Iterator[None]:
        token = host.running.set(self)
        try:
            yield
        except BaseException as error:  # Even sys.exit() must not end the thread that other jobs wait for.
            raise self._explain(stage, error) from None
        finally:
            host.running.reset(token)

    def _explain(self, stage: str, error: BaseException) -> InferqError:
        if isinstance(error, WorkerFault):
            return error
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return disk_fault(error.errno, error.filename or f"The folder that {self._program.label} writes in")
        root, places = self.home.parent, []
        for frame, line in traceback.walk_tb(error.__traceback__):
            places.append((Path(frame.f_code.co_filename), line))
        if isinstance(error, SyntaxError):
            places.append((Path(error.filename or ""), error.lineno or 0))
        own = [
            f"{path.relative_to(self.home if path.is_relative_to(self.home) else root)}, line {line}"
            for path, line in reversed(places)
            if path.is_relative_to(root)
        ]
        callers = f" (called from {'; '.join(own[1:4])})" if own[1:] else ""
        where = f"in {stage}, at {own[0]}{callers}" if own else f"in {stage}"
        if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith(self._namespace.name):
            return MissingLibrary(
                "model_failed",
                printable(
                    f"{self._program.label} imports {error.name} {where}, and the worker does not have it. "
                    "Install that library in the workers' environment."
                ),
            )
        reason = str(error).replace(f"{self._namespace.name}.", "").replace(f"{root}/", "")
        return self._error(f"failed {where}: {type(error).__name__}: {reason}".removesuffix(": "))

    def _error(self, text: str, code: Code = "model_failed") -> InferqError:
        return InferqError(code, printable(f"{self._program.label} {text}"))


def _conform(spec: TensorSpec, array: Array) -> Array:
    """A copy in the declared type, since the model may use its buffer again. As in Triton, any shape passes."""
    dtype, given = DTYPES[spec.datatype], datatype_of(array)
    if given == spec.datatype == "BYTES":
        values = [each if isinstance(each, str | bytes) else str(each) for each in array.ravel().tolist()]
        if any(isinstance(each, str) and storable(each) != each for each in values):
            raise ValueError(f"{spec.name} holds text that is not valid Unicode")
        own = np.array(values, object).reshape(array.shape)
    elif "BYTES" in (given, spec.datatype):
        raise ValueError(f"{spec.name} is {given}, not {spec.datatype}")
    else:
        with np.errstate(all="ignore"):
            own = array.astype(dtype)
        if dtype.kind != "f" and dtype != array.dtype and not np.array_equal(own, array):
            raise ValueError(f"{spec.name} is {given}, with values that {spec.datatype} cannot hold")
    return own if spec.reshape is None or own.ndim != len(spec.reshape) else reshape(own, spec.reshape, spec.shape)
