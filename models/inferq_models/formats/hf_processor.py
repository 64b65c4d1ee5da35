"""Reads a Hugging Face preprocessor_config.json. What inferq cannot do is refused by name."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inferq.errors import InferqError
from inferq.specs import Preprocess
from inferq.uploads import PREPROCESS_FILE
from inferq_models.formats.files import refuse

_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "resample": 3,
}
_CROP = {"do_center_crop": True, "crop_size": 224}
_DETR = {**_IMAGENET, "size": {"shortest_edge": 800, "longest_edge": 1333}, "do_pad": True}

# Each processor class's defaults, where they differ from those of `_Settings`.
_CLASSES: dict[str, dict[str, Any]] = {
    "vit": {},
    "beit": {"resample": 3, "crop_size": 224},
    "bit": {**_CLIP, **_CROP, "default_to_square": False},
    "blip": {**_CLIP, "size": 384},
    "clip": {**_CLIP, **_CROP, "default_to_square": False},
    "conditionaldetr": {**_DETR, "default_to_square": False},
    "convnext": {"resample": 3, "size": 384, "crop_pct": 0.875, "default_to_square": False},
    "deformabledetr": {**_DETR, "default_to_square": False},
    "deit": {**_CROP, "resample": 3, "size": 256},
    "detr": {**_DETR, "default_to_square": False},
    "dinov3vit": _IMAGENET,
    "mobilenetv1": {**_CROP, "size": 256, "default_to_square": False},
    "mobilenetv2": {**_CROP, "size": 256, "default_to_square": False},
    "rtdetr": {**_IMAGENET, "size": 640, "do_normalize": False},
    "sam": {**_IMAGENET, "size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024},
    "segformer": {**_IMAGENET, "size": 512},
    "siglip": {"resample": 3, "size": {"height": 224, "width": 224}, "default_to_square": False},
}
_CLASS_OF_MODEL = {
    "clip_vision_model": "clip",
    "siglip_vision_model": "siglip",
    "dinov2": "bit",
    "dinov2_with_registers": "bit",
    "resnet": "convnext",
}
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
# These concern annotations, masks or bookkeeping, and never the pixels.
_IRRELEVANT = {
    *_CLASS_KEYS,
    *("processor_class", "_processor_class", "_valid_processor_keys", "transformers_version", "do_convert_rgb"),
    *("format", "do_convert_annotations", "do_reduce_labels", "reduce_labels", "mask_size", "mask_pad_size"),
    *("return_tensors", "device", "disable_grouping", "data_format", "input_data_format", "image_seq_length"),
}

_Length = Annotated[int, Field(gt=0, le=16384)]
_Size = _Length | tuple[_Length, _Length] | dict[str, _Length | None]
_PerChannel = float | tuple[float, float, float]


class _Settings(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    do_resize: bool = True
    size: _Size = 224
    max_size: _Length | None = None
    default_to_square: bool = True
    resample: int = Field(2, ge=0, le=5)
    crop_pct: float | None = Field(None, gt=0.1, le=1)
    do_center_crop: bool = False
    crop_size: _Size | None = None
    inferq_round_crop: bool = False
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _PerChannel = 0.5
    image_std: _PerChannel = 0.5
    do_pad: bool = False
    pad_size: _Size | None = None


def with_class(config: Mapping[str, Any], model_type: str | None) -> dict[str, Any]:
    """Older files leave their class to the model's config.json, which is not stored. This writes it in."""
    kind = _CLASS_OF_MODEL.get(model_type or "", model_type)
    if any(config.get(key) for key in _CLASS_KEYS) or kind not in _CLASSES:
        return dict(config)
    return {**config, "image_processor_type": f"{kind.title()}ImageProcessor"}


def parse(config: Mapping[str, Any]) -> Preprocess:
    given = {key: value for key, value in config.items() if value is not None}
    kind = _class_of(given)
    for key, value in given.items():
        if key not in _Settings.model_fields and key not in _IRRELEVANT and value is not False:
            raise _unsupported(f"{key} to {value!r}")
    # A file that names no class means what it says: a size to crop to, with no switch beside it, is a crop.
    defaults = _CLASSES[kind] if kind else {"do_center_crop": "crop_size" in given, "do_pad": "pad_size" in given}
    try:
        settings = _Settings.model_validate({**defaults, **given})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise _unsupported(f"{key} to {given[key]!r}") from None
    if settings.crop_pct and kind not in (None, "convnext"):
        raise _unsupported("crop_pct outside a ConvNextImageProcessor")

    preprocess = _resizing(settings).but(resample=settings.resample, **_normalising(settings))
    if settings.do_center_crop:
        preprocess = preprocess.but(crop=_pair("crop_size", settings.crop_size), round_crop=settings.inferq_round_crop)
    # With no pad_size, transformers pads to the largest picture of the batch: for one picture, not at all.
    if settings.do_pad and settings.pad_size:
        preprocess = preprocess.but(pad=_pair("pad_size", settings.pad_size))
    return preprocess


def _class_of(given: Mapping[str, Any]) -> str | None:
    name = next((str(given[key]) for key in _CLASS_KEYS if key in given), None)
    if name is None:
        return None
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name).lower()
    if kind not in _CLASSES:
        raise refuse(
            f"{PREPROCESS_FILE} is for a {name}, whose steps inferq does not know. If they are only resize, centre "
            "crop, rescale, normalise and pad, give --preprocess a file that states each and names no class."
        )
    return kind


def _resizing(settings: _Settings) -> Preprocess:
    if not settings.do_resize:
        return Preprocess()
    size = settings.size
    if isinstance(size, int) and (settings.max_size or settings.crop_pct or not settings.default_to_square):
        size = {"shortest_edge": size, "longest_edge": settings.max_size}
    edges = {key: value for key, value in size.items() if value} if isinstance(size, dict) else {}
    if not edges or not edges.keys() <= {"shortest_edge", "longest_edge"}:
        if settings.crop_pct:
            raise _unsupported("crop_pct without size.shortest_edge")
        return Preprocess(size=_pair("size", size))
    shortest = edges.get("shortest_edge")
    if settings.crop_pct and shortest:
        if shortest >= 384:
            return Preprocess(size=(shortest, shortest))
        return Preprocess(shortest_edge=int(shortest / settings.crop_pct), crop=(shortest, shortest))
    return Preprocess(shortest_edge=shortest, longest_edge=edges.get("longest_edge", settings.max_size))


def _normalising(settings: _Settings) -> dict[str, tuple[float, ...]]:
    factor = settings.rescale_factor if settings.do_rescale else 1.0
    mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
    means, stds = (each if isinstance(each, tuple) else (each,) * 3 for each in (mean, std))
    if 0 in stds:
        raise _unsupported("image_std to zero")
    return {
        "scale": tuple(factor / each for each in stds),
        "offset": tuple(0 - each / spread for each, spread in zip(means, stds, strict=True)),
    }


def _pair(key: str, size: _Size | None) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if isinstance(size, tuple):
        return size
    sides = {name: value for name, value in (size or {}).items() if value}
    if sides.keys() != {"height", "width"}:
        raise _unsupported(f"{key} to {size!r}")
    return sides["height"], sides["width"]


def _unsupported(setting: str) -> InferqError:
    return refuse(
        f"{PREPROCESS_FILE} sets {setting}, which inferq does not support. Give a file without it as --preprocess."
    )
