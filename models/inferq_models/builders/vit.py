"""Vision transformers: ViT, DINOv2, and the vision towers of CLIP and SigLIP.

The graph takes uint8 pixels, channels last. Normalising is folded into the patch projection and layer scales into
the weights before them. Where nothing reads the others, only the class token passes through the last block.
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
from inferq_models.builders import transformer
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.graph import Graph
from inferq_models.builders.transformer import Blocks
from inferq_models.formats.files import refuse

EMBEDDING = "embedding"


@dataclass(frozen=True)
class Family:
    """Where a family keeps the weights outside its blocks."""

    blocks: Blocks
    roots: tuple[str, ...] = ("vit",)
    patches: str = "embeddings.patch_embeddings.projection"
    class_token: str | None = "embeddings.cls_token"
    positions: str = "embeddings.position_embeddings"
    first_norm: str | None = None
    last_norm: str = "layernorm"
    antialias: bool = False


_DINOV2 = Family(Blocks(norms=("norm1", "norm2"), mlp=("mlp.fc1", "mlp.fc2"), epsilon=1e-6), roots=("dinov2",))
_CLIP = Family(
    transformer.CLIP,
    roots=("vision_model",),
    patches="embeddings.patch_embedding",
    class_token="embeddings.class_embedding",
    positions="embeddings.position_embedding.weight",
    first_norm="pre_layrnorm",
    last_norm="post_layernorm",
)
FAMILIES = {
    "vit": Family(Blocks()),
    "dinov2": _DINOV2,
    "dinov2_with_registers": replace(_DINOV2, roots=("dinov2_with_registers",), antialias=True),
    "clip": _CLIP,
    "siglip": replace(_CLIP, blocks=transformer.SIGLIP, class_token=None, first_norm=None),
}


def build(checkpoint: Checkpoint, settings: Mapping[str, Any], preprocess: Preprocess, path: Path) -> None:
    kind = settings["model_type"].removesuffix("_vision_model")
    family, graph = FAMILIES[kind], Graph(path)
    vision = {**(settings.get("vision_config") or settings), **(settings.get("vision_config_dict") or {})}
    tower, blocks = checkpoint.holding(family.positions, *family.roots), family.blocks.configured(vision)
    classifier = checkpoint.linear("classifier") if "classifier.weight" in checkpoint else None

    x, leading = _tokens(graph, tower, family, preprocess)
    if family.first_norm:
        x = graph.norm(x, tower.pair(family.first_norm), blocks.epsilon)
    needs_patches = not family.class_token or (classifier is not None and kind != "vit")
    x = transformer.stack(graph, tower, blocks, x, only=None if needs_patches else 0)
    last_norm = tower.pair(family.last_norm)
    normed, width = graph.norm(x, last_norm, blocks.epsilon), len(last_norm[0])
    pooled = graph.slice(normed, 1, 0, 1) if family.class_token else _pool_by_attention(graph, tower, blocks, normed)
    embedding = pooled = graph.reshape(pooled, -1, width)
    if "visual_projection.weight" in checkpoint:
        projection = checkpoint["visual_projection.weight"].T
        embedding, width = graph("MatMul", pooled, projection), projection.shape[1]
    graph.output(EMBEDDING, embedding, ["batch", width])

    if classifier:
        if kind != "vit":  # CLIP's reads the patches before their norm, and DINOv2's the class token beside them.
            patches = graph.slice(x if kind == "clip" else normed, 1, leading, 2**31)
            mean = graph("ReduceMean", patches, axes=[1], keepdims=0)
            pooled = graph("Concat", pooled, mean, axis=1) if kind.startswith("dinov2") else mean
        graph.output("logits", graph.linear(pooled, classifier), ["batch", len(classifier[1])])
    graph.save()


def _pool_by_attention(graph: Graph, tower: Checkpoint, blocks: Blocks, x: str) -> str:
    """SigLIP has no class token. One learned query attends to all patches."""
    head = tower.under("head")
    weights, biases = (
        np.split(head["attention.in_proj_weight"].T, 3, axis=1),
        np.split(head["attention.in_proj_bias"], 3),
    )
    query = head["probe"] @ weights[0] + biases[0]
    queries = graph("Expand", query, graph("Concat", graph.slice(graph("Shape", x), 0, 0, 1), [1, 1], axis=0))
    key, value = (graph.linear(x, (weights[index], biases[index])) for index in (1, 2))
    x = graph.linear(graph.attention(queries, key, value, blocks.heads), head.linear("attention.out_proj"))
    hidden = graph.linear(graph.norm(x, head.pair("layernorm"), blocks.epsilon), head.linear("mlp.fc1"))
    return graph("Add", x, graph.linear(graph.activation(hidden, blocks.activation), head.linear("mlp.fc2")))


def _tokens(graph: Graph, tower: Checkpoint, family: Family, preprocess: Preprocess) -> tuple[str, int]:
    """The tokens, and how many of them come before the patches."""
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
    leading = []
    if family.class_token:
        leading, positions = [tower[family.class_token].reshape(1, width) + positions[:1]], positions[1:]
    if "embeddings.register_tokens" in tower:
        leading.append(tower["embeddings.register_tokens"].reshape(-1, width))
    table = np.concatenate([*leading, _resample(positions, rows, columns, family.antialias) + bias])
    count = len(table) - rows * columns
    return graph("Add", graph("Pad", x, [0, count, 0, 0, 0, 0]) if count else x, table), count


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
