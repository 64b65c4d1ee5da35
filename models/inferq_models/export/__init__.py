"""Converts PyTorch models to ONNX on the caller's side. It needs the `export` extra, which a worker never does."""

import importlib
from importlib.util import find_spec

import torch


def _import_torchvision() -> None:
    """Beside a CPU-only torch, the usual torchvision lacks its operators, and will not import unless two are declared.

    timm and transformers import it, and converting calls none of them.
    """
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


if find_spec("torchvision"):
    _import_torchvision()
