"""Sharing a pool among models, and what many workers cost Redis and S3."""

import base64
import hmac
import json
import re
import time
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import psutil
import redis
from rig import row, timed
from tensors import PAIR

BACKLOG = 10_000
MODELS = 50
WORKERS = 64
ROW = {"x": np.ones((1, 16), np.float32)}


def deep_models(rig, count):
    """Each multiplies by a matrix 64 times, so a row costs several times as much alone as in a batch."""
    steps = "\n".join(f"h{n + 1} = MatMul(h{n}, square)" for n in range(64))
    text = f"g (float[N,16] x) => (float[N,16] y) {{ h0 = MatMul(x, up)\n{steps}\ny = MatMul(h64, down) }}"
    graph = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 19]>' + text)
    for name, shape in {"up": (16, 1024), "square": (1024, 1024), "down": (1024, 16)}.items():
        weights = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(32)
        graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(graph, path := rig.folder / "deep.onnx")
    names = [f"deep-{n}" for n in range(count)]
    for job in [rig.q.models.upload(name, path) for name in names]:
        job.result()
    return names


def p95_of_quick_jobs(rig, count=60):
    def one():
        time.sleep(np.random.uniform(0, 0.2))
        return timed(lambda: rig.q.embed(rig.urls(1)[0], "light").result())

    return 1000 * rig.percentile([one() for _ in range(count)], 95)


def behind(rig, jobs, what, idle):
    """A quick job's time while `jobs` wait, which are then cancelled."""
    moments = [time.monotonic()]
    jobs[0].wait()
    time.sleep(1)
    moments.append(time.monotonic())
    p95 = p95_of_quick_jobs(rig)
    moments.append(time.monotonic())
    statuses = [job.status() for job in jobs[::20]]  # The backlog could end while all were read.
    spent = np.diff([*moments, time.monotonic()]).round()
    is_waiting = sum(not each.done for each in statuses) > len(statuses) / 10
    assert is_waiting, f"The backlog ended early. Seconds for its first job, the quick jobs and the statuses: {spent}"
    batch = 1000 * np.median([each.timings["model"] * each.batch_size for each in statuses if each.done])
    for job in jobs:
        job.cancel()
    beside = f"3 × idle ({idle:.0f} ms) + one slow batch ({batch:.0f} ms)"
    return row(f"p95 of a quick `embed` behind {what}", p95, "ms", beside, 3 * idle + batch, "≤ 1")


