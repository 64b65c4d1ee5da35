"""Models that timm saved, with the preprocessing that timm gives them for evaluation."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from inferq_models.formats.files import HUB_CONFIG, refuse

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}


class Outputs(torch.nn.Module):  # type: ignore[misc]
    """The pooled features and, if the model has a classifier, its logits."""

    def __init__(self, source: Path, settings: Mapping[str, Any]) -> None:
        import timm

        super().__init__()
        options = {key: settings[key] for key in ("num_classes", "global_pool") if key in settings}
        config, options = settings["pretrained_cfg"], options | (settings.get("model_args") or {})
        self.model = timm.create_model(settings["architecture"], pretrained=False, pretrained_cfg=config, **options)
        self.model.load_state_dict(load_file(source / "model.safetensors"))

    def forward(self, pixel_values: Any) -> dict[str, Any]:
        features = self.model.forward_features(pixel_values)
        outputs = {"embedding": self.model.forward_head(features, pre_logits=True)}
        return outputs | ({"logits": self.model.forward_head(features)} if self.model.num_classes else {})


def preprocessing(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As a preprocessor_config.json."""
    config = settings["pretrained_cfg"]
    channels, height, width = config.get("input_size", (3, 224, 224))
    mode, share = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    if channels != 3 or (mode != "squash" and (mode != "center" or height != width)):
        raise refuse(
            f"{HUB_CONFIG} asks for {channels} x {height} x {width} with the crop_mode {mode}. inferq prepares RGB "
            "pictures that are squashed, or cropped to a centred square."
        )
    size = {"height": math.floor(height / share), "width": math.floor(width / share)}
    return {
        "size": size if mode == "squash" else {"shortest_edge": size["height"]},
        "resample": _FILTERS.get(config.get("interpolation"), 2),
        "crop_size": {"height": height, "width": width},
        "inferq_round_crop": True,
        "image_mean": config.get("mean", (0.485, 0.456, 0.406)),
        "image_std": config.get("std", (0.229, 0.224, 0.225)),
    }


def labels(settings: Mapping[str, Any]) -> dict[str, str]:
    names = settings.get("label_names") or ()
    return {str(index): name for index, name in enumerate(names)} if isinstance(names, list | tuple) else names
