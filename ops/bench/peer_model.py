"""What the peers share: dinov2-small's preprocessing with Pillow, and the ONNX file that inferq runs too."""

import io
import os

import numpy as np
import onnxruntime
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Model:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.input = self.session.get_inputs()[0]

    def tensor(self, data):
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (512, 512))
        width, height = (int(256 * side / min(image.size)) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
        pixels = np.asarray(image.crop((left, top, left + 224, top + 224)))
        if self.input.type == "tensor(uint8)":
            return pixels
        return (pixels.transpose(2, 0, 1) * (1 / 255 / STD)[:, None, None]) - (MEAN / STD)[:, None, None]

    def embed(self, files):
        tensors = np.stack([self.tensor(data) for data in files])
        # On a CPU, dinov2 is fastest one image at a time.
        singly = tensors.dtype == np.uint8
        batches = np.split(tensors, len(tensors)) if singly else [tensors]
        return np.concatenate([self.session.run(None, {self.input.name: batch})[0] for batch in batches])
