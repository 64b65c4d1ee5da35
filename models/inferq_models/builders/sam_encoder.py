"""Segment Anything's image encoder, for the base, large and huge checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from inferq.tensors import Array
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.graph import Graph

EMBEDDING = "image_embeddings"
NORM_EPSILON = 1e-6


def sizes(checkpoint: Checkpoint) -> tuple[int, int]:
    """The side of the padded image, and that of the embedding."""
    side = checkpoint["vision_encoder.pos_embed"].shape[1]
    return side * checkpoint["vision_encoder.patch_embed.projection.weight"].shape[-1], side


def build(checkpoint: Checkpoint, settings: Mapping[str, Any], path: Path) -> None:
    """`settings` is the vision_config."""
    image_side, side = sizes(checkpoint)
    encoder, graph = checkpoint.under("vision_encoder"), Graph(path)
    x = graph.input("pixel_values", [1, 3, image_side, image_side])
    x = graph("Conv", x, *encoder.pair("patch_embed.projection"), strides=[image_side // side] * 2)
    x = graph("Add", graph.transpose(x, 0, 2, 3, 1), encoder["pos_embed"])

    epsilon = settings.get("layer_norm_eps", NORM_EPSILON)
    for index in range(settings.get("num_hidden_layers", 12)):
        layer = encoder.under(f"layers.{index}")
        attended = _attention(graph, layer.under("attn"), graph.norm(x, layer.pair("layer_norm1"), epsilon), side)
        x = graph("Add", x, attended)
        hidden = graph.linear(graph.norm(x, layer.pair("layer_norm2"), epsilon), layer.linear("mlp.lin1"))
        hidden = graph.activation(hidden, settings.get("hidden_act", "gelu"))
        x = graph("Add", x, graph.linear(hidden, layer.linear("mlp.lin2")))

    x = graph("Conv", graph.transpose(x, 0, 3, 1, 2), encoder["neck.conv1.weight"])
    x = channel_norm(graph, x, encoder.pair("neck.layer_norm1"))
    x = graph("Conv", x, encoder["neck.conv2.weight"], pads=[1, 1, 1, 1])
    last_norm = encoder.pair("neck.layer_norm2")
    graph.output(EMBEDDING, channel_norm(graph, x, last_norm), [1, len(last_norm[0]), side, side])
    graph.save()


def channel_norm(graph: Graph, x: str, weights: tuple[Array, Array]) -> str:
    """A layer norm over the channels of (batch, channels, rows, columns)."""
    return graph.transpose(graph.norm(graph.transpose(x, 0, 2, 3, 1), weights, NORM_EPSILON), 0, 3, 1, 2)


def _attention(graph: Graph, layer: Checkpoint, x: str, side: int) -> str:
    """Attention within windows. A global layer is one whose single window is the whole image."""
    offsets, head_width = layer["rel_pos_h"].shape
    window = (offsets + 1) // 2
    weight, bias = layer.linear("qkv")
    width = len(weight)
    heads, across = width // head_width, -(-side // window)
    padded = across * window

    # Padding is zeros before the projection, so it can be added after the product, as long as that is before the bias.
    x = graph("MatMul", x, weight)
    if padded > side:
        x = graph("Pad", x, [0, 0, 0, 0, 0, padded - side, padded - side, 0])
    x = graph.reshape(graph("Add", x, bias), across, window, across, window, 3 * heads, head_width)
    x = graph.reshape(graph.transpose(x, 4, 0, 2, 1, 3, 5), -1, window * window, head_width)
    query, key, value = graph.split(x, 0, 3)

    distances = np.arange(window)[:, None] - np.arange(window) + window - 1
    tables = [graph.constant(layer[name][distances].transpose(0, 2, 1)) for name in ("rel_pos_h", "rel_pos_w")]
    # One head at a time in a global layer: the scores of all heads together would take a gigabyte, several times.
    parts = heads if across == 1 else 1
    results = [
        _attend(graph, each, tables, window, head_width)
        for each in zip(*(graph.split(whole, 0, parts) for whole in (query, key, value)), strict=True)
    ]
    x = graph.reshape(graph("Concat", *results, axis=0), heads, across, across, window, window, head_width)
    x = graph.reshape(graph.transpose(x, 1, 3, 2, 4, 0, 5), 1, padded, padded, width)
    if padded > side:
        x = graph("Slice", x, [0, 0], [side, side], [1, 2])
    return graph.linear(x, layer.linear("proj"))


def _attend(graph: Graph, qkv: tuple[str, ...], tables: list[str], window: int, head_width: int) -> str:
    """Each score gains two terms that depend on the query: one for the key's row and one for its column."""
    query, key, value = qkv
    tokens = window * window
    grid = graph.reshape(query, -1, window, window, head_width)
    by_row = graph("MatMul", grid, tables[0])
    by_column = graph.transpose(graph("MatMul", graph.transpose(grid, 0, 2, 1, 3), tables[1]), 0, 2, 1, 3)
    scores = graph("MatMul", graph("Mul", query, head_width**-0.5), graph.transpose(key, 0, 2, 1))
    scores = graph("Add", graph.reshape(scores, -1, window, window), graph.reshape(by_row, -1, window, 1))
    scores = graph("Add", scores, graph.reshape(by_column, -1, 1, window))
    return graph("MatMul", graph("Softmax", graph.reshape(scores, -1, tokens, tokens), axis=-1), value)
