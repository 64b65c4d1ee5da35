"""Tensor jobs and uploads, beside bare Celery."""

import statistics
import subprocess
import sys

import numpy as np
import onnx
import redis
from rig import row, timed

PAIR = {"a": np.ones((1, 16), np.float32), "b": np.ones((1, 16), np.float32)}


def many_rate(rig, count=20_000):
    return count / timed(lambda: [job.result() for job in rig.q.infer_many("tiny", [PAIR] * count)])


def tiny(rig):
    rig.model("tiny")
    q = rig.q
    many_rate(rig, 1000)

    def singles():
        return 2000 / timed(
            lambda: [job.result() for job in q.as_completed([q.infer("tiny", PAIR) for _ in range(2000)])]
        )

    found = rig.medians(
        trip=lambda: statistics.median(timed(lambda: q.infer("tiny", PAIR).result()) for _ in range(300)),
        many=lambda: many_rate(rig),
        singles=singles,
        celery=lambda: rig.peer("celery", "noop"),
    )
    rate, trip = found["celery"]
    yield row("One tiny `infer`, round trip", found["trip"] * 1000, "ms", "bare Celery no-op", trip * 1000, "≤ 2")
    yield row("Tiny tensors by `infer_many`", found["many"], "jobs/s", "bare Celery no-op", rate, "≥ 10")
    work = "Tiny tensors by `infer`, one message each"
    yield row(work, found["singles"], "jobs/s", "bare Celery no-op", rate, "≥ 0.95")


def durability(rig):
    """What Redis's fsync before every answer costs."""
    rig.model("light")
    server = redis.Redis.from_url(rig.stack.settings.redis_url)

    def rate(setting):
        server.config_set("appendfsync", setting)
        urls = rig.urls(2000)
        return len(urls) / timed(lambda: [job.result() for job in rig.q.embed_many(urls, "light")])

    rates = rig.medians(never=lambda: rate("no"), always=lambda: rate("always"))
    yield row(
        "`embed_many`, light model, `appendfsync always`",
        rates["always"],
        "images/s",
        "no fsync",
        rates["never"],
        "≥ 0.95",
    )


def upload(rig):
    text = (
        '<ir_version: 9, opset_import: ["": 19]> g (int64[N] index) => (float[N,1000] y) { y = Gather(table, index) }'
    )
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((250_000, 1000), np.float32), "table"))
    onnx.save(model, path := rig.folder / "gigabyte.onnx")
    del model
    program = (
        "import inferq, sys; inferq.Client().models.upload('gigabyte', sys.argv[1]).result();"
        "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    peak = subprocess.run([sys.executable, "-c", program, path], env=rig.env, capture_output=True, check=True).stdout
    path.unlink()
    rig.q.models.remove("gigabyte")
    yield row("Peak memory of a client that uploads a 1 GB model", int(peak) * 1024 / 1e6, "MB", target="< 300 MB")
