import functools
import io

import numpy as np
from PIL import Image


@functools.lru_cache(maxsize=4096)
def picture(seed, size=(96, 80), kind="PNG"):
    """The bytes of a smooth picture that differs from seed to seed."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC).save(buffer, kind)
    return buffer.getvalue()


def cosine(a, b):
    a, b = np.ravel(a), np.ravel(b)
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
