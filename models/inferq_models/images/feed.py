"""From a picture's pixels to the inputs of an image model."""

from collections.abc import Sequence

import numpy as np

from inferq.errors import InferqError
from inferq.specs import ModelSpec, Preprocess
from inferq.tensors import DTYPES, Array, Tensors, fits, show_shape

PIXELS = "inferq.pixels"
"""The name under which a runner that `takes_pixels` gets pictures as they were decoded."""
FILES, LAYOUTS, DECODED = "inferq.files", "inferq.layouts", "inferq.decoded"
"""A runner that has a `decoder` also takes JPEG files with their layouts, and adds an output: which of them it used."""
PIXEL_MASK = "pixel_mask"
"""The input by which DETR and its kin tell the picture from its padding."""


def feed(spec: ModelSpec, pixels: Array) -> Tensors:
    """One image's inputs. A graph that takes uint8 does its own normalising."""
    if spec.image is None or spec.image.preprocess is None:
        raise InferqError("bad_input", f"{spec.ref} does not take pixels. Call it with infer.")
    preprocess, channels_last = spec.image.preprocess, spec.image.channels_last
    inputs = {each.name: each for each in spec.inputs}
    target = inputs[spec.image.name]
    height, width = pixels.shape[:2]
    rows, columns = preprocess.pad or (height, width)
    if height > rows or width > columns:
        raise InferqError(
            "bad_image", f"The image has {width} x {height} pixels, and {spec.ref} takes at most {columns} x {rows}."
        )

    if target.datatype == "UINT8":
        array = np.pad(pixels, ((0, rows - height), (0, columns - width), (0, 0))) if preprocess.pad else pixels
        array = array if channels_last else array.transpose(2, 0, 1)
    else:
        array = _planes(pixels, preprocess, rows, columns)
        array = array.transpose(1, 2, 0) if channels_last else array
    array = np.ascontiguousarray(array, DTYPES[target.datatype])
    batched = target.shape is None or len(target.shape) == 4
    tensors = {target.name: array[None] if batched else array}
    if not preprocess.fixed_size and not fits(tensors[target.name].shape, target.shape):
        raise InferqError(
            "bad_image",
            f"The image has {width} x {height} pixels after preprocessing, and {spec.ref} takes "
            f"{show_shape(target.shape)}. Add the model again with a preprocessor config that gives that size.",
        )

    if companion := inputs.get(PIXEL_MASK):
        # Some exports fix the mask at a size of their own, which the graph then stretches over the picture.
        fixed = companion.shape[-2:] if companion.shape and -1 not in companion.shape[-2:] else (rows, columns)
        mask = np.zeros(fixed, DTYPES[companion.datatype])
        mask[: -(-height * fixed[0] // rows), : -(-width * fixed[1] // columns)] = 1
        tensors[PIXEL_MASK] = mask[None] if batched else mask
    return tensors


def feed_file(spec: ModelSpec, data: bytes) -> Tensors:
    """The input of a model that decodes images itself."""
    (target,) = (each for each in spec.inputs if spec.image and each.name == spec.image.name)
    array = np.array([data], object) if target.datatype == "BYTES" else np.frombuffer(data, np.uint8)
    return {target.name: np.array(array, copy=False, ndmin=len(target.shape or ()))}


def feed_gpu(data: bytes, layout: Sequence[float]) -> Tensors:
    """The inputs for a runner's decoder: a JPEG file, or pixels that are decoded already."""
    return {FILES: np.array([data], object), LAYOUTS: np.array([layout], np.float64)}


def _planes(pixels: Array, preprocess: Preprocess, rows: int, columns: int) -> Array:
    planes = (np.zeros if preprocess.pad else np.empty)((3, rows, columns), np.float32)
    picture = planes[:, : pixels.shape[0], : pixels.shape[1]]
    np.multiply(pixels.transpose(2, 0, 1), np.array(preprocess.scale, np.float32)[:, None, None], out=picture)
    picture += np.array(preprocess.offset, np.float32)[:, None, None]
    return planes
