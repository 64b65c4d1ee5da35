"""Small ONNX models whose right answers are easy to work out."""

import io
import json

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image

LIGHT_SIZE = 32
LIGHT_PREPROCESS = {
    "image_processor_type": "ViTImageProcessor",
    "size": {"height": LIGHT_SIZE, "width": LIGHT_SIZE},
    "resample": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def save(path, text, **weights):
    """Writes a graph given in ONNX's text syntax."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 19]>\n' + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def _light_weights(seed):
    return np.random.default_rng(seed).standard_normal((48, 24)).astype(np.float32)


def light(folder, seed=0):
    """An image embedder: average pooling, then one MatMul to 24 values. Answers its file and its preprocessing."""
    text = """light (float[N,3,32,32] pixels) => (float[N,24] embedding) {
        pooled = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (pixels)
        flat = Flatten(pooled)
        embedding = MatMul(flat, weights) }"""
    path = save(folder / f"light{seed}.onnx", text, weights=_light_weights(seed))
    (folder / "preprocessor_config.json").write_text(json.dumps(LIGHT_PREPROCESS))
    return path, folder / "preprocessor_config.json"


def light_embedding(data, seed=0):
    """What the light model must answer, worked out with Pillow and NumPy alone."""
    image = Image.open(io.BytesIO(data)).convert("RGB").resize((LIGHT_SIZE, LIGHT_SIZE), Image.Resampling.BILINEAR)
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1
    return pixels.reshape(3, 4, 8, 4, 8).mean((2, 4)).ravel() @ _light_weights(seed)


def add_sub(folder):
    text = """add_sub (float[N,16] a, float[N,16] b) => (float[N,16] sum, float[N,16] difference) {
        sum = Add(a, b)
        difference = Sub(a, b) }"""
    return save(folder / "add_sub.onnx", text)


def add_basics(client, folder):
    model, preprocess = light(folder)
    uploads = [
        client.models.upload("light", model, preprocess=preprocess),
        client.models.upload("add-sub", add_sub(folder), max_batch=256),
    ]
    for job in uploads:
        job.result(120)
