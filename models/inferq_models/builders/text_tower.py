"""The text towers of CLIP and SigLIP."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from inferq_models.builders import transformer
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.encoder import count_up
from inferq_models.builders.graph import Graph
from inferq_models.builders.vit import EMBEDDING
from inferq_models.text.tokens import IDS, MASK

WORDS = "text_model.embeddings.token_embedding.weight"
_OLD_END_ID = 2  # in CLIP's first configs, where the real one is the highest id


def build(checkpoint: Checkpoint, settings: Mapping[str, Any], path: Path) -> int:
    """Answers how many tokens it takes: SigLIP exactly so many, and CLIP at most."""
    text = {**(settings.get("text_config") or {}), **(settings.get("text_config_dict") or {})}
    tower, graph = checkpoint.under("text_model"), Graph(path)
    positions, norm = tower["embeddings.position_embedding.weight"], tower.pair("final_layer_norm")
    length, width = positions.shape
    if settings["model_type"] == "siglip":
        blocks = transformer.SIGLIP.configured(text)
        x = graph("Gather", checkpoint[WORDS], graph.input(IDS, ["batch", length], TensorProto.INT64))
        x = transformer.stack(graph, tower, blocks, graph("Add", x, positions), only=length - 1)
        projection = tower.linear("head")
    else:
        blocks = replace(transformer.CLIP, heads=8, causal=True).configured(text)
        # No token attends to the padding after it, so the mask only says that texts may be padded.
        ids, _ = (graph.input(name, ["batch", "tokens"], TensorProto.INT64) for name in (IDS, MASK))
        x = graph("Add", graph("Gather", checkpoint[WORDS], ids), graph("Gather", positions, count_up(graph, ids)))
        x = graph(
            "MatMul", _at_end(graph, ids, text.get("eos_token_id", 49407)), transformer.stack(graph, tower, blocks, x)
        )
        projection = checkpoint.linear("text_projection")
    x = graph.linear(graph.reshape(graph.norm(x, norm, blocks.epsilon), -1, width), projection)
    graph.output(EMBEDDING, x, ["batch", len(projection[1])])
    graph.save()
    return int(length)


def _at_end(graph: Graph, ids: str, end_id: int) -> str:
    """(batch, 1, tokens), with a one at each text's first end token."""
    marks = ids if end_id == _OLD_END_ID else graph("Equal", ids, np.array(end_id))
    place = graph("ArgMax", graph("Cast", marks, to=TensorProto.INT32), axis=1)
    return graph("Unsqueeze", graph("Cast", graph("Equal", count_up(graph, ids), place), to=TensorProto.FLOAT), [1])
