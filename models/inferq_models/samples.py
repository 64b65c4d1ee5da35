"""Inputs for a trial run: the user's own, or made up."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from inferq.errors import InferqError
from inferq.specs import ModelSpec, TensorSpec
from inferq.tensors import DTYPES, Array, Tensors, check_inputs
from inferq_models.formats.files import list_files, refuse
from inferq_models.images.feed import feed, feed_file
from inferq_models.images.pixels import to_pixels

MOST = 64
_MAX_PIXELS = 250_000_000
_FREE_LENGTHS = (8, 32, 224, 3, 2, 1)


def given(spec: ModelSpec, folder: Path) -> list[Tensors]:
    """Up to `MOST` of the pictures and .npz files in `folder`, spread evenly over it."""
    names = [name for name in list_files(folder) if not name.lower().endswith(".txt")]
    if spec.image:
        readable = Image.registered_extensions().keys() | {".heic", ".heif", ".npz", ""}
        names = [name for name in names if Path(name).suffix.lower() in readable] or names
    try:
        return [_read(spec, folder / name) for name in names[:: -(-len(names) // MOST) or 1]]
    except InferqError as error:
        raise refuse(f"A sample does not suit the model. {error.message}") from None


def for_auto(spec: ModelSpec) -> int:
    """On how many samples a worker judges a lower precision. It does so at every load, so a slow model gets few."""
    return min(max(int(2 / max(spec.trial_seconds, 1e-6)), 1), 8)


def made_up(spec: ModelSpec, count: int, seed: int = 0) -> Iterator[list[Tensors]]:
    """Sets of samples to try in turn, since a graph does not say which lengths suit its free axes."""
    if spec.image:
        yield [_from_picture(spec, picture(seed + index), "A drawn picture") for index in range(count)]
        return
    required = [each for each in spec.inputs if not each.optional] or spec.inputs
    has_free_axes = any(each.shape is None or -1 in each.shape for each in required)
    for length in _FREE_LENGTHS if has_free_axes else (1,):
        for rows in (1,) if spec.max_batch or length == 1 else (1, length):
            random = np.random.default_rng(seed)
            yield [
                {each.name: _array(each, rows, length, index, random) for each in required} for index in range(count)
            ]


def picture(seed: int) -> bytes:
    """Overlapping, textured shapes of all sizes, which have roughly the statistics of a photograph."""
    random = np.random.default_rng(seed)
    width, height = 400, 300
    palette = random.normal(120, 50, (6, 1)) + random.normal(0, 28, (6, 3))
    canvas = Image.new("RGB", (width, height), "grey")
    draw = ImageDraw.Draw(canvas)
    for radius in np.sort(np.minimum(4 / random.random(300) ** 0.8, 200))[::-1]:
        centre = random.random(2) * (width, height)
        colour = tuple(int(each) for each in (random.choice(palette) + random.normal(0, 18)).clip(0, 255))
        if random.random() < 0.5:
            reach = radius * random.uniform(0.5, 1.2, 2)
            draw.ellipse([*(centre - reach), *(centre + reach)], colour)
        else:
            draw.polygon((centre + random.normal(0, radius, (4, 2))).ravel().tolist(), colour)
    values = np.asarray(canvas.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 1.2))), np.float32)
    for cells in (4, 16, 64, 256):
        noise = Image.fromarray(random.normal(0, 9, (cells, cells)).astype(np.float32))
        values = values + np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC))[..., None]
    file = io.BytesIO()
    Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(file, "BMP")
    return file.getvalue()


def _read(spec: ModelSpec, path: Path) -> Tensors:
    if path.suffix != ".npz":
        if not spec.image:
            raise refuse(f"{path.name} is not an .npz file, and {spec.name} does not take images.")
        return _from_picture(spec, path.read_bytes(), path.name)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return check_inputs(spec, dict(arrays))
    except ValueError, TypeError, EOFError, zipfile.BadZipFile:
        raise refuse(f"{path.name} is not an .npz file of plain arrays. Write it with numpy.savez.") from None


def _from_picture(spec: ModelSpec, data: bytes, name: str) -> Tensors:
    assert spec.image
    if (preprocess := spec.image.preprocess) is None:
        return feed_file(spec, data)
    if not (preprocess.fixed_size or preprocess.shortest_edge or preprocess.longest_edge):
        # The model takes pictures as they come, so a sample has to come in a size that the graph accepts.
        shape = next(each.shape for each in spec.inputs if each.name == spec.image.name) or (3, -1, -1)
        height, width = shape[-3:-1] if spec.image.channels_last else shape[-2:]
        preprocess = preprocess.but(size=(height if height > 0 else 224, width if width > 0 else 224))
    return feed(spec, to_pixels(data, preprocess, max_pixels=_MAX_PIXELS, name=name))


def _array(tensor: TensorSpec, rows: int, length: int, index: int, random: np.random.Generator) -> Array:
    declared = (-1, -1) if tensor.shape is None else tensor.shape
    shape = [each if each >= 0 else length if axis else rows for axis, each in enumerate(declared)]
    dtype = DTYPES[tensor.datatype]
    if dtype.kind == "f":
        # Samples differ in scale, so that any statistic taken across a batch shows.
        return np.asarray(random.uniform(-1, 1, shape) * (1 + index % 3), dtype)
    # 0 and 1 are valid as ids, masks, counts and flags alike.
    values = np.array(random.integers(0, 2, shape)) if index else np.ones(shape, int)
    if index == 1 and values.size:
        values.flat[-1] = 0
    if tensor.datatype == "UINT8" and len(shape) > 2:
        values = random.integers(0, 256, shape)
    return values.astype(str).astype(object) if tensor.datatype == "BYTES" else values.astype(dtype)
