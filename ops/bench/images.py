"""Images a second, beside Daft, fastembed, textbook Celery and a bare ONNX Runtime loop."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import simplejpeg
from fidelity import lowest_cosine
from rig import INFERQ, row, timed

from inferq import load_run
from inferq.host.limits import usable_cores
from inferq_models.images.feed import feed
from inferq_models.images.pixels import to_pixels as decoded
from inferq_models.runtime.backend import Device
from inferq_models.runtime.ort import ort
from inferq_models.runtime.runner import OnnxRunner

SCALE = max(1, usable_cores() // 2)


def urls(rig):
    light = rig.model("light")
    rig.embed(rig.listed(rig.urls(500)), "light")
    rates = rig.medians(
        ours=lambda: rig.embed(rig.listed(rig.urls(12_000 * SCALE)), "light"),
        daft=lambda: rig.peer("daft", light, rig.listed(rig.urls(2400 * SCALE)), 64),
    )
    yield row("Bulk, light model, URLs to MinIO", rates["ours"], "images/s", "Daft", rates["daft"], "≥ 2.3")


def stages(rig):
    """Where the CPU goes in the first benchmark, beside decoding alone."""
    photos = [path.read_bytes() for path in (rig.folder / "photos").iterdir()]
    photos = [data for data in photos if simplejpeg.is_jpeg(data)]
    floor = min(timed(lambda: [simplejpeg.decode_jpeg(data).shape for data in photos]) for _ in range(3)) / len(photos)
    rig.embed(rig.listed(rig.urls(500)), "light")

    def used():
        seconds = {}
        for process in psutil.Process().children(recursive=True):
            if process.pid in {worker.pid for worker in rig.q.workers()}:
                for thread in process.threads():
                    with open(f"/proc/{process.pid}/task/{thread.id}/comm") as file:  # noqa: PTH123
                        name = file.read().strip()
                    name = "decoding and the model" if name in ("decode", "model") else "downloads and all else"
                    seconds[f"worker: {name}"] = (
                        seconds.get(f"worker: {name}", 0) + thread.user_time + thread.system_time
                    )
            else:
                name = "the origin" if "origin.py" in " ".join(process.cmdline()) else "Redis and MinIO"
                seconds[name] = seconds.get(name, 0) + sum(process.cpu_times()[:2])
        return seconds | {"the command, with its start": sum(os.times()[2:4])}

    count, before = 12_000 * SCALE, used()
    rig.embed(rig.listed(rig.urls(count)), "light")
    for name, seconds in sorted(used().items(), reverse=True):
        yield row(f"CPU per photo, {name}", (seconds - before.get(name, 0)) / count * 1000, "ms")
    yield row("Alone: JPEG decoding", floor * 1000, "ms")
    spec, folder = rig.q.models.get("light"), rig.model("light").parent
    runner, pixels = OnnxRunner(spec, folder, Device()), []
    resized = timed(
        lambda: pixels.extend(decoded(each, spec.image.preprocess, max_pixels=10**9, name="") for each in photos)
    )
    yield row("Alone: decoding, resizing and cropping", resized / len(photos) * 1000, "ms")
    model = timed(lambda: [runner.run(feed(spec, each), []) for each in pixels])
    yield row("Alone: normalising and the light model", model / len(photos) * 1000, "ms")


def folder(rig):
    light = rig.model("light")
    rates = rig.medians(
        ours=lambda: rig.embed(rig.files(12_000 * SCALE), "light", rig.out(local=True)),
        fastembed=lambda: rig.peer("fastembed", light, rig.files(2400 * SCALE), 16),
    )
    yield row("Bulk, light model, local folder", rates["ours"], "images/s", "fastembed", rates["fastembed"], "≥ 2")


def best_peer(rates):
    return max(
        ((name, rate) for name, rate in rates.items() if name[0].isupper() or name == "fastembed"), key=lambda e: e[1]
    )


def large(rig):
    light, count = rig.model("light"), 240 * SCALE
    rates = rig.medians(
        ours=lambda: rig.embed(rig.files(2 * count, "large"), "light", rig.out(local=True)),
        Daft=lambda: rig.peer("daft", light, rig.listed(rig.urls(count, "large")), 8),
        fastembed=lambda: rig.peer("fastembed", light, rig.files(count, "large"), 8),
    )
    yield row("Bulk, light model, 12-megapixel JPEGs", rates["ours"], "images/s", *best_peer(rates), "≥ 3")
    files = [path.read_bytes() for path in (rig.folder / "large").iterdir()]
    # At an eighth of the size, in grey, nothing is left of decoding but reading the Huffman codes.
    floor = timed(lambda: [simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1) for data in files])
    work = f"CPU per 12-megapixel JPEG of {sum(map(len, files)) / len(files) / 1e6:.1f} MB, all told"
    yield row(work, usable_cores() / rates["ours"] * 1000, "ms", "Huffman decoding alone", floor / len(files) * 1000)


def jobs(rig):
    light, q, count = rig.model("light"), rig.q, 2000 * SCALE

    def rate(submit):
        some = rig.urls(count)
        started = time.perf_counter()
        submitted = submit(some)
        for job in q.as_completed(submitted):
            job.result()
        seconds = time.perf_counter() - started
        assert not any(job.status().reused for job in submitted[::20])
        return count / seconds

    q.embed(rig.urls(1)[0], "light").result()
    rates = rig.medians(
        single=lambda: rate(lambda some: [q.embed(url, "light") for url in some]),
        unstored=lambda: rate(lambda some: [q.embed(url, "light", store=False) for url in some]),
        many=lambda: rate(lambda some: q.embed_many(some, "light")),
        celery=lambda: rig.peer("celery", "embed", light, rig.listed(rig.urls(count // 3))),
    )
    for name, call in (("single", "`embed`"), ("many", "`embed_many`")):
        work = f"One job and one `.npy` per image, by {call}"
        yield row(work, rates[name], "images/s", "textbook Celery", rates["celery"], "≥ 2.5")
    work = "One job per image, by `embed` with `store=False`"
    yield row(work, rates["unstored"], "images/s", "textbook Celery", rates["celery"], "≥ 4")


def bare_loop(path, count):
    """The better of one run on all cores, and one run on each."""
    tensor, rates = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8), []
    for threads, runs in ((usable_cores(), 1), (1, usable_cores())):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feeds = [{session.get_inputs()[0].name: tensor}] * count
        with ThreadPoolExecutor(runs) as pool:
            list(pool.map(session.run, [None] * runs, feeds))
            started = time.perf_counter()
            list(pool.map(session.run, [None] * count, feeds))
            rates.append(count / (time.perf_counter() - started))
    return max(rates)


def dinov2(rig):
    path, count = rig.model("dinov2-small"), 100 * SCALE
    rig.hire()
    rig.embed(rig.listed(rig.urls(2 * count)), "dinov2-small")
    peak = max(peak_memory(process) for process in rig.worker_processes())
    exact, reduced, out = "dinov2-small-fp32", "dinov2-small-int8", rig.out(local=True)
    for model in (exact, reduced):
        rig.embed(rig.listed(rig.urls(20)), model)
    rig.embed(rig.files(300), "dinov2-small", out)
    default = f"dinov2-small by default ({' and '.join(rig.last_run['precisions'])})"
    rates = rig.medians(
        default=lambda: rig.embed(rig.listed(rig.urls(6 * count)), "dinov2-small"),
        fp32=lambda: rig.embed(rig.listed(rig.urls(4 * count)), exact),
        bare=lambda: bare_loop(path, 2 * count),
        reduced=lambda: rig.embed(rig.listed(rig.urls(6 * count)), reduced),
        Daft=lambda: rig.peer("daft", path, rig.listed(rig.urls(2 * count)), 10),
        fastembed=lambda: rig.peer("fastembed", path, rig.files(count + 20), 1),
        Celery=lambda: rig.peer("celery", "embed", path, rig.listed(rig.urls(count))),
    )
    yield row(default, rates["default"], "images/s", *best_peer(rates), "≥ 1.7")
    yield row("Its lowest cosine", lowest_cosine(rig, load_run(out)[0]), "", target="≥ 0.999")
    yield row("dinov2-small fp32", rates["fp32"], "images/s", *best_peer(rates), "≥ 1")
    yield row("dinov2-small fp32", rates["fp32"], "images/s", "bare ONNX Runtime loop on CPU", rates["bare"], "≥ 0.95")
    name, theirs = best_peer(rates)
    yield row(reduced, rates["reduced"], "images/s", f"{name}, fp32", theirs, "≥ 2.7")
    yield row(reduced, rates["reduced"], "images/s", "inferq, fp32", rates["fp32"], "≥ 2.7")
    yield row("Peak memory of a worker with dinov2-small, in a bulk run", peak / 1e6, "MB", target="< 700 MB")


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as file:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM"))


def scaling(rig):
    rig.model("dinov2-small")
    rig.dismiss()

    def rate(count):
        cores = sorted(os.sched_getaffinity(0))[:count]
        command = (INFERQ, "worker", "--cpu")
        workers = [
            rig.spawn("/usr/bin/env", "taskset", "-c", core, *command, env=rig.env, stderr=subprocess.DEVNULL)
            for core in cores
        ]
        while len(rig.q.workers()) < count:
            time.sleep(0.1)
        while not all(worker.models for worker in rig.q.workers()):
            for job in rig.q.embed_many(rig.urls(24), "dinov2-small"):
                job.result()
        try:
            return rig.embed(rig.listed(rig.urls(240 * count)), "dinov2-small")
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()

    rates = rig.medians(two=lambda: rate(2), one=lambda: rate(1))
    rig.hire()
    yield row(
        "dinov2-small, two workers held to one core each",
        rates["two"],
        "images/s",
        "one worker",
        rates["one"],
        "≥ 1.85",
    )


def cold_start(rig):
    env = {name: value for name, value in os.environ.items() if not name.startswith("INFERQ_")}
    env["INFERQ_HOME"] = str(rig.folder / "cold")

    def embed():
        # New bytes each time, or the stored embedding would be reused.
        (photo := rig.folder / "one.jpg").write_bytes((rig.folder / "photos/0000.jpg").read_bytes() + os.urandom(8))
        subprocess.run([INFERQ, "embed", photo, "-o", rig.folder / "x.npy"], env=env, check=True, capture_output=True)

    embed()
    seconds = rig.medians(
        embed=lambda: timed(embed), help=lambda: timed(lambda: subprocess.run([INFERQ, "--help"], capture_output=True))
    )
    yield row("`inferq embed one.jpg -o x.npy` from a stopped stack", seconds["embed"], "s", target="< 5 s")
    yield row("`inferq --help`", seconds["help"], "s")
