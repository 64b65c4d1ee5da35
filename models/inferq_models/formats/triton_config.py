"""Triton's config.pbtxt, read and written by its own schema, and its Python counterpart `ModelConfig`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from pydantic import ValidationError
from tritonclient.grpc import model_config_pb2 as schema

from inferq.errors import InferqError
from inferq.specs import ModelSpec, Shape, TensorSpec
from inferq.storage.layout import CONFIG
from inferq.tensors import DTYPES
from inferq.uploads import ModelConfig, TensorConfig
from inferq_models.formats.declared import Declared, Parameters
from inferq_models.formats.files import inside, read_text, refuse

PREFIX = "inferq."
_UNSUPPORTED = ("sequence_batching", "batch_input", "batch_output", "model_operations", "model_repository_agents")
_UNSUPPORTED_ON_TENSORS = ("is_shape_tensor", "allow_ragged_batch", "is_non_linear_format_io")


def read(path: Path) -> Any:
    """The file as a protobuf message, which is empty if there is no file."""
    try:
        return text_format.Parse(read_text(path) if path.is_file() else "", schema.ModelConfig())
    except text_format.ParseError as error:
        raise refuse(f"{CONFIG} does not follow Triton's schema, at {error}") from None


def platform(message: Any) -> str:
    """`onnx`, or Triton's name for any other way to run a model."""
    if message.HasField("ensemble_scheduling"):
        return "ensemble"
    named = {message.platform, message.backend} - {"", "onnxruntime_onnx", "onnxruntime"}
    return str(min(named, default="onnx"))


def served_versions(message: Any, present: Sequence[int]) -> list[int]:
    """The versions that `version_policy` picks. As in Triton, that is the highest one if there is no policy."""
    policy = message.version_policy
    if policy.HasField("specific"):
        wanted = sorted(set(policy.specific.versions))
        if not wanted or not set(wanted) <= set(present):
            raise refuse(f"{CONFIG} has a version_policy for the versions {wanted}, and the folder holds {present}.")
        return wanted
    return sorted(present) if policy.HasField("all") else sorted(present)[-(policy.latest.num_versions or 1) :]


def declare(message: Any, folders: Sequence[Path], *, ragged: bool = False) -> Declared:
    """What the message says, with its label files read from the first of `folders` that has each.

    `ragged` allows ragged batches, for models that get their requests one by one.
    """
    _check_supported(message, [key for key in _UNSUPPORTED_ON_TENSORS if not ragged or key != "allow_ragged_batch"])
    if message.max_batch_size < 0:
        raise refuse(f"{CONFIG} has a negative max_batch_size. Use 0 for a model that takes no batches.")
    batched = message.max_batch_size > 0
    return Declared(
        inputs=tuple(
            _tensor(each, batched).but(optional=each.optional, layout=_layout(each)) for each in message.input
        ),
        outputs=tuple(_tensor(each, batched).but(labels=each.label_filename or None) for each in message.output),
        labels={each.name: _labels(each.label_filename, folders) for each in message.output if each.label_filename},
        max_batch=message.max_batch_size if batched or message.input else None,
        queue_delay=message.dynamic_batching.max_queue_delay_microseconds / 1e6,
        parameters=_parameters(message),
    )


def override(declared: Declared, config: ModelConfig) -> Declared:
    """`declared`, with what a `ModelConfig` says in place of its own tensors and batch size."""
    batch = (-1,) if config.max_batch_size else ()

    def convert(tensor: TensorConfig) -> TensorSpec:
        datatype = _datatype(tensor.name, tensor.datatype.upper())
        reshape = None if tensor.reshape is None else (*batch, *tensor.reshape)
        shape = (*batch, *tensor.dims)
        return TensorSpec(name=tensor.name, datatype=datatype, shape=shape, reshape=reshape, optional=tensor.optional)

    return declared.but(
        inputs=tuple(map(convert, config.inputs)) or declared.inputs,
        outputs=tuple(map(convert, config.outputs)) or declared.outputs,
        labels=declared.labels | {each.name: tuple(each.labels) for each in config.outputs if each.labels},
        max_batch=config.max_batch_size if batch or config.inputs else declared.max_batch,
    )


