"""How close a contender's embeddings are to those of Pillow and the fp32 graph."""

import functools

import numpy as np
from PIL import Image, ImageOps

from inferq_models.runtime.ort import ort


@functools.cache
def reference(rig, kind):
    """dinov2-small's embeddings of the rig's photos, preprocessed as transformers does it."""
    session = ort.InferenceSession(rig.model("dinov2-small"), providers=["CPUExecutionProvider"])
    vectors = []
    for path in sorted((rig.folder / kind).iterdir()):
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        width, height = (int(256 * side / min(image.size)) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
        vectors.append(session.run(None, {"pixels": np.asarray(image)[None]})[0][0])
    return np.array(vectors)


def lowest_cosine(rig, vectors, kind="photos"):
    """`vectors` are of the files of `rig.files`, in their order."""
    expected = np.resize(reference(rig, kind), vectors.shape)
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
    return float(((vectors * expected).sum(axis=1) / lengths).min())