def fairness(rig):
    q = rig.q
    rig.model("light"), rig.model("dinov2-small")
    names = deep_models(rig, MODELS)

    def submit(models, each, inputs=ROW):
        return [job for name in models for job in q.infer_many(name, [inputs] * each)]

    def finish(jobs):
        return [job.result() for job in jobs]

    finish([*submit(names, 64), *q.embed_many(rig.urls(32), "dinov2-small"), *q.embed_many(rig.urls(32), "light")])
    idle = p95_of_quick_jobs(rig)
    yield behind(rig, q.embed_many(rig.urls(BACKLOG), "dinov2-small"), f"{BACKLOG:,} dinov2-small jobs", idle)
    large = {"x": np.ones((32, 16), np.float32)}
    yield behind(rig, submit(names, BACKLOG // MODELS, large), f"{BACKLOG:,} jobs of {MODELS} models", idle)

    def images(counts):
        return timed(lambda: finish([job for name in counts for job in q.embed_many(rig.urls(counts[name]), name)]))

    seconds = rig.medians(
        mixed=lambda: images({"dinov2-small": 200, "light": 1000}),
        apart=lambda: images({"dinov2-small": 200}) + images({"light": 1000}),
        many=lambda: timed(lambda: finish(submit(names, BACKLOG // MODELS))),
        one=lambda: timed(lambda: finish(submit(names[:1] * MODELS, BACKLOG // MODELS))),
    )
    mixed, apart = 1200 / seconds["mixed"], 1200 / seconds["apart"]
    yield row("A slow and a quick model together", mixed, "images/s", "one after the other", apart, "≥ 0.95")
    many, one = BACKLOG / seconds["many"], BACKLOG / seconds["one"]
    yield row(f"{MODELS} models together", many, "jobs/s", "one model", one, "≥ 0.95")
    for name in names:
        q.models.remove(name)


class Meter:
    """What Redis and MinIO have spent so far."""

    def __init__(self, rig):
        self._settings = rig.stack.settings
        self._redis = redis.Redis.from_url(self._settings.redis_url)
        servers = (each for each in psutil.process_iter(["name"]) if each.info["name"] == "minio")
        self._minio = next(each for each in servers if str(rig.folder) in " ".join(each.cmdline()))

    def cpu(self):
        info = self._redis.info("cpu")
        return np.array([info["used_cpu_sys"] + info["used_cpu_user"], sum(self._minio.cpu_times()[:2])])

    def requests(self):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        time.sleep(11)  # MinIO keeps its figures for ten seconds.
        claims = {"iss": "prometheus", "sub": self._settings.aws_access_key_id, "exp": int(time.time()) + 60}
        token = b".".join(encoded(json.dumps(each).encode()) for each in ({"alg": "HS512", "typ": "JWT"}, claims))
        token += b"." + encoded(hmac.digest(self._settings.aws_secret_access_key.encode(), token, "sha512"))
        url = f"{self._settings.s3_endpoint}/minio/v2/metrics/node"
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"Authorization": b"Bearer " + token})
        ) as reply:
            return sum(map(float, re.findall(r"^minio_s3_requests_total\S* (\S+)", reply.read().decode(), re.M)))


def give_way(process):
    """Each worker leads a process session, and Linux's autogroups share the cores by their own nice values."""
    for thread in process.threads():
        psutil.Process(thread.id).nice(19)
    if (group := Path(f"/proc/{process.pid}/autogroup")).exists():
        group.write_text("19")
        time.sleep(0.11)  # It takes ten such changes a second.


def scale(rig):
    """The workers are real processes, and the light model stands in for their GPUs. They give way to all else."""
    rig.model("light"), rig.model("tiny")
    rig.hire(count=WORKERS)
    q, meter = rig.q, Meter(rig)
    for process in rig.worker_processes():
        give_way(process)

    def finish(jobs):
        return len([job.result() for job in jobs])

    def bulk(count):
        return q.bulk(rig.listed(rig.urls(count)), rig.out(), "light").wait().embedded

    before = meter.cpu()
    idle = 1 / timed(lambda: time.sleep(15)) * (meter.cpu() - before)
    yield row(f"Redis's CPU for {WORKERS} idle workers", 100 * idle[0], "% of a core")
    finish(q.embed_many(rig.urls(2000), "light")), finish(q.infer_many("tiny", [PAIR] * 16_000))
    requests = meter.requests()
    for name, work in {
        "one `embed`": lambda: finish([q.embed(url, "light") for url in rig.urls(3000)]),
        "a job of `embed_many`": lambda: finish(q.embed_many(rig.urls(5000), "light")),
        "a job of `infer_many`": lambda: finish(q.infer_many("tiny", [PAIR] * 50_000)),
        "a bulk row": lambda: bulk(32_000),
    }.items():
        before = meter.cpu()
        count = work()
        spent = (meter.cpu() - before) / count * 1e6
        earlier, requests = requests, meter.requests()
        yield row(f"Redis's CPU for {name}", spent[0], "µs")
        yield row(f"MinIO's CPU for {name}", spent[1], "µs")
        yield row(f"S3 requests for {name}", (requests - earlier) / count, "requests")
    rig.hire()


def row_cost(rig):
    """With few workers, since the heartbeats of many would outweigh it."""
    rig.model("light")
    meter, source = Meter(rig), rig.listed(rig.urls(32_000))
    before = meter.cpu()
    count = rig.q.bulk(source, rig.out(), "light").wait().embedded
    for server, spent in zip(("Redis", "MinIO"), meter.cpu() - before, strict=True):
        yield row(f"{server}'s CPU for a bulk row, with few workers", spent / count * 1e6, "µs")
