"""DALI feeding a compiled PyTorch dinov2-small in fp16, from local files.

Arguments: `FOLDER BATCH OUT.npy`. It prints images/s, and saves the embeddings in the order of the files' names.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from transformers import AutoModel

MEAN, STD = 255 * np.float32([0.485, 0.456, 0.406]), 255 * np.float32([0.229, 0.224, 0.225])
GPU = torch.cuda.is_available()  # Without one, this only shows that the script works.


@pipeline_def(num_threads=max(len(os.sched_getaffinity(0)) - 2, 1), device_id=0 if GPU else None, exec_dynamic=True)
def pictures(files):
    data, _ = fn.readers.file(files=files)
    images = fn.decoders.image(data, device="mixed", hw_decoder_load=0.65) if GPU else fn.decoders.image(data)
    images = fn.resize(images, resize_shorter=256, interp_type=types.INTERP_CUBIC, antialias=True)
    dtype = types.FLOAT16 if GPU else types.FLOAT
    return fn.crop_mirror_normalize(images, crop=(224, 224), mean=MEAN.tolist(), std=STD.tolist(), dtype=dtype)


@torch.inference_mode()
def embed(model, files, batch):
    pipeline = pictures(files, batch_size=batch)
    pipeline.build()
    results = []
    for _ in range(len(files) // batch):
        (pixels,) = pipeline.run()
        results.append(model(pixel_values=torch.from_dlpack(pixels.as_tensor())).pooler_output.float())
        if len(results) == 1:  # The clock starts once the pipeline is full.
            results[0].cpu()
            started = time.perf_counter()
    vectors = torch.cat(results).cpu().numpy()
    return vectors, (len(vectors) - batch) / (time.perf_counter() - started)


if __name__ == "__main__":
    files, batch = sorted(map(str, Path(sys.argv[1]).iterdir())), int(sys.argv[2])
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    if GPU:
        model = torch.compile(model.half().cuda())
    embed(model, files[: 3 * batch], batch)
    vectors, rate = embed(model, files, batch)
    np.save(sys.argv[3], vectors)
    print(rate)
