"""Builds ONNX graphs straight from safetensors checkpoints, without PyTorch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferq.uploads import PREPROCESS_FILE
from inferq_models.builders import sam_decoder, sam_encoder, vit
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.formats import hf_files, hf_processor
from inferq_models.formats.declared import ENTRY, Candidate, Declared, Parameters
from inferq_models.formats.files import HUB_CONFIG, refuse


def build(
    name: str, source: Path, settings: Mapping[str, Any], preprocess: Mapping[str, Any] | None, scratch: Path
) -> list[Candidate]:
    """`settings` is the content of config.json, and `preprocess` that of the preprocessor config."""
    if preprocess is None:
        raise refuse(f"The source of {name} has no {PREPROCESS_FILE}. Give one with --preprocess.")
    checkpoint, steps = Checkpoint.open(source), hf_processor.parse(preprocess)
    candidate = Candidate(name, scratch / "built" / ENTRY, processor=preprocess)
    try:
        if settings["model_type"] == "sam":
            return _segment_anything(candidate, checkpoint, settings, scratch / "decoder" / ENTRY)
        vit.build(checkpoint, settings, steps, candidate.graph)
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise refuse(f"The weights of {name} do not fit its {HUB_CONFIG}: {error}. Download both again.") from None
    parameters = Parameters(precision="auto", embedding_output=vit.EMBEDDING)
    return [replace(candidate, declared=Declared(labels=hf_files.labels(settings), parameters=parameters))]


def _segment_anything(
    candidate: Candidate, checkpoint: Checkpoint, settings: Mapping[str, Any], decoder: Path
) -> list[Candidate]:
    sam_encoder.build(checkpoint, settings.get("vision_config") or {}, candidate.graph)
    sam_decoder.build(checkpoint, settings.get("mask_decoder_config") or {}, decoder)
    # The decoder stays exact: 16 bits cannot hold a click's coordinates.
    return [
        replace(candidate, declared=Declared(parameters=Parameters(precision="auto", keep_batch_axis=True))),
        Candidate(f"{candidate.name}-decoder", decoder, companion=True, samples=(sam_decoder.sample(checkpoint),)),
    ]
