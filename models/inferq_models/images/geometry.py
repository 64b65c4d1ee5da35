"""Which part of a picture a model sees, and at what size. The rounding is that of transformers' processors."""

from typing import NamedTuple

import numpy as np

from inferq.specs import Preprocess
from inferq.tensors import Array

NEAREST = 0
# For each EXIF orientation: whether to mirror the stored rows, mirror the stored columns, and then transpose.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


Region = tuple[float, float, float, float]
"""Left, top, right and bottom."""


class Span(NamedTuple):
    """On one axis, the stored samples from `start` to `end` become `length` samples."""

    start: float
    end: float
    length: int

    @property
    def step(self) -> float:
        return (self.end - self.start) / self.length

    def shrunk(self, by: int) -> Span:
        return Span(self.start / by, self.end / by, self.length)


class Window(NamedTuple):
    rows: Span
    columns: Span

    def shrunk(self, by: int) -> Window:
        return self if by == 1 else Window(self.rows.shrunk(by), self.columns.shrunk(by))

    def region(self, left: float = 0, top: float = 0) -> Region:
        """In a stored picture, of which it sees the part that starts at `left` and `top`."""
        return left + self.columns.start, top + self.rows.start, left + self.columns.end, top + self.rows.end

    def draft(self, resample: int) -> int:
        """How much a JPEG may shrink as it decodes. With less than twice the target left, embeddings drift."""
        spare = 1 if resample == NEAREST else min(self.rows.step, self.columns.step) / 2
        return 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1


def resized_size(height: int, width: int, preprocess: Preprocess) -> tuple[int, int]:
    if preprocess.size:
        return preprocess.size
    short, long = sorted((height, width))
    shortest, longest = preprocess.shortest_edge, preprocess.longest_edge
    if shortest:
        exact = longest * short / long if longest and long / short * shortest > longest else shortest
        if round(exact) != short:
            short, long = round(exact), int(exact * long / short)
    elif longest:
        scale = longest / long
        short, long = int(short * scale + 0.5), longest
    return (max(short, 1), long) if height <= width else (long, max(short, 1))


def window(height: int, width: int, orientation: int, preprocess: Preprocess) -> Window:
    """The crop, in the coordinates of the picture as it is stored, so that only the small result needs turning."""
    mirror_rows, mirror_columns, transposed = TURNS[orientation]
    order = -1 if transposed else 1
    upright_height, upright_width = (height, width)[::order]
    resized = resized_size(upright_height, upright_width, preprocess)[::order]
    crop = preprocess.crop[::order] if preprocess.crop else resized
    rows = _span(height, resized[0], crop[0], mirror_rows, preprocess.round_crop)
    return Window(rows, _span(width, resized[1], crop[1], mirror_columns, preprocess.round_crop))


def turned(region: Region, height: int, width: int, orientation: int, *, to_upright: bool) -> Region:
    """A region of the stored picture, which has this size, as it lies in the upright one; or the reverse."""
    mirror_rows, mirror_columns, transposed = TURNS[orientation]
    left, top, right, bottom = region
    if transposed and not to_upright:
        left, top, right, bottom = top, left, bottom, right
    if mirror_rows:
        top, bottom = height - bottom, height - top
    if mirror_columns:
        left, right = width - right, width - left
    return (top, left, bottom, right) if transposed and to_upright else (left, top, right, bottom)


def _span(stored: int, resized: int, crop: int, mirrored: bool, rounded: bool) -> Span:
    count = min(resized, crop)
    first = round((resized - count) / 2) if rounded else (resized - count) // 2
    first = resized - count - first if mirrored else first
    return Span(first * stored / resized, (first + count) * stored / resized, count)


def finish(samples: Array, orientation: int, crop: tuple[int, int] | None) -> Array:
    """Turns resized samples upright, makes grey RGB, and centres a picture smaller than the crop on black."""
    if orientation != 1:
        mirror_rows, mirror_columns, transposed = TURNS[orientation]
        samples = samples[:: -1 if mirror_rows else 1, :: -1 if mirror_columns else 1]
        samples = samples.swapaxes(0, 1) if transposed else samples
    if samples.shape[2] == 1:
        samples = np.concatenate([samples] * 3, axis=2)
    if crop and samples.shape[:2] != crop:
        gaps = [want - have for want, have in zip(crop, samples.shape, strict=False)]
        samples = np.pad(samples, [*((gap - gap // 2, gap // 2) for gap in gaps), (0, 0)])
    return np.ascontiguousarray(samples)
