"""Text encoders: BERT, RoBERTa, XLM-R, DistilBERT and MPNet, alone or as cross-encoders."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from inferq.specs import TextInput
from inferq.tensors import Array
from inferq_models.builders import transformer
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.graph import Graph
from inferq_models.builders.transformer import Blocks
from inferq_models.text.tokens import IDS, MASK, TYPES

TOKENS = "last_hidden_state"

_WORDS = "embeddings.word_embeddings.weight"
_BERT = Blocks(
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    qkv=tuple(f"attention.self.{each}" for each in ("query", "key", "value")),
    norms_last=True,
)
_BLOCKS = {
    "distilbert": Blocks(
        layers="transformer.layer",
        norms=("sa_layer_norm", "output_layer_norm"),
        qkv=tuple(f"attention.{each}_lin" for each in "qkv"),
        mix="attention.out_lin",
        mlp=("ffn.lin1", "ffn.lin2"),
        norms_last=True,
        depth=6,
    ),
    "mpnet": replace(
        _BERT,
        norms=("attention.LayerNorm", "output.LayerNorm"),
        qkv=tuple(f"attention.attn.{each}" for each in "qkv"),
        mix="attention.attn.o",
    ),
}
# A classifier's two layers, and the activation between them.
_CLASSIFIERS = {
    "bert": ("bert.pooler.dense", "Tanh", "classifier"),
    "distilbert": ("pre_classifier", "Relu", "classifier"),
}
_ROBERTA_CLASSIFIER = ("classifier.dense", "Tanh", "classifier.out_proj")


def build(checkpoint: Checkpoint, settings: Mapping[str, Any], text: TextInput, path: Path) -> None:
    """Its output is `logits` for a cross-encoder, and otherwise TOKENS."""
    kind, graph = settings["model_type"], Graph(path)
    tower = checkpoint.holding(_WORDS, "bert", "roberta", "distilbert", "mpnet")
    blocks = _BLOCKS.get(kind, _BERT).configured(settings)
    ids, mask = (graph.input(name, ["batch", "tokens"], TensorProto.INT64) for name in (IDS, MASK))

    pad_id = None if kind in ("bert", "distilbert") else settings.get("pad_token_id", 1)
    x = graph("Add", graph("Gather", tower[_WORDS], ids), _positions(graph, tower, ids, pad_id))
    if "embeddings.token_type_embeddings.weight" in tower:
        types = tower["embeddings.token_type_embeddings.weight"]
        if text.reranks and len(types) > 1:
            x = graph("Add", x, graph("Gather", types, graph.input(TYPES, ["batch", "tokens"], TensorProto.INT64)))
        else:
            x = graph("Add", x, types[0])
    norm = tower.pair("embeddings.LayerNorm")
    x, masks = graph.norm(x, norm, blocks.epsilon), [graph("Cast", mask, to=TensorProto.INT32)]
    if kind == "mpnet":
        masks.append(_distance_bias(graph, tower["encoder.relative_attention_bias.weight"], ids))
    x = transformer.stack(graph, tower, blocks, x, *masks, only=0 if text.reranks and kind != "mpnet" else None)

    if text.reranks:
        first, activation, second = _CLASSIFIERS.get(kind, _ROBERTA_CLASSIFIER)
        x = graph(activation, graph.linear(graph("Gather", x, np.array(0), axis=1), checkpoint.linear(first)))
        classifier = checkpoint.linear(second)
        graph.output(text.output, graph.linear(x, classifier), ["batch", len(classifier[1])])
    else:
        graph.output(TOKENS, x, ["batch", "tokens", len(norm[0])])
    graph.save()


def count_up(graph: Graph, ids: str) -> str:
    """0, 1, 2 and so on, for each token of a text."""
    return graph("Range", np.array(0), graph("Gather", graph("Shape", ids), np.array(1)), np.array(1))


def _positions(graph: Graph, tower: Checkpoint, ids: str, pad_id: int | None) -> str:
    """RoBERTa and MPNet count on from their `pad_id`, and pass over that token."""
    table = tower["embeddings.position_embeddings.weight"]
    if pad_id is None:
        return graph("Gather", table, count_up(graph, ids))
    counted = graph("Cast", graph("Not", graph("Equal", ids, np.array(pad_id))), to=TensorProto.INT64)
    return graph("Gather", table[pad_id:], graph("Mul", graph("CumSum", counted, np.array(1)), counted))


def _distance_bias(graph: Graph, table: Array, ids: str) -> str:
    """MPNet adds to each score a value for how far the key lies from the query: exact if near, and ever coarser."""
    farthest, each_way = 1024, len(table) // 2
    offsets, exact = np.arange(-farthest, farthest + 1), each_way // 2
    distances = np.abs(offsets)
    coarse = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(math.log(128 / exact))
    coarse = np.minimum(exact + (coarse * (each_way - exact)).astype(int), each_way - 1)
    buckets = (offsets > 0) * each_way + np.where(distances < exact, distances, coarse)

    places = count_up(graph, ids)
    indices = graph("Add", graph("Sub", places, graph("Unsqueeze", places, [1])), np.array(farthest))
    return graph("Gather", table[buckets].T[None], indices, axis=2)
