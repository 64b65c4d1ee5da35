"""dinov2-small on the machine's GPUs, beside Daft on the same and a loop that does nothing but run the model."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from images import SCALE
from rig import row, timed

from inferq_models.runtime.ort import ort
from inferq_worker.host import gpus

CUDA = "CUDAExecutionProvider"
BATCH = 64


def bare_loop(path):
    """Two runs at a time on the first GPU, with TF32 off as in inferq."""
    ort.preload_dlls()
    session = ort.InferenceSession(path, providers=[(CUDA, {"use_tf32": "0"})])
    feeds = [{"pixels": np.random.default_rng(0).integers(0, 256, (BATCH, 224, 224, 3), np.uint8)}] * 60
    with ThreadPoolExecutor(2) as pool:
        seconds = [timed(lambda: list(pool.map(session.run, [None] * len(feeds), feeds))) for _ in range(2)]
    return BATCH * len(feeds) / seconds[-1]


def gpu(rig):
    if not gpus.visible():
        return
    rig.hire(cpu=False)
    for model, count in (("dinov2-small", 2500 * SCALE), ("dinov2-small-fp16", 5000 * SCALE)):
        path = rig.model(model)
        rig.embed(rig.listed(rig.urls(count // 8)), model)
        rates = rig.medians(
            ours=lambda m=model, n=count: rig.embed(rig.listed(rig.urls(n)), m),
            bare=lambda p=path: bare_loop(p),
            daft=lambda p=path: rig.peer("daft", p, rig.listed(rig.urls(1500 * SCALE)), BATCH, PEER_PROVIDER=CUDA),
        )
        work = f"Bulk on the GPU, {model}, URLs to MinIO"
        yield row(work, rates["ours"], "images/s", "Daft", rates["daft"])
        yield row(work, rates["ours"], "images/s", "bare ONNX Runtime loop", rates["bare"])
        trip = statistics.median(timed(lambda u=url, m=model: rig.q.embed(u, m).result()) for url in rig.urls(60))
        yield row(f"One `embed` on the GPU, {model}, round trip", trip * 1000, "ms")
    rig.hire()
