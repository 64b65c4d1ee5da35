"""fastembed: local files to one array. Arguments: the ONNX file, a folder, the batch size. Prints images/s."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from fastembed import ImageEmbedding
from fastembed.image.onnx_embedding import OnnxImageEmbedding
from peer_model import CORES, MEAN, STD, Model


def fit_layout(self, inputs, **_):
    """inferq's dinov2 graph takes uint8 pixels, channels last."""
    if self.model.get_inputs()[0].type != "tensor(uint8)":
        return inputs
    return {name: array.transpose(0, 2, 3, 1).astype(np.uint8) for name, array in inputs.items()}


OnnxImageEmbedding._preprocess_onnx_input = fit_layout

if __name__ == "__main__":
    path, files, batch = Path(sys.argv[1]), sorted(Path(sys.argv[2]).iterdir()), int(sys.argv[3])
    floats = Model(path).input.type != "tensor(uint8)"
    preprocess = {"do_resize": True, "size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224}
    preprocess |= {"do_rescale": floats, "do_normalize": floats, "image_mean": MEAN.tolist(), "image_std": STD.tolist()}
    with tempfile.TemporaryDirectory() as folder:
        for file in path.parent.glob("model.onnx*"):
            Path(folder, file.name).write_bytes(file.read_bytes())
        Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocess))
        # It takes only names from its own list; the files are ours all the same.
        model = ImageEmbedding(
            "Qdrant/clip-ViT-B-32-vision", folder, specific_model_path=folder, lazy_load=True, local_files_only=True
        )
        times = [time.perf_counter() for _ in model.embed(files, batch_size=batch, parallel=CORES)]
    # Each process's first batch includes its start, so the clock starts after those.
    skipped = CORES * batch
    print((len(times) - skipped) / (times[-1] - times[skipped - 1]))
