"""Redis and S3 that fail, producers that die, and messages that make no sense."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferq import Client, InferqError, load_run
from tests.support.checks import assert_right
from tests.support.pictures import picture
from tests.support.processes import processes_of, until
from tests.support.stacks import bucket_keys, redis_of

pytestmark = pytest.mark.slow

OUTAGE_SECONDS = int(os.environ.get("S3_OUTAGE_SECONDS", 12))


def service(stack, name):
    (process,) = [each for each in processes_of(stack.settings.home) if each.name() == name]
    return process


@pytest.fixture
def daemon(stack):
    """While this is suspended, nothing that is killed comes back."""
    (process,) = processes_of(stack.settings.home, "stack/daemon.py")
    yield process
    process.resume()


def test_workers_and_waiting_clients_outlast_a_redis_restart(q, hire, origin, stack, daemon):
    hire()
    (before,) = q.workers()
    origin.open.clear()
    jobs = q.embed_many(map(origin.url, range(40)), "light", reuse=False)
    until(lambda: len(origin.requests) == 40)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(assert_right, jobs, range(40))
        daemon.suspend()
        service(stack, "redis-server").kill()
        origin.open.set()
        with pytest.raises(InferqError) as caught:
            q.embed(origin.url(1), "light")
        assert caught.value.code == "unavailable"
        daemon.resume()
        waiting.result()
    assert_right([q.embed(picture(1), "light")], [1])
    assert len(origin.requests) == 40
    until(lambda: [worker.pid for worker in q.workers()] == [before.pid])


def test_dropped_connections_lose_and_double_nothing(q, hire, origin, stack):
    hire()
    jobs, server = [], redis_of(stack)

    def submit():
        jobs.extend(q.embed(origin.url(seed), "light", reuse=False) for seed in range(300))

    with ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(submit)
        while not submitting.done():
            server.client_kill_filter(_type="normal")
            server.client_kill_filter(_type="pubsub")
            time.sleep(0.1)
        submitting.result()
    assert_right(jobs, range(300))
    assert len(q.jobs(limit=1000)) == 300


def test_a_full_redis_refuses_submits_and_still_drains(q, hire, origin, stack):
    server, jobs = redis_of(stack), []
    limit = server.config_get("maxmemory")["maxmemory"]
    server.config_set("maxmemory", int(server.info("memory")["used_memory"] / 0.8) + 1_000_000)
    try:
        with pytest.raises(InferqError, match=r"unfinished jobs and 0 records.*Add workers") as caught:
            for start in range(0, 100_000, 100):
                jobs += q.embed_many([origin.url(n % 50) for n in range(start, start + 100)], "light")
        assert (caught.value.code, len(q.jobs("queued", 100_000))) == ("queue_full", len(jobs))
        server.config_set("maxmemory", server.info("memory")["used_memory"] // 2)
        hire()
        assert_right(jobs[::25], [n % 50 for n in range(0, len(jobs), 25)])
        assert {job.wait(60).state for job in jobs} == {"succeeded"}
        with pytest.raises(InferqError, match="INFERQ_RECORD_SECONDS"):
            q.embed(origin.url(1), "light")
    finally:
        server.config_set("maxmemory", limit)
    assert_right([q.embed(origin.url(1), "light")], [1])


def test_the_queue_has_a_limit_in_jobs(q, stack):
    with Client(stack.settings, max_queued_jobs=3) as limited:
        limited.embed_many([b"a", b"b", b"c"], "light")
        with pytest.raises(InferqError, match="holds 3 unfinished jobs") as caught:
            limited.embed(b"d", "light")
    assert caught.value.code == "queue_full"


def test_a_producer_killed_in_mid_submit_leaves_no_job_queued_for_ever(q, hire, stack):
    pair = {"a": [[1] * 16], "b": [[2] * 16]}
    program = f"import inferq, itertools; inferq.Client().infer_many('add-sub', itertools.repeat({pair}))"
    server = redis_of(stack)
    for count in (300, 1500, 3000):
        producer = subprocess.Popen([sys.executable, "-c", program], env=os.environ | stack.variables)
        until(lambda count=count: server.zcard("inferq:open") > count, every=0.001)
        producer.kill()
        producer.wait()
    hire()
    until(lambda: not server.exists("inferq:open"), 90)
    records = server.mget(server.keys("celery-task-meta-*"))
    assert len(records) > 3000
    assert {json.loads(record)["status"] for record in records} == {"SUCCESS"}


def test_a_job_left_by_a_killed_command_goes_to_the_default_pool(q, hire, stack):
    with Client(stack.settings, pool="command-0123") as killed:
        job = killed.embed(picture(1), "light")
    hire()
    assert_right([q.job(job.id)], [1])


def test_jobs_and_runs_wait_while_s3_is_down(q, hire, origin, stack, daemon, tmp_path):
    q.models.get("light")
    (tmp_path / "urls.txt").write_text("\n".join(map(origin.url, range(300))))
    origin.open.clear()
    run = q.bulk(tmp_path / "urls.txt", tmp_path / "out", "light")
    hire(job_seconds=10)
    until(lambda: origin.requests)
    daemon.suspend()
    service(stack, "minio").kill()
    origin.open.set()
    jobs = q.embed_many(map(origin.url, range(30)), "light", keys=map(str, range(30)), reuse=False)
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(run.wait, OUTAGE_SECONDS + 90)
        time.sleep(OUTAGE_SECONDS)
        assert not any(job.status().done for job in jobs)
        daemon.resume()
        following.result()
    assert_right(jobs, range(30))
    assert len(load_run(tmp_path / "out")[0]) == 300


def test_a_cancelled_job_never_runs_even_after_restarts(q, hire, origin, stack):
    doomed, kept = q.embed_many([origin.url(1), origin.url(2)], "light")
    assert doomed.cancel()
    service(stack, "redis-server").send_signal(signal.SIGKILL)
    hire()
    assert_right([kept], [2])
    assert (q.job(doomed.id).status().state, origin.requests) == ("cancelled", ["/pictures/2.png"])


def test_a_repeated_submit_gets_the_same_job(q, hire, origin, stack):
    def submit(_):
        with Client(stack.settings) as client:
            return client.embed(origin.url(1), "light", key="k", idempotency_key="order 17").id

    with ThreadPoolExecutor(8) as threads:
        (job_id,) = set(threads.map(submit, range(8)))
    hire()
    assert_right([q.job(job_id)], [1])
    assert (submit(0), len(q.jobs()), len(origin.requests)) == (job_id, 1, 1)
    with pytest.raises(InferqError, match="another request") as caught:
        q.embed(origin.url(2), "light", idempotency_key="order 17")
    assert caught.value.code == "conflict"


def test_messages_that_cannot_be_read_fail_clearly_and_the_worker_carries_on(q, hire, stack):
    server = redis_of(stack)
    damages = {
        lambda text: text.replace(b'"inferq_format":1', b'"inferq_format":"one"'): "no valid format",
        lambda text: text[:-40]: "malformed",
        lambda text: text.replace(b'"body":"', b'"body":"AAAA'): "malformed",
        lambda text: text.replace(b'"properties"', b'"other"'): "malformed",
    }
    jobs = []
    for damage in damages:
        jobs.append(q.embed(picture(1), "light"))
        server.lset("inferq.default", 0, damage(server.lindex("inferq.default", 0)))
    server.lpush("inferq.default", b"\xff\0garbage", b"[]", b'{"headers": {"task": "other.app"}}', b"")
    last = q.embed(picture(2), "light")
    hire()
    (before,) = q.workers()
    for job, words in zip(jobs, damages.values(), strict=True):
        error = job.wait(30).error
        assert (error.code, words in error.message) == ("bad_input", True)
    assert_right([last], [2])
    until(lambda: not server.exists("inferq.default", "inferq:leases"))
    assert [worker.pid for worker in q.workers()] == [before.pid]


def test_failed_jobs_are_listed_and_retried(q, hire, cli, origin):
    hire()
    late, fine = q.embed_many([origin.base + "/late.png?sig=hunter2", origin.url(1)], "light")
    staged = q.embed(bytes(300_000), "light")
    assert [job.wait(30).state for job in (late, fine, staged)] == ["failed", "succeeded", "failed"]
    listed = cli("jobs", "list", "--state", "failed", "--json").stdout
    assert ({each["id"] for each in json.loads(listed)}, "hunter2" in listed) == ({late.id, staged.id}, False)
    assert "only a job that failed" in cli("jobs", "retry", fine.id, status=1).stderr
    origin.add("/late.png", picture(7))
    retried = {each["retry_of"]: each["id"] for each in json.loads(cli("jobs", "retry", "--failed", "--json").stdout)}
    assert_right([q.job(retried[late.id])], [7])
    assert origin.requests[-1].endswith("?sig=hunter2")
    assert q.job(retried[staged.id]).wait(30).error.code == "bad_image"


def test_nothing_outlives_its_use(q, hire, origin, stack, tmp_path):
    server, before = redis_of(stack), bucket_keys(stack, "staging/")
    with Client(stack.settings, record_seconds=2) as brief:
        queued = brief.embed(bytes(300_000), "light")
        (cancelled := brief.embed(origin.url(1), "light")).cancel()
        until(lambda: not server.exists(f"celery-task-meta-{cancelled.id}"))
        assert queued.status().state == "queued"
        worker = hire(record_seconds=2)
        jobs = [queued, *brief.embed_many([*map(origin.url, range(50)), origin.base], "light")]
        jobs += [brief.embed(picture(n), "light", idempotency_key=str(n)) for n in range(20)]
        jobs.append(brief.infer("add-sub", {name: [[0.5] * 16] * 256 for name in "ab"}))
        assert len(list(brief.as_completed(jobs, 60))) == len(jobs)
        until(lambda: len(server.pubsub_channels("inferq:*")) == 1)
        (tmp_path / "a.png").write_bytes(picture(1))
        brief.bulk(tmp_path / "a.png", tmp_path / "out", "light").wait(60)
    until(lambda: not server.exists("inferq:staged", "inferq:runs"), 30, 0.2)
    assert bucket_keys(stack, "staging/") == before
    worker.terminate()
    worker.wait(30)
    assert server.pubsub_channels() == []

    def lasting():
        return {key for key in server.scan_iter() if server.ttl(key) == -1 and not key.startswith(b"_kombu.binding")}

    assert lasting() == {b"inferq:catalog"}
