"""Memory over 100,000 jobs whose records expire quickly, and the size of a record."""

import os
import time

import psutil
import redis
from rig import row
from tensors import PAIR

from inferq import Client


def soak(rig):
    rig.model("light"), rig.model("tiny")
    usual, server = rig.stack.settings, redis.Redis.from_url(rig.stack.settings.redis_url)
    server.flushall()
    rig.stack.settings = usual.model_copy(update={"record_seconds": 3})
    rig.hire()
    marks = {}
    with Client(rig.stack.settings) as q:
        for done in range(1000, 100_001, 1000):
            jobs = [*q.embed_many(rig.urls(180), "light"), *q.infer_many("tiny", [PAIR] * 780)]
            jobs += [q.infer("tiny", PAIR) for _ in range(20)] + q.embed_many(rig.urls(20, "dead"), "light")
            assert sum(job.wait().state == "succeeded" for job in q.as_completed(jobs)) == 980
            if done in (10_000, 100_000):
                time.sleep(6)
                memory = server.info("memory")
                marks[done] = {
                    "a worker": rig.worker_processes()[0].memory_info().rss,
                    "the client": psutil.Process(os.getpid()).memory_info().rss,
                    # Lua's garbage comes and goes by megabytes, which is more than all else that is left.
                    "Redis": memory["used_memory"] - memory.get("used_memory_vm_eval", 0),
                }
    rig.stack.settings = usual
    rig.hire()
    for name, late in marks[100_000].items():
        yield row(
            f"Memory of {name} after 100,000 jobs", late / 1e6, "MB", "10,000 jobs", marks[10_000][name] / 1e6, "≤ 1.1"
        )


def records(rig):
    rig.model("light"), rig.model("tiny")
    server, count = redis.Redis.from_url(rig.stack.settings.redis_url), 3000

    def used():
        time.sleep(1)
        return server.info("memory")["used_memory_dataset"]

    for name, submit in {
        "an `embed` job (URL, 384 values)": lambda: rig.q.embed_many(rig.urls(count), "light"),
        "an `infer` job (2 × 16 floats)": lambda: rig.q.infer_many("tiny", [PAIR] * count),
    }.items():
        rig.dismiss()
        before, jobs = used(), submit()
        queued = used()
        rig.hire()
        list(rig.q.as_completed(jobs))
        yield row(f"Redis memory for {name}, queued", (queued - before) / count, "bytes")
        yield row(f"Redis memory for {name}, finished", (used() - before) / count, "bytes")
