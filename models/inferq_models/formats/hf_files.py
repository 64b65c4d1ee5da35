"""Which files of a Hugging Face style folder make the model. The caller and the worker both go by these rules."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inferq.errors import InferqError
from inferq.uploads import PREPROCESS_FILE
from inferq_models.formats.files import HUB_CONFIG, refuse

BUILT = ("vit", "dinov2", "dinov2_with_registers", "clip", "clip_vision_model", "sam")
"""The model types whose graphs inferq builds from safetensors."""
SETTINGS = (HUB_CONFIG, PREPROCESS_FILE)
EMBEDDING_KEY = "inferq_embedding_output"
"""In the config.json of a converted model: the output that is its embedding."""
INSTALL_EXPORT = "pip install 'inferq[export]'"

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


def checkpoint(names: Sequence[str]) -> list[str]:
    return ["model.safetensors"] if "model.safetensors" in names else list(filter(_SHARD.fullmatch, names))


def buildable(names: Sequence[str], settings: Mapping[str, Any]) -> bool:
    return settings.get("model_type") in BUILT and bool(checkpoint(names))


def graph(names: Sequence[str], what: str) -> str | None:
    graphs = [name for name in names if name.lower().endswith(".onnx")]
    usual = [name for name in _USUAL_GRAPHS if name in graphs]
    if len(graphs) > 1 and not usual:
        raise refuse(f"{what} holds several ONNX files. Add the path of one to the source: {', '.join(graphs[:30])}.")
    return next(iter(usual or graphs), None)


def labels(settings: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """The class names in a config.json, for the output that transformers calls `logits`."""
    names = settings.get("id2label")
    if not isinstance(names, dict) or not names or not all(key.isdecimal() and len(key) < 7 for key in names):
        return {}
    return {"logits": tuple(str(names.get(str(index), index)) for index in range(max(map(int, names)) + 1))}


def no_model(names: Sequence[str], settings: Mapping[str, Any], what: str) -> InferqError:
    kind = settings.get("model_type")
    if kind in BUILT:
        return refuse(f"{what} has neither model.safetensors nor an ONNX file. Save the model as safetensors.")
    if kind:
        return refuse(
            f"{what} is a {kind} model with no ONNX file, and inferq builds only {', '.join(BUILT)} by itself. "
            f"Other vision models are converted on the caller's side, after `{INSTALL_EXPORT}`; "
            "export any other kind to ONNX first."
        )
    return refuse(
        f"{what} holds no model, only {', '.join(names[:8]) or 'an empty folder'}. Give an .onnx file, a Triton model "
        f"folder, or a folder with {HUB_CONFIG} and model.safetensors."
    )