def render(spec: ModelSpec, parameters: Parameters) -> str:
    """A config.pbtxt from which `declare` gives the same model again."""
    message = schema.ModelConfig(name=spec.name, platform="onnxruntime_onnx", max_batch_size=spec.max_batch)
    skip = 1 if spec.max_batch else 0
    for tensors, entries in ((spec.inputs, message.input), (spec.outputs, message.output)):
        for tensor in tensors:
            data_type = "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"
            entry = entries.add(name=tensor.name, data_type=data_type, dims=(tensor.shape or ())[skip:])
            if tensor.reshape is not None:
                entry.reshape.SetInParent()
                entry.reshape.shape.extend(tensor.reshape[skip:])
            if tensor.optional:
                entry.optional = True
            if tensor.layout:
                entry.format = tensor.layout
            if tensor.labels:
                entry.label_filename = tensor.labels
    if spec.max_batch:
        message.dynamic_batching.SetInParent()
        message.dynamic_batching.max_queue_delay_microseconds = round(spec.queue_delay * 1e6)
    for key, value in parameters.model_dump(mode="json", exclude_defaults=True).items():
        message.parameters[PREFIX + key].string_value = value if isinstance(value, str) else json.dumps(value)
    return str(text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True))


def _check_supported(message: Any, on_tensors: Sequence[str]) -> None:
    used = [field.name for field, _ in message.ListFields() if field.name in (*_UNSUPPORTED, "cc_model_filenames")]
    for tensor in (*message.input, *message.output):
        used += [f"{key} on {tensor.name}" for key in on_tensors if getattr(tensor, key, False)]
    if message.model_transaction_policy.decoupled:
        used.append("model_transaction_policy.decoupled")
    for accelerator in message.optimization.execution_accelerators.gpu_execution_accelerator:
        if dict(accelerator.parameters).get("precision_mode", "FP32").upper() != "FP32":
            used.append("precision_mode (inferq has --precision for that)")
    if used:
        raise refuse(f"{CONFIG} sets {', '.join(used)}, which would change results and is not supported. Remove it.")


def _tensor(entry: Any, batched: bool) -> TensorSpec:
    batch: Shape = (-1,) if batched else ()
    reshape = (*batch, *entry.reshape.shape) if entry.HasField("reshape") else None
    known = entry.data_type in schema.DataType.values()
    kind = schema.DataType.Name(entry.data_type) if known else str(entry.data_type)
    return TensorSpec(
        name=entry.name,
        datatype=_datatype(entry.name, kind) if entry.data_type else "",
        shape=(*batch, *entry.dims) if entry.dims or reshape is not None else None,
        reshape=reshape,
    )


def _layout(entry: Any) -> str | None:
    known = schema.ModelInput.Format
    return str(known.Name(entry.format)) if entry.format and entry.format in known.values() else None


def _datatype(tensor: str, kind: str) -> str:
    datatype = kind.removeprefix("TYPE_").replace("STRING", "BYTES")
    if datatype not in DTYPES:
        raise refuse(f"The config gives {tensor} the type {kind}. inferq supports {', '.join(DTYPES)}.")
    return datatype


def _labels(name: str, folders: Sequence[Path]) -> tuple[str, ...]:
    for folder in folders:
        if (path := folder / inside(name, CONFIG)).is_file():
            if not (text := read_text(path).rstrip()):
                raise refuse(f"The label file {name} is empty. Write one label a line, in the order of the classes.")
            return tuple(line.strip() for line in text.split("\n"))
    raise refuse(f"{CONFIG} has the label_filename {name!r}, and there is no such file. Put it beside the config.")


def _parameters(message: Any) -> Parameters:
    """Parameters without inferq's prefix tune Triton's threads and memory, and do not bear on results."""
    given = {
        key.removeprefix(PREFIX): value.string_value
        for key, value in message.parameters.items()
        if key.startswith(PREFIX)
    }
    if unknown := sorted(given.keys() - Parameters.model_fields.keys()):
        raise _bad_parameter(unknown[0], f"inferq knows {', '.join(Parameters.model_fields)}")
    for key in given.keys() & {"agreement", "text"}:
        try:
            given[key] = json.loads(given[key])
        except ValueError:
            raise _bad_parameter(key, "it is not JSON") from None
    try:
        return Parameters.model_validate(given)
    except ValidationError as error:
        raise _bad_parameter(error.errors()[0]["loc"][0], error.errors()[0]["msg"]) from None


def _bad_parameter(key: object, reason: str) -> InferqError:
    return refuse(f"{CONFIG} has a wrong parameter {PREFIX}{key}: {reason}.")
