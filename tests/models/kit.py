"""Makes the small models, pictures and uploads that these tests use."""

import io
import json
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from PIL import Image
from safetensors.numpy import save_file

from inferq.specs import Preprocess
from inferq_models import samples
from inferq_models.formats import onnxfile, weights
from inferq_models.images.feed import feed
from inferq_models.images.pixels import to_pixels
from inferq_models.runtime import fp16, fusion
from inferq_models.runtime.backend import Device
from inferq_models.runtime.pooling import extract
from inferq_models.runtime.runner import OnnxRunner
from inferq_models.text.tokens import Tokeniser

DOUBLE = "(float[N,4] x) => (float[N,4] y) { y = Add(x, x) }"
MEAN_COLOUR = "(float[N,3,8,8] x) => (float[N,3] y) { y = ReduceMean<axes=[2,3], keepdims=0>(x) }"
EIGHT_PIXELS = {"size": 8, "image_mean": 0, "image_std": 1}


def model(text, **weights):
    """An ONNX model from its textual form."""
    proto = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> graph {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return proto


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        elif isinstance(content, Path):
            content = content.read_bytes()
        elif isinstance(content, dict):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = content if isinstance(content, tarfile.TarInfo) else tarfile.TarInfo(name)
            data = content if isinstance(content, bytes) else b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def downloaded(prepared):
    """The archive that `inferq models get` makes of a version."""
    name = prepared.spec.name
    places = {each: f"{name}/{each}" if each == "config.pbtxt" else f"{name}/3/{each}" for each in prepared.spec.files}
    return {"model.tar.gz": tar({place: (prepared.folder / each).read_bytes() for each, place in places.items()})}


def photo(seed=0):
    return Image.open(io.BytesIO(samples.picture(seed))).convert("RGB")


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def decode(data, max_pixels=250_000_000, **preprocess):
    return to_pixels(data, Preprocess(**preprocess), max_pixels=max_pixels, name="it")


def runner(prepared):
    return OnnxRunner(prepared.spec, prepared.folder, Device())


def embedder(prepared, output=None, loaded=None):
    spec, loaded = prepared.spec, loaded or runner(prepared)
    output = spec.embedding_output(output)

    def embed(data):
        inputs = feed(spec, to_pixels(data, spec.image.preprocess, max_pixels=250_000_000, name="it"))
        return extract(spec, output, loaded.run(inputs, [output])[output])

    return embed


def text_outputs(prepared, texts, prompt="", query=None):
    """What the half that takes text gives for these in one padded batch."""
    spec = prepared.spec.text_half(reranks=query is not None)
    folder = prepared.folder / ("text" if prepared.spec.tower else "")
    tokeniser = Tokeniser(folder / "tokenizer.json", spec.text)
    tokens = tokeniser.texts(texts, prompt) if query is None else tokeniser.pairs(query, texts)
    return OnnxRunner(spec, folder, Device()).run(tokeniser.feed(tokens, spec.inputs), [])[spec.text.output]


def cosine(one, other):
    one, other = np.ravel(one).astype(float), np.ravel(other).astype(float)
    return one @ other / np.linalg.norm(one) / np.linalg.norm(other)


def peak_megabytes(script):
    """The most memory that a script takes. A launcher stands between, since a child inherits its parent's peak."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", launcher, script]))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def tiny_vit(folder, dtype=np.float32, shards=1):
    """A folder as transformers would save a ViT with random weights, which bfloat16 holds exactly."""
    random, width = np.random.default_rng(0), 32
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 17, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 8, 8),
    }
    layers = {"layernorm": (width,)}
    for root in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{root}.attention.{name}"] = (width, width)
        layers |= {f"{root}.layernorm_before": (width,), f"{root}.layernorm_after": (width,)}
        layers |= {f"{root}.intermediate.dense": (4 * width, width), f"{root}.output.dense": (width, 4 * width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {
        name: (random.integers(-16, 17, shape) / 128 + ("layernorm" in name and "weight" in name)).astype(dtype)
        for name, shape in shapes.items()
    }
    settings = {"model_type": "vit", "num_hidden_layers": 2, "num_attention_heads": 2}
    write(folder, {"config.json": settings, "preprocessor_config.json": {"size": 32}})
    for index in range(shards):
        name = f"model-{index + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        save_file(dict(list(tensors.items())[index::shards]), folder / name)
    return folder


def fused(prepared, folder, sample=None, convert=False):
    """The fused graph's operators, and the lowest cosine of its outputs to the stored graph's."""
    spec, model = prepared.spec, onnxfile.load(prepared.folder / "model.onnx")
    assert fusion.applies(model)
    fusion.fuse(model)
    weights.save(fp16.convert(model, "m") if convert else model, folder / "model.onnx")
    if sample is None:
        rows = next(samples.made_up(spec, 3))
        sample = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}
    expected, found = runner(prepared).run(sample, []), OnnxRunner(spec, folder, Device()).run(sample, [])
    lowest = min(cosine(*rows) for name in expected for rows in zip(expected[name], found[name], strict=True))
    return Counter(node.op_type for node in model.graph.node), lowest
