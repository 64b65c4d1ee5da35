"""A config.pbtxt as Python models see it, and as it is stored for them and for ensembles."""

import json
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2 as schema

from inferq.specs import ModelSpec, split_ref
from inferq.tensors import DTYPES
from inferq.triton import config_fields
from inferq_models.formats import triton_config
from inferq_models.formats.declared import Parameters

TYPE_NUMBERS: dict[str, int] = {
    name: schema.DataType.Value(f"TYPE_{name.replace('BYTES', 'STRING')}") for name in DTYPES
}


class ModelConfig:
    """What `auto_complete_config` fills in. It may add to the config.pbtxt, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def __str__(self) -> str:
        return json.dumps(self._config)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (stated := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {stated}, above the model's {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        self._config.setdefault("model_transaction_policy", {}).update(transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output)

    def _add(self, role: str, tensor: Mapping[str, Any]) -> None:
        if missing := {"name", "data_type", "dims"} - tensor.keys():
            raise ValueError(f"add_{role} needs {' and '.join(sorted(missing))}")
        tensor = {**tensor, "dims": [int(length) for length in tensor["dims"]]}
        stated = next((each for each in self._config[role] if each["name"] == tensor["name"]), None)
        if stated is None:
            self._config[role].append(tensor)
            return
        for key in ("data_type", "dims"):
            if stated[key] not in ("TYPE_INVALID", [], tensor[key]):
                raise ValueError(
                    f"config.pbtxt gives the {role} {tensor['name']} the {key} {stated[key]}, "
                    f"and the model gives it {tensor[key]}"
                )
        stated.update(tensor)


def to_json(message: Any) -> str:
    return json.dumps(config_fields(message))


def from_json(text: str) -> Any:
    return json_format.Parse(text, schema.ModelConfig())


def render(spec: ModelSpec, parameters: Parameters, source: Any) -> str:
    """The config that describes `spec`, with all else that `source` says, since the model's code may read it."""
    message = schema.ModelConfig()
    message.CopyFrom(source)
    for field in ("input", "output", "max_batch_size", "version_policy"):
        message.ClearField(field)
    for key in [key for key in message.parameters if key.startswith(triton_config.PREFIX)]:
        del message.parameters[key]
    described = text_format.Parse(triton_config.render(spec, parameters), schema.ModelConfig())
    if not source.HasField("dynamic_batching"):
        described.ClearField("dynamic_batching")
    message.MergeFrom(described)
    message.platform, message.backend = ("ensemble", "") if spec.steps else ("", "python")
    ragged = {each.name for each in source.input if each.allow_ragged_batch}
    for entry in message.input:
        entry.allow_ragged_batch = entry.name in ragged
    for entry, step in zip(message.ensemble_scheduling.step, spec.steps, strict=True):
        entry.model_name, version = split_ref(step.model)
        entry.model_version = version or -1
    return str(text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True))
