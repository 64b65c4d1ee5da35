"""Mixed jobs and a bulk run, through kills and through faults that leave processes alive.

`make chaos` runs it at full length.
"""

import contextlib
import functools
import io
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from inferq import InferqError
from tests.support.checks import assert_run_right
from tests.support.graphs import light_embedding
from tests.support.origin import Origin
from tests.support.pictures import cosine, picture
from tests.support.processes import limit_files, processes_of, until, workers_of
from tests.support.stacks import read_object, redis_of

pytestmark = pytest.mark.slow

KINDS = {"url": 29, "bytes": 15, "keyed": 10, "staged": 1, "on disk": 1, "infer": 38, "large": 1, "bad": 5}
FAULTS = ["worker", "redis-server", "full disk", "store outage", "worker", "minio", "origin outage", "frozen worker"]
PICTURES = 3001


def image_of(kind, n):
    """A download that goes `on disk` is uncompressed, so that any lost byte would change it."""
    return picture(n % 7, (700, 600), "TIFF") if kind == "on disk" else picture(n % PICTURES)


expected = functools.cache(light_embedding)


def submit(q, url, kind, n):
    key = {"idempotency_key": f"chaos {n}"}
    if kind in ("infer", "large"):
        a = np.full((256 if kind == "large" else 1, 16), n, np.float32)
        return q.infer("add-sub", {"a": a, "b": a / 2}, **key)
    data = image_of(kind, n)
    image = {"bytes": data, "staged": data + bytes(300_000), "bad": b"junk"}.get(kind, f"{url}?{n}")
    return q.embed(image, "light", key=f"chaos {n}" if kind == "keyed" else None, reuse=False, **key)


def check(stack, job, kind, n):
    status = job.wait(600)
    if kind == "bad":
        assert status.error.code == "bad_image"
    elif kind in ("infer", "large"):
        assert (job.result()["sum"] == 1.5 * n).all()
    else:
        assert cosine(job.result(), expected(image_of(kind, n))) > 0.999
        np.testing.assert_allclose(np.load(io.BytesIO(read_object(stack, status.uri))), job.result(), atol=1e-4)
    return status.attempts


class Surroundings:
    """A store and an origin that fail some requests at all times, and the faults that come on top of that."""

    def __init__(self, stack, seed, longest):
        self._home, self._rng, self._longest = stack.settings.home, random.Random(seed), longest
        self._down_until, self._asked = Counter(), Counter()
        self.lasting = []

    def _fails(self, what, share):
        return time.monotonic() < self._down_until[what] or self._rng.random() < share

    def store(self, request):
        if not self._fails("store outage", 0.01):
            return request.forward()
        way = self._rng.randrange(4)
        if way < 2:
            return request.refuse(*[(503, "SlowDown"), (400, "RequestTimeout")][way])
        if way == 2:  # It is done, but the answer is cut short.
            status, headers, body = request.ask()
            request.reply(status, headers, body[: len(body) // 2]) if body else None
        return request.hang_up()

    def origin(self, request, kinds=None):
        """A job's download gets three tries, so only the first two ever fail. A run's rows must outlast anything."""
        n = int(request.path.partition("?")[2])
        data = image_of(kinds[n] if kinds else "url", n)
        self._asked[request.path] += 1
        if not (
            self._asked[request.path] < 3 and self._rng.random() < 0.05 if kinds else self._fails("origin outage", 0.05)
        ):
            return request.reply(data)
        request.close_connection = True
        return (
            request.reply(status=503)
            if self._rng.random() < 0.5
            else request.reply(data[:99], Content_Length=len(data))
        )

    def strike(self, fault):
        seconds = self._rng.uniform(self._longest / 4, self._longest)
        if fault.endswith("outage"):
            self._down_until[fault] = time.monotonic() + seconds
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            if fault in ("redis-server", "minio"):
                until(lambda: [each for each in processes_of(self._home) if each.name() == fault], 60, 0.1)[0].kill()
                return
            worker = self._rng.choice(until(lambda: workers_of(self._home), 60, 0.1))
            if fault == "full disk":
                limit_files(worker.pid, len(image_of("on disk", 0)) - 10)
                self._later(seconds, lambda: limit_files(worker.pid, None))
            elif fault == "frozen worker":
                worker.suspend()
                self._later(seconds, worker.resume)
            else:
                worker.kill()

    def _later(self, seconds, mend):
        def run():
            with contextlib.suppress(psutil.NoSuchProcess):
                mend()

        self.lasting.append(threading.Timer(seconds, run))
        self.lasting[-1].start()


def until_accepted(call):
    while True:
        try:
            return call()
        except InferqError as error:
            assert error.code == "unavailable"


def test_nothing_is_lost_stuck_or_wrong(q, hire, origin, store, stack, listed, tmp_path, request):
    count, rows, strikes, seed = (request.config.getoption(f"chaos_{n}") for n in ("jobs", "rows", "faults", "seed"))
    rng, started = random.Random(seed), time.monotonic()
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=count)
    faults = (FAULTS * strikes)[:strikes]
    rng.shuffle(faults)
    around = Surroundings(stack, seed, longest=min(20, max(3, count / 5000)))
    store.answer = around.store
    url = origin.add("/job", lambda each: around.origin(each, kinds))
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/cache").touch()
    for home in (stack.settings.home, stack.settings.home, tmp_path / "broken"):
        hire(home=home, s3_endpoint=store.url, stderr=subprocess.DEVNULL)

    jobs = []
    with Origin("127.0.0.2") as catalogue, ThreadPoolExecutor(9) as threads:
        row = catalogue.add("/row", around.origin)
        run = q.bulk(listed(f"{row}?{n}" for n in range(rows)), tmp_path / "out", "light")
        following = threads.submit(run.wait, 3000)
        for fault, share in zip(faults, np.array_split(np.arange(count), strikes), strict=True):
            calls = [functools.partial(submit, q, url, kinds[n], n) for n in share.tolist()]
            futures = [threads.submit(until_accepted, call) for call in calls]
            futures[rng.randrange(len(futures))].result()
            around.strike(fault)
            jobs += [future.result() for future in futures]
            time.sleep(rng.uniform(0, 2.5))
        for timer in around.lasting:
            timer.join()
        stack.services.wait_until_ready()
        attempts = Counter(check(stack, job, kinds[n], n) for n, job in enumerate(jobs))
        assert following.result().failed == 0
    assert_run_right(tmp_path / "out", [n % PICTURES for n in range(rows)])
    assert len(q.jobs(limit=2 * count)) == count
    until(lambda: not redis_of(stack).exists("inferq:open", "inferq:leases", "inferq:deferred", "inferq:needs"), 60)
    print(f"\n{count} jobs and {rows} rows in {time.monotonic() - started:.0f} s, through {dict(Counter(faults))}.")
    print(f"Jobs by attempts: {dict(sorted(attempts.items()))}")
