"""Hugging Face vision models for which inferq has no builder of its own."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from inferq.specs import ImageInput, ModelSpec, Preprocess, TensorSpec
from inferq.tensors import Tensors
from inferq.uploads import PREPROCESS_FILE
from inferq_models import samples
from inferq_models.export import timm_model
from inferq_models.export.backbone import without_timm
from inferq_models.export.convert import as_torch, check, converting, export, first_that_works
from inferq_models.formats import hf_files, hf_processor
from inferq_models.formats.declared import ENTRY
from inferq_models.formats.files import HUB_CONFIG, read_json, refuse
from inferq_models.images.feed import feed
from inferq_models.images.pixels import to_pixels

_INPUT = "pixel_values"
_EMBEDDING = "embedding"
_PREDICTIONS = ("logits", "pred_boxes", "pred_masks", "predicted_depth", "image_embeds")


class _Outputs(torch.nn.Module):  # type: ignore[misc]
    """The model's predictions, and the pooled features from which they are made."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> dict[str, Any]:
        seen: list[Any] = []
        hook = self.model.base_model.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
        try:
            result = self.model(pixel_values=pixel_values)
        finally:
            hook.remove()
        outputs = {name: result[name] for name in _PREDICTIONS if name in result}
        if (pooled := getattr(seen[0] if seen else result, "pooler_output", None)) is not None:
            outputs[_EMBEDDING] = pooled.flatten(1)
        return outputs or {"last_hidden_state": result.last_hidden_state}


def convert(what: str, files: Mapping[str, Path], folder: Path) -> Path:
    """Writes the ONNX model and its settings into `folder`, and returns that."""
    settings = read_json(files[HUB_CONFIG])
    if is_timm := hf_files.is_timm(settings):
        steps, settings = timm_model.preprocessing(settings), settings | {"id2label": timm_model.labels(settings)}
    else:
        steps = hf_processor.with_class(hf_files.preprocessing(files) or {}, settings.get("model_type"))
    preprocess = hf_processor.parse(steps)
    folder.mkdir(parents=True, exist_ok=True)
    with converting(what), TemporaryDirectory(dir=folder.parent) as scratch:
        source = without_timm(files[HUB_CONFIG].parent, settings, Path(scratch))
        model = (timm_model.Outputs(source, settings) if is_timm else _Outputs(_load(what, source, settings))).eval()
        wide, tall = (_input(preprocess, seed) for seed in (0, 1))
        if not preprocess.fixed_size:
            tall = {_INPUT: tall[_INPUT].swapaxes(2, 3).copy()}
        pair = {_INPUT: np.concatenate([wide[_INPUT], wide[_INPUT][..., ::-1]])}
        with torch.no_grad():
            names = list(model(*as_torch(wide)))

        def attempt(traced: Tensors, free: Mapping[int, Any], others: Sequence[Tensors]) -> None:
            options = {"input_names": [_INPUT], "dynamic_shapes": (dict(free),), "dynamo": True}
            export(model, as_torch(traced), folder / ENTRY, names, **options)
            check(what, folder / ENTRY, model, [traced, *others])

        sides = {} if preprocess.fixed_size else {2: "height", 3: "width"}
        first_that_works([partial(attempt, pair, {0: "batch", **sides}, [tall]), partial(attempt, wide, sides, [tall])])

    chosen = {hf_files.EMBEDDING_KEY: _EMBEDDING} if _EMBEDDING in names else {}
    (folder / HUB_CONFIG).write_text(json.dumps({"id2label": settings.get("id2label"), **chosen}), "utf-8")
    (folder / PREPROCESS_FILE).write_text(json.dumps(steps), "utf-8")
    return folder


def _load(what: str, source: Path, settings: Mapping[str, Any]) -> Any:
    architecture = getattr(transformers, next(iter(settings.get("architectures") or ()), "AutoModel"), None)
    if architecture is None:
        raise refuse(f"{what} needs code that is not part of transformers. Export it to ONNX yourself.")
    model, report = architecture.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    # transformers fills missing weights with random ones, and the export would faithfully match those.
    if missing := sorted(report["missing_keys"]):
        raise refuse(f"The checkpoint of {what} lacks {missing[0]}. Check that it belongs to its {HUB_CONFIG}.")
    if model.main_input_name != _INPUT or model.can_generate():
        raise refuse(f"{what} needs more than an image as its input. Export the part that you need to ONNX yourself.")
    return model


def _input(preprocess: Preprocess, seed: int) -> Tensors:
    spec = ModelSpec(
        name="export",
        version=0,
        inputs=(TensorSpec(name=_INPUT, datatype="FP32", shape=None),),
        outputs=(),
        image=ImageInput(name=_INPUT, preprocess=preprocess),
    )
    return feed(spec, to_pixels(samples.picture(seed), preprocess, max_pixels=10**6, name="A drawn picture"))
