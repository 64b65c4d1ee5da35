"""Builds ONNX graphs straight from safetensors checkpoints, without PyTorch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferq.uploads import PREPROCESS_FILE
from inferq_models import processor, selection
from inferq_models.builders import sam_decoder, sam_encoder, vit
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.draft import ENTRY, Declared, Draft, Parameters
from inferq_models.files import HUB_CONFIG, refuse


def build(
    name: str, source: Path, settings: Mapping[str, Any], preprocess: Mapping[str, Any] | None, scratch: Path
) -> list[Draft]:
    """`settings` is the content of config.json, and `preprocess` that of the preprocessor config."""
    if preprocess is None:
        raise refuse(f"The source of {name} has no {PREPROCESS_FILE}. Give one with --preprocess.")
    checkpoint, steps = Checkpoint.open(source), processor.parse(preprocess)
    draft = Draft(name, scratch / "built" / ENTRY, processor=preprocess)
    try:
        if settings["model_type"] == "sam":
            return _segment_anything(draft, checkpoint, settings, scratch / "decoder" / ENTRY)
        vit.build(checkpoint, settings, steps, draft.graph)
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise refuse(f"The weights of {name} do not fit its {HUB_CONFIG}: {error}. Download both again.") from None
    parameters = Parameters(embedding_output=vit.EMBEDDING)
    return [replace(draft, declared=Declared(labels=selection.labels(settings), parameters=parameters))]


def _segment_anything(draft: Draft, checkpoint: Checkpoint, settings: Mapping[str, Any], decoder: Path) -> list[Draft]:
    sam_encoder.build(checkpoint, settings.get("vision_config") or {}, draft.graph)
    sam_decoder.build(checkpoint, settings.get("mask_decoder_config") or {}, decoder)
    return [
        replace(draft, declared=Declared(parameters=Parameters(keep_batch_axis=True))),
        Draft(f"{draft.name}-decoder", decoder, companion=True, samples=(sam_decoder.sample(checkpoint),)),
    ]
