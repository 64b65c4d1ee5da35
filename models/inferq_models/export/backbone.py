"""Restates the timm ResNet inside a DETR checkpoint as transformers' own ResNet, which is the same network.

That spares the `export` extra timm and torchvision.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.formats.files import HUB_CONFIG

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_PARTS = {"conv": "convolution", "bn": "normalization", "downsample.0": "convolution", "downsample.1": "normalization"}
_WEIGHT = re.compile(
    r"(?P<root>.*backbone\.(?:conv_encoder\.)?model\.)(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?P<part>conv|bn|downsample\.\d)(?P<step>\d)?(?P<field>\.\w+)"
)


def without_timm(source: Path, settings: Mapping[str, Any], folder: Path) -> Path:
    """`source` itself, or `folder` with the restated checkpoint in it."""
    depths = _DEPTHS.get(settings.get("backbone") or "")
    uses_timm = settings.get("use_timm_backbone", True) and not settings.get("backbone_config")
    if settings.get("model_type") != "detr" or not depths or not uses_timm or settings.get("dilation"):
        return source
    checkpoint = Checkpoint.open(source)
    kept = (name for name in checkpoint.files if not name.endswith("num_batches_tracked"))
    save_file({_renamed(name): checkpoint[name] for name in kept}, folder / "model.safetensors", {"format": "pt"})
    resnet = {"model_type": "resnet", "depths": depths, "out_features": [f"stage{each}" for each in (1, 2, 3, 4)]}
    rest = {key: value for key, value in settings.items() if "backbone" not in key}
    (folder / HUB_CONFIG).write_text(json.dumps({**rest, "backbone_config": resnet}), "utf-8")
    return folder


def _renamed(name: str) -> str:
    found = _WEIGHT.fullmatch(name)
    if not found:
        return name
    place = "embedder.embedder"
    if found["stage"]:
        step = f"layer.{int(found['step']) - 1}" if found["step"] else "shortcut"
        place = f"encoder.stages.{int(found['stage']) - 1}.layers.{found['block']}.{step}"
    return f"{found['root']}{place}.{_PARTS[found['part']]}{found['field']}"
