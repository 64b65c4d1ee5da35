"""Segment Anything's prompt encoder and mask decoder, with the inputs and outputs of Meta's ONNX export.

Of the four masks, the first is the model's single answer. The other three are its readings of an ambiguous prompt.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from inferq.tensors import Array, Tensors
from inferq_models.builders import sam_encoder
from inferq_models.builders.checkpoint import Checkpoint
from inferq_models.builders.graph import Graph
from inferq_models.builders.sam_encoder import NORM_EPSILON, channel_norm

_LABELS = (-1, 0, 1, 2, 3)
"""Padding, background, foreground, and the top left and bottom right corners of a box."""
_TORCH_EPSILON = 1e-5
_WAVES = "shared_image_embedding.positional_embedding"


def build(checkpoint: Checkpoint, settings: Mapping[str, Any], path: Path) -> None:
    """`settings` is the mask_decoder_config."""
    image_side, side = sam_encoder.sizes(checkpoint)
    decoder, graph = checkpoint.under("mask_decoder"), Graph(path)
    count, width = decoder["mask_tokens.weight"].shape

    embedding = graph.input(sam_encoder.EMBEDDING, [1, width, side, side])
    points = _points(graph, checkpoint, image_side)
    image = graph("Add", embedding, _mask_prompt(graph, checkpoint.under("prompt_encoder"), side))
    image = graph.transpose(graph.reshape(image, 1, width, -1), 0, 2, 1)
    learned = np.concatenate([decoder["iou_token.weight"], decoder["mask_tokens.weight"]])
    tokens = graph("Concat", learned[None], points, axis=1)
    places = graph.constant(_places(checkpoint[_WAVES], side))
    tokens, image = _transformer(graph, decoder.under("transformer"), settings, tokens, image, places)

    image = graph.reshape(graph.transpose(image, 0, 2, 1), 1, width, side, side)
    image = graph("ConvTranspose", image, *decoder.pair("upscale_conv1"), strides=[2, 2])
    image = graph.activation(channel_norm(graph, image, decoder.pair("upscale_layer_norm")), "gelu")
    image = graph.activation(graph("ConvTranspose", image, *decoder.pair("upscale_conv2"), strides=[2, 2]), "gelu")
    mixtures = [
        _head(graph, decoder.under(f"output_hypernetworks_mlps.{index}"), graph.slice(tokens, 1, index + 1, index + 2))
        for index in range(count)
    ]
    low_res = graph("MatMul", graph("Concat", *mixtures, axis=1), graph.reshape(image, 1, -1, (4 * side) ** 2))
    low_res = graph.reshape(low_res, 1, count, 4 * side, 4 * side)
    quality = _head(graph, decoder.under("iou_prediction_head"), graph.slice(tokens, 1, 0, 1))

    graph.output("masks", _at_original_size(graph, low_res, count, image_side), [1, count, "height", "width"])
    graph.output("iou_predictions", graph.reshape(quality, 1, count), [1, count])
    graph.output("low_res_masks", low_res, [1, count, 4 * side, 4 * side])
    graph.save()


def sample(checkpoint: Checkpoint) -> Tensors:
    """One click in the middle, for the trial run."""
    image_side, side = sam_encoder.sizes(checkpoint)
    width = checkpoint["mask_decoder.iou_token.weight"].shape[1]
    inputs = {
        sam_encoder.EMBEDDING: np.random.default_rng(0).normal(0, 0.15, (1, width, side, side)),
        "point_coords": [[[image_side / 2] * 2, [0, 0]]],
        "point_labels": [[1, -1]],
        "mask_input": np.zeros((1, 1, 4 * side, 4 * side)),
        "has_mask_input": [0],
        "orig_im_size": [480, 640],
    }
    return {name: np.asarray(value, np.float32) for name, value in inputs.items()}


def _points(graph: Graph, checkpoint: Checkpoint, image_side: int) -> str:
    coordinates = graph.input("point_coords", [1, "points", 2])
    labels = graph("Unsqueeze", graph.input("point_labels", [1, "points"]), [2])
    centred = graph("Sub", graph("Mul", graph("Add", coordinates, 0.5), 2 / image_side), 1.0)
    angles = graph("MatMul", centred, 2 * np.pi * checkpoint[_WAVES])
    waves = graph("Concat", graph("Sin", angles), graph("Cos", angles), axis=2)

    kinds = graph("Cast", graph("Equal", labels, np.array(_LABELS, np.float32)), to=onnx.TensorProto.FLOAT)
    names = ["not_a_point_embed", *(f"point_embed.{label}" for label in _LABELS[1:])]
    learned = np.concatenate([checkpoint[f"prompt_encoder.{name}.weight"] for name in names])
    is_point = graph("Sub", 1.0, graph.slice(kinds, 2, 0, 1))
    return graph("Add", graph("Mul", waves, is_point), graph("MatMul", kinds, learned))


def _places(waves: Array, side: int) -> Array:
    """The position encoding of each cell of the image embedding."""
    centres = (np.arange(side) + 0.5) / side * 2 - 1
    angles = 2 * np.pi * np.stack(np.meshgrid(centres, centres), axis=-1).reshape(1, -1, 2) @ waves
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=2)


def _mask_prompt(graph: Graph, prompt: Checkpoint, side: int) -> str:
    x = graph.input("mask_input", [1, 1, 4 * side, 4 * side])
    for stage in (1, 2):
        x = graph("Conv", x, *prompt.pair(f"mask_embed.conv{stage}"), strides=[2, 2])
        x = graph.activation(channel_norm(graph, x, prompt.pair(f"mask_embed.layer_norm{stage}")), "gelu")
    x = graph("Conv", x, *prompt.pair("mask_embed.conv3"))
    given = graph.input("has_mask_input", [1])
    absent = graph("Mul", graph("Sub", 1.0, given), prompt["no_mask_embed.weight"].reshape(1, -1, 1, 1))
    return graph("Add", graph("Mul", given, x), absent)


def _transformer(
    graph: Graph, weights: Checkpoint, settings: Mapping[str, Any], tokens: str, image: str, places: str
) -> tuple[str, str]:
    """Tokens and image attend to each other in turn. Queries and keys get their first position added each time."""
    prompt, epsilon = tokens, settings.get("layer_norm_eps", NORM_EPSILON)

    def attend(layer: Checkpoint, query: str, key: str, value: str) -> str:
        projected = [
            graph.linear(x, layer.linear(f"{role}_proj")) for role, x in zip("qkv", (query, key, value), strict=True)
        ]
        heads = settings.get("num_attention_heads", 8)
        return graph.linear(graph.attention(projected[0], projected[1], projected[2], heads), layer.linear("out_proj"))

    for index in range(weights.count("layers")):
        layer = weights.under(f"layers.{index}")
        placed = graph("Add", tokens, prompt) if index else tokens
        update = attend(layer.under("self_attn"), placed, placed, tokens)
        tokens = graph.norm(graph("Add", tokens, update) if index else update, layer.pair("layer_norm1"), epsilon)

        scene = graph("Add", image, places)
        update = attend(layer.under("cross_attn_token_to_image"), graph("Add", tokens, prompt), scene, image)
        tokens = graph.norm(graph("Add", tokens, update), layer.pair("layer_norm2"), epsilon)

        hidden = graph.activation(graph.linear(tokens, layer.linear("mlp.lin1")), settings.get("hidden_act", "relu"))
        update = graph.linear(hidden, layer.linear("mlp.lin2"))
        tokens = graph.norm(graph("Add", tokens, update), layer.pair("layer_norm3"), epsilon)

        update = attend(layer.under("cross_attn_image_to_token"), scene, graph("Add", tokens, prompt), tokens)
        image = graph.norm(graph("Add", image, update), layer.pair("layer_norm4"), epsilon)

    last = weights.under("final_attn_token_to_image")
    update = attend(last, graph("Add", tokens, prompt), graph("Add", image, places), image)
    return graph.norm(graph("Add", tokens, update), weights.pair("layer_norm_final_attn"), _TORCH_EPSILON), image


def _head(graph: Graph, weights: Checkpoint, x: str) -> str:
    for name in ("proj_in", *(f"layers.{index}" for index in range(weights.count("layers")))):
        x = graph("Relu", graph.linear(x, weights.linear(name)))
    return graph.linear(x, weights.linear("proj_out"))


def _at_original_size(graph: Graph, masks: str, count: int, image_side: int) -> str:
    """Undoes the preprocessing: up to the padded size, off with the padding, and back to the picture's own size."""
    size = graph.input("orig_im_size", [2])
    # In double precision, so that the rounding is that of the resize that made the embedding.
    exact = graph("Cast", size, to=onnx.TensorProto.DOUBLE)
    full, half = (graph("Cast", each, to=onnx.TensorProto.DOUBLE) for each in (float(image_side), 0.5))
    resized = graph("Add", graph("Mul", exact, graph("Div", full, graph("ReduceMax", exact))), half)
    resized = graph("Max", graph("Cast", resized, to=onnx.TensorProto.INT64), [1])

    masks = graph("Resize", masks, "", "", [1, count, image_side, image_side], mode="linear")
    masks = graph("Slice", masks, [0, 0], resized, [2, 3])
    shape = graph("Concat", [1, count], graph("Cast", size, to=onnx.TensorProto.INT64), axis=0)
    return graph("Resize", masks, "", "", shape, mode="linear")
