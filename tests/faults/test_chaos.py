"""Mixed jobs through random kills. `make chaos` runs it at full length."""

import contextlib
import io
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from inferq import InferqError
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.processes import processes_of, workers_of
from tests.support.stacks import read_object

KINDS = {"url": 30, "bytes": 15, "keyed": 10, "staged": 1, "infer": 38, "large": 1, "bad": 5}


def submit(q, origin, kind, n):
    key = {"idempotency_key": f"chaos {n}"}
    if kind in ("infer", "large"):
        a = np.full((256 if kind == "large" else 1, 16), n, np.float32)
        return q.infer("add-sub", {"a": a, "b": a / 2}, **key)
    image = {"bytes": picture(n), "staged": picture(n) + bytes(300_000), "bad": b"junk"}.get(kind, origin.url(n))
    return q.embed(image, "light", key=f"chaos {n}" if kind == "keyed" else None, reuse=False, **key)


def check(stack, job, kind, n):
    status = job.wait(300)
    if kind == "bad":
        assert status.error.code == "bad_image"
    elif kind in ("infer", "large"):
        assert (job.result()["sum"] == 1.5 * n).all()
    else:
        assert cosine(job.result(), light_embedding(picture(n))) > 0.999
        np.testing.assert_allclose(np.load(io.BytesIO(read_object(stack, status.uri))), job.result(), atol=1e-4)
    return status.attempts


def test_every_valid_job_succeeds_through_random_kills(q, hire, origin, stack, request):
    count, kills, seed = (request.config.getoption(f"chaos_{name}") for name in ("jobs", "kills", "seed"))
    rng, home = random.Random(seed), stack.settings.home
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=count)
    victims = (["worker", "redis-server", "worker", "minio"] * kills)[:kills]
    rng.shuffle(victims)
    hire(), hire()
    origin.delay = 0.05

    def submit_until_accepted(n):
        while True:
            try:
                return submit(q, origin, kinds[n], n)
            except InferqError as error:
                assert error.code == "unavailable"

    def kill(victim):
        while not (
            found := workers_of(home) if victim == "worker" else [p for p in processes_of(home) if p.name() == victim]
        ):
            time.sleep(0.1)
        with contextlib.suppress(psutil.NoSuchProcess):
            rng.choice(found).kill()

    jobs = []
    with ThreadPoolExecutor(8) as threads:
        for victim, share in zip(victims, np.array_split(np.arange(count), kills), strict=True):
            futures = [threads.submit(submit_until_accepted, n) for n in share.tolist()]
            futures[rng.randrange(len(futures))].result()
            kill(victim)
            jobs += [future.result() for future in futures]
            time.sleep(rng.uniform(0, 2.5))
    stack.services.wait_until_ready()
    attempts = Counter(check(stack, job, kinds[n], n) for n, job in enumerate(jobs))
    assert len(q.jobs(limit=2 * count)) == count
    print(f"\n{count} jobs, kills {dict(Counter(victims))}, jobs by attempts {dict(sorted(attempts.items()))}")
