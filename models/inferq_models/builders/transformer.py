"""A stack of transformer blocks, for images and for text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from inferq.tensors import Array
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.graph import Graph, Operand


@dataclass(frozen=True)
class Blocks:
    """Where a family keeps each weight of its blocks, and the defaults of its config."""

    layers: str = "encoder.layer"
    norms: tuple[str, str] = ("layernorm_before", "layernorm_after")
    qkv: tuple[str, ...] = tuple(f"attention.attention.{each}" for each in ("query", "key", "value"))
    mix: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms_last: bool = False
    """Whether a norm follows each residual sum, as in BERT, rather than begins each branch."""
    causal: bool = False
    depth: int = 12
    heads: int = 12
    epsilon: float = 1e-12
    activation: str = "gelu"

    def configured(self, settings: Mapping[str, Any]) -> Self:
        """The second of each pair of names is DistilBERT's."""
        keys = {
            "depth": ("num_hidden_layers", "n_layers"),
            "heads": ("num_attention_heads", "n_heads"),
            "activation": ("hidden_act", "activation"),
            "epsilon": ("layer_norm_eps",),
        }
        return replace(self, **{field: settings[key] for field in keys for key in keys[field] if key in settings})


CLIP = Blocks(
    layers="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    mix="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    epsilon=1e-5,
    activation="quick_gelu",
)
SIGLIP = replace(CLIP, epsilon=1e-6, activation="gelu_pytorch_tanh")


def stack(graph: Graph, tower: Checkpoint, blocks: Blocks, x: str, *masks: Operand, only: int | None = None) -> str:
    """If `only` one token's result is needed, the others skip the last block. `masks` go to attention."""
    for index in range(blocks.depth):
        token = only if index == blocks.depth - 1 else None
        x = _block(graph, tower.under(f"{blocks.layers}.{index}"), blocks, x, masks, token)
    return x


def _block(
    graph: Graph, layer: Checkpoint, blocks: Blocks, x: str, masks: tuple[Operand, ...], only: int | None
) -> str:
    def norm(value: str, which: int, *, last: bool) -> str:
        return (
            graph.norm(value, layer.pair(blocks.norms[which]), blocks.epsilon) if last == blocks.norms_last else value
        )

    normed, projections = norm(x, 0, last=False), [layer.linear(name) for name in blocks.qkv]
    if only is None:
        query, key, value = graph.split(graph.linear(normed, _side_by_side(projections)), 2, 3)
    else:
        x = graph.slice(x, 1, only, only + 1)
        query = graph.linear(graph.slice(normed, 1, only, only + 1), projections[0])
        key, value = graph.split(graph.linear(normed, _side_by_side(projections[1:])), 2, 2)
    attended = graph.attention(query, key, value, blocks.heads, *masks, causal=blocks.causal)
    x = norm(graph("Add", x, graph.linear(attended, _scaled(layer, blocks.mix, "layer_scale1.lambda1"))), 0, last=True)

    normed = norm(x, 1, last=False)
    if "mlp.weights_in.weight" in layer:
        gate, signal = graph.split(graph.linear(normed, layer.linear("mlp.weights_in")), 2, 2)
        hidden, down = graph("Mul", graph.activation(gate, "silu"), signal), "mlp.weights_out"
    else:
        hidden = graph.activation(graph.linear(normed, layer.linear(blocks.mlp[0])), blocks.activation)
        down = blocks.mlp[1]
    return norm(graph("Add", x, graph.linear(hidden, _scaled(layer, down, "layer_scale2.lambda1"))), 1, last=True)


def _side_by_side(linears: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    weights, biases = zip(*linears, strict=True)
    return np.concatenate(weights, axis=1), np.concatenate(biases)


def _scaled(layer: Checkpoint, linear: str, scale: str) -> tuple[Array, Array]:
    weight, bias = layer.linear(linear)
    return (weight * layer[scale], bias * layer[scale]) if scale in layer else (weight, bias)
