"""dinov2-small with the default settings on the machine's GPUs, beside DALI feeding a compiled PyTorch model."""

import statistics

import numpy as np
from fidelity import lowest_cosine
from images import SCALE
from rig import row, timed

from inferq import load_run
from inferq_worker.host import gpus

MODEL = "dinov2-small"


def compare(rig, kind, what, count, batch, target):
    """inferq downloads and stores, and DALI reads local files and keeps its vectors in memory."""
    theirs, ours = rig.folder / "dali.npy", rig.out(local=True)
    rig.embed(rig.files(count // 4, kind), MODEL, ours)
    rates = rig.medians(
        ours=lambda: rig.embed(rig.listed(rig.urls(count, kind)), MODEL),
        dali=lambda: rig.peer("dali", rig.files(count, kind), batch, theirs),
    )
    yield row(f"Bulk on the GPU, {what}, URLs to MinIO", rates["ours"], "images/s", "DALI", rates["dali"], target)
    cosines = [lowest_cosine(rig, vectors, kind) for vectors in (load_run(ours)[0], np.load(theirs))]
    yield row(f"Their lowest cosine, {what}", cosines[0], "", "DALI", cosines[1], "≥ 0.999")


def gpu(rig):
    if not gpus.visible():
        return
    rig.hire(cpu=False)
    yield from compare(rig, "photos", "photos", 10_000 * SCALE, 256, "≥ 0.66")
    yield from compare(rig, "large", "12-megapixel JPEGs", 1000 * SCALE, 32, "≥ 0.67")
    trip = statistics.median(timed(lambda u=url: rig.q.embed(u, MODEL).result()) for url in rig.urls(60))
    yield row("One `embed` on the GPU, round trip", trip * 1000, "ms")
    rig.hire()
