"""Builds ONNX graphs straight from safetensors checkpoints, without PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferq.uploads import PREPROCESS_FILE
from inferq_models import processor, selection
from inferq_models.builders import vit
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.draft import ENTRY, Declared, Draft, Parameters
from inferq_models.files import HUB_CONFIG, refuse


def build(
    name: str, source: Path, settings: Mapping[str, Any], preprocess: Mapping[str, Any] | None, scratch: Path
) -> list[Draft]:
    """`settings` is the content of config.json, and `preprocess` that of the preprocessor config."""
    if preprocess is None:
        raise refuse(f"The source of {name} has no {PREPROCESS_FILE}. Give one with --preprocess.")
    checkpoint = Checkpoint.open(source)
    graph = scratch / "built" / ENTRY
    try:
        vit.build(checkpoint, settings, processor.parse(preprocess), graph)
    except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise refuse(f"The weights of {name} do not fit its {HUB_CONFIG}: {error}. Download both again.") from None
    declared = Declared(labels=selection.labels(settings), parameters=Parameters(embedding_output=vit.EMBEDDING))
    return [Draft(name, graph, declared, preprocess)]
