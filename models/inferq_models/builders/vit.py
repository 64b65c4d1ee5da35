"""Vision transformers: ViT, DINOv2 and CLIP's vision tower.

The graph takes uint8 pixels, channels last. Normalising is folded into the patch projection and layer scales into
the weights before them, and only the class token passes through the last block.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from inferq.specs import Preprocess
from inferq.tensors import Array
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.graph import Graph
from inferq_models.formats.files import refuse

EMBEDDING = "embedding"


@dataclass(frozen=True)
class Family:
    """Where a family keeps each weight, and the defaults of its config."""

    roots: tuple[str, ...] = ("vit",)
    patches: str = "embeddings.patch_embeddings.projection"
    class_token: str = "embeddings.cls_token"
    positions: str = "embeddings.position_embeddings"
    first_norm: str | None = None
    layers: str = "encoder.layer"
    norms: tuple[str, str] = ("layernorm_before", "layernorm_after")
    qkv: tuple[str, ...] = tuple(f"attention.attention.{each}" for each in ("query", "key", "value"))
    mix: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    last_norm: str = "layernorm"
    epsilon: float = 1e-12
    activation: str = "gelu"
    antialias: bool = False


_DINOV2 = Family(roots=("dinov2",), norms=("norm1", "norm2"), mlp=("mlp.fc1", "mlp.fc2"), epsilon=1e-6)
_CLIP = Family(
    roots=("vision_model",),
    patches="embeddings.patch_embedding",
    class_token="embeddings.class_embedding",
    positions="embeddings.position_embedding.weight",
    first_norm="pre_layrnorm",
    layers="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    mix="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    last_norm="post_layernorm",
    epsilon=1e-5,
    activation="quick_gelu",
)
FAMILIES = {
    "vit": Family(),
    "dinov2": _DINOV2,
    "dinov2_with_registers": replace(_DINOV2, roots=("dinov2_with_registers",), antialias=True),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
}


def build(checkpoint: Checkpoint, settings: Mapping[str, Any], preprocess: Preprocess, path: Path) -> None:
    family = FAMILIES[settings["model_type"]]
    vision = {**(settings.get("vision_config") or settings), **(settings.get("vision_config_dict") or {})}
    family = replace(
        family,
        epsilon=vision.get("layer_norm_eps", family.epsilon),
        activation=vision.get("hidden_act", family.activation),
    )
    tower = next((each for each in map(checkpoint.under, family.roots) if family.class_token in each), checkpoint)

    graph = Graph(path)
    x = _tokens(graph, tower, family, preprocess)
    if family.first_norm:
        x = graph.norm(x, tower.pair(family.first_norm), family.epsilon)
    depth = vision.get("num_hidden_layers", 12)
    for index in range(depth):
        layer = tower.under(f"{family.layers}.{index}")
        x = _block(graph, layer, family, x, vision.get("num_attention_heads", 12), last=index == depth - 1)
    last_norm = tower.pair(family.last_norm)
    width = len(last_norm[0])
    x = graph.reshape(graph.norm(x, last_norm, family.epsilon), -1, width)

    if "visual_projection.weight" in checkpoint:
        projection = checkpoint["visual_projection.weight"].T
        x, width = graph("MatMul", x, projection), projection.shape[1]
    graph.output(EMBEDDING, x, ["batch", width])
    # The other families' classifiers also read the patch tokens, which the last block no longer computes.
    if settings["model_type"] == "vit" and "classifier.weight" in checkpoint:
        classifier = checkpoint.linear("classifier")
        graph.output("logits", graph.linear(x, classifier), ["batch", len(classifier[1])])
    graph.save()


def _tokens(graph: Graph, tower: Checkpoint, family: Family, preprocess: Preprocess) -> str:
    if preprocess.fixed_size is None or preprocess.pad:
        raise refuse(
            "A vision transformer is built for one image size, with no padding. Give --preprocess a file "
            "that has a crop_size, or a size with height and width."
        )
    kernel = tower[f"{family.patches}.weight"].astype(np.float64)
    width, channels, patch_height, patch_width = kernel.shape
    if channels != 3:
        raise refuse(f"The model takes {channels} channels, and inferq decodes images to RGB. Export it to ONNX.")
    image_height, image_width = preprocess.fixed_size
    rows, columns = image_height // patch_height, image_width // patch_width

    x = graph.input("pixels", ["batch", image_height, image_width, 3], onnx.TensorProto.UINT8)
    if image_height % patch_height or image_width % patch_width:
        x = graph("Slice", x, [0, 0], [rows * patch_height, columns * patch_width], [1, 2])
    x = graph.transpose(graph.reshape(x, -1, rows, patch_height, columns, patch_width * 3), 0, 1, 3, 2, 4)
    x = graph("Cast", graph.reshape(x, -1, rows * columns, patch_height * patch_width * 3), to=onnx.TensorProto.FLOAT)

    # Centring the pixels keeps the sums small, which fp16 needs.
    scale, offset = np.array(preprocess.scale), np.array(preprocess.offset) + 128 * np.array(preprocess.scale)
    kernel = kernel.transpose(2, 3, 1, 0)
    bias = (kernel * offset[:, None]).sum(axis=(0, 1, 2))
    if f"{family.patches}.bias" in tower:
        bias += tower[f"{family.patches}.bias"]
    x = graph("MatMul", graph("Sub", x, 128.0), (kernel * scale[:, None]).reshape(-1, width))

    positions = tower[family.positions].reshape(-1, width)
    leading = [tower[family.class_token].reshape(1, width) + positions[:1]]
    if "embeddings.register_tokens" in tower:
        leading.append(tower["embeddings.register_tokens"].reshape(-1, width))
    table = np.concatenate([*leading, _resample(positions[1:], rows, columns, family.antialias) + bias])
    return graph("Add", graph("Pad", x, [0, len(table) - rows * columns, 0, 0, 0, 0]), table)


def _block(graph: Graph, layer: Checkpoint, family: Family, x: str, heads: int, *, last: bool) -> str:
    normed = graph.norm(x, layer.pair(family.norms[0]), family.epsilon)
    projections = [layer.linear(name) for name in family.qkv]
    if last:
        x = graph.slice(x, 1, 0, 1)
        query = graph.linear(graph.slice(normed, 1, 0, 1), projections[0])
        key, value = graph.split(graph.linear(normed, _side_by_side(projections[1:])), 2, 2)
    else:
        query, key, value = graph.split(graph.linear(normed, _side_by_side(projections)), 2, 3)
    attended = graph.attention(query, key, value, heads)
    x = graph("Add", x, graph.linear(attended, _scaled(layer, family.mix, "layer_scale1.lambda1")))

    normed = graph.norm(x, layer.pair(family.norms[1]), family.epsilon)
    if "mlp.weights_in.weight" in layer:
        gate, signal = graph.split(graph.linear(normed, layer.linear("mlp.weights_in")), 2, 2)
        hidden, down = graph("Mul", graph.activation(gate, "silu"), signal), "mlp.weights_out"
    else:
        hidden = graph.activation(graph.linear(normed, layer.linear(family.mlp[0])), family.activation)
        down = family.mlp[1]
    return graph("Add", x, graph.linear(hidden, _scaled(layer, down, "layer_scale2.lambda1")))


def _side_by_side(linears: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    weights, biases = zip(*linears, strict=True)
    return np.concatenate(weights, axis=1), np.concatenate(biases)


def _scaled(layer: Checkpoint, linear: str, scale: str) -> tuple[Array, Array]:
    weight, bias = layer.linear(linear)
    return (weight * layer[scale], bias * layer[scale]) if scale in layer else (weight, bias)


def _resample(positions: Array, rows: int, columns: int, antialias: bool) -> Array:
    """A square grid of position embeddings at another size."""
    side = isqrt(len(positions))
    if rows * columns == len(positions) and side * side != len(positions):
        return positions
    grid = positions.reshape(side, side, -1)
    grid = np.einsum("ri,ijd->rjd", _bicubic(side, rows, antialias), grid)
    resampled: Array = np.einsum("cj,rjd->rcd", _bicubic(side, columns, antialias), grid)
    return resampled.reshape(rows * columns, -1)


def _bicubic(source: int, target: int, antialias: bool) -> Array:
    """The matrix of torch's bicubic interpolation, whose kernel and edges differ with and without antialiasing."""
    step = source / target
    taps = np.arange(source) if antialias else np.arange(-2, source + 2)
    distance = np.abs(taps - ((np.arange(target)[:, None] + 0.5) * step - 0.5)) / (max(step, 1) if antialias else 1)
    a = -0.5 if antialias else -0.75
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    matrix: Array = weights / weights.sum(axis=1, keepdims=True) @ np.eye(source)[taps.clip(0, source - 1)]
    return matrix
