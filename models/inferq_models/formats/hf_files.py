"""Which files of a Hugging Face style folder make the model. The caller and the worker both go by these rules."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inferq.errors import InferqError
from inferq.uploads import PREPROCESS_FILE
from inferq_models.formats.files import HUB_CONFIG, read_json, refuse

ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet")
BUILT = (
    "vit",
    "dinov2",
    "dinov2_with_registers",
    "clip",
    "clip_vision_model",
    "siglip",
    "siglip_vision_model",
    "sam",
    *ENCODERS,
)
"""The model types whose graphs inferq builds from safetensors."""

PROCESSOR, MODULES, VOCABULARY = "processor_config.json", "modules.json", "vocab.txt"
_SETTINGS = (
    *(HUB_CONFIG, PREPROCESS_FILE, PROCESSOR, MODULES, VOCABULARY, "tokenizer.json", "tokenizer_config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
_OF_A_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_KNOWN_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
EMBEDDING_KEY = "inferq_embedding_output"
"""In the config.json of a converted model: the output that is its embedding."""
INSTALL_EXPORT = "pip install 'inferq[export]'"

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


def checkpoint(names: Sequence[str]) -> list[str]:
    return ["model.safetensors"] if "model.safetensors" in names else list(filter(_SHARD.fullmatch, names))


def settings_files(names: Sequence[str]) -> list[str]:
    """All that describes a model, besides its weights or its graph."""
    return [name for name in names if name in _SETTINGS or (MODULES in names and _OF_A_MODULE.fullmatch(name))]


def _architecture(settings: Mapping[str, Any]) -> str:
    return str(next(iter(settings.get("architectures") or ()), "Model"))


def is_classifier(settings: Mapping[str, Any]) -> bool:
    return _architecture(settings).endswith("ForSequenceClassification")


def _unbuilt_part(settings: Mapping[str, Any]) -> str | None:
    """What sets a text encoder apart from the others of its type."""
    if settings.get("model_type") not in ENCODERS:
        return None
    if (positions := settings.get("position_embedding_type", "absolute")) != "absolute":
        return f"{positions} positions"
    if settings.get("auto_map") or settings.get("is_decoder"):
        return "code of its own (auto_map)" if settings.get("auto_map") else "is_decoder"
    return None if _architecture(settings).endswith(_KNOWN_HEADS) else f"the head of a {_architecture(settings)}"


def buildable(names: Sequence[str], settings: Mapping[str, Any]) -> bool:
    return settings.get("model_type") in BUILT and bool(checkpoint(names)) and not _unbuilt_part(settings)


def is_timm(settings: Mapping[str, Any]) -> bool:
    return "pretrained_cfg" in settings and "architecture" in settings


def preprocessing(files: Mapping[str, Path]) -> dict[str, Any] | None:
    """transformers 5 keeps it inside the processor's file, and prefers that."""
    nested = read_json(files[PROCESSOR]).get("image_processor") if PROCESSOR in files else None
    found = (
        nested if isinstance(nested, dict) else read_json(files[PREPROCESS_FILE]) if PREPROCESS_FILE in files else None
    )
    # Speech models have a file of this name too.
    return None if found is None or "sampling_rate" in found else found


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
    kind = "timm" if is_timm(settings) else settings.get("model_type")
    if part := _unbuilt_part(settings):
        return refuse(f"{what} has {part}, which inferq does not build, and no ONNX file. Export it to ONNX first.")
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
