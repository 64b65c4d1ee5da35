"""Workers that die, freeze, hang and restart."""

import asyncio
import csv
import signal
import time

import psutil
import pytest

from inferq import Client, JobFailed, load_run
from inferq.deployment import Deployment
from inferq.storage.fast import FastStorage
from inferq_worker.work.backlog import Backlog
from inferq_worker.work.delivery import Delivery, Taken
from inferq_worker.work.errors import WorkLost
from inferq_worker.work.health import Health
from tests.support.checks import assert_right
from tests.support.graphs import light_embedding
from tests.support.origin import Origin
from tests.support.pictures import cosine, picture
from tests.support.processes import until
from tests.support.stacks import read_object, redis_of

pytestmark = pytest.mark.slow


def family(supervisor):
    return [psutil.Process(supervisor.pid), *psutil.Process(supervisor.pid).children()]


def send(processes, number):
    for process in processes:
        process.send_signal(number)


async def take_and_vanish(deployment, seconds):
    """Pops a message as a worker does that is killed in the same instant."""
    fields = {"pools": ["default"], "jobs": 1, "shards": True, "worker": '"worker":"ghost"'}
    fields |= {"spare": 1, "costs": {}, "unknown_cost": 1, "turn": 1, "express": 0}
    return await deployment.redis.run("take", lease="ghost/", seconds=seconds, **fields)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_jobs_of_a_lost_host_run_elsewhere_within_20_s_by_default(q, hire, origin, number):
    first = family(hire(lease_seconds=""))
    origin.open.clear()
    jobs = q.embed_many(map(origin.url, range(20)), "light", reuse=False)
    until(lambda: len(origin.requests) == 20)
    second = hire(lease_seconds="")
    lost_at = time.time()
    send(first[::-1] if number == signal.SIGSTOP else first[:1], number)
    until(lambda: len(origin.requests) == 40, 20)
    origin.open.set()
    assert_right(jobs, range(20))
    for status in (job.status() for job in jobs):
        assert (f"-{second.pid}-" in status.worker, status.attempts) == (True, 2)
        assert status.started_at - lost_at < 20


def test_a_kill_at_the_pop_loses_nothing(q, hire, stack):
    job = q.embed(picture(1), "light")
    asyncio.run(take_and_vanish(Deployment(stack.settings), 1))
    assert (redis_of(stack).llen("inferq.default"), job.status().state) == (0, "running")
    hire()
    assert_right([job], [1])


def test_a_frozen_worker_that_wakes_changes_nothing(q, hire, origin, stack):
    frozen = family(hire())
    answers = iter([1, 2])

    def changing(request):
        seed = next(answers)
        origin.open.wait() if seed == 1 else None
        request.reply(picture(seed))

    origin.open.clear()
    job = q.embed(origin.add("/changing", changing), "light", key="frozen")
    until(lambda: origin.requests)
    send(frozen, signal.SIGSTOP)
    origin.open.set()
    other = hire()
    assert_right([job], [2])
    record = redis_of(stack).get(f"celery-task-meta-{job.id}")
    q.embed(picture(3), "light", key="frozen").result(30)
    other.terminate()
    other.wait(30)
    send(frozen, signal.SIGCONT)
    assert_right([q.embed(picture(4), "light")], [4])
    until(lambda: [worker.holding for worker in q.workers()] == [0])
    assert redis_of(stack).get(f"celery-task-meta-{job.id}") == record
    assert cosine(q.embeddings.get("light", "frozen"), light_embedding(picture(3))) > 0.999


@pytest.mark.parametrize("existed", [False, True])
def test_a_freeze_between_the_lease_check_and_the_write_overwrites_nothing(q, stack, existed):
    job, uri = q.embed(picture(1), "light"), f"s3://inferq/fence/{existed}"

    async def main():
        deployment = Deployment(stack.settings, storage=FastStorage(stack.settings, 5))
        await take_and_vanish(deployment, 60)
        holds, checks = deployment.leases.check_lease, []
        if existed:
            await deployment.storage.put(uri, b"older")

        async def frozen_after_the_last_check(*asked):
            checks.append(held := await holds(*asked))
            if len(checks) == 1 + existed:
                await deployment.leases.release_all("ghost", "crash")
                await deployment.storage.put(uri, b"newer")
            return held

        deployment.leases.check_lease = frozen_after_the_last_check
        delivery = Delivery(
            deployment, Backlog(1, print, Health()), Taken("ghost/0", 0, [], "", 0), "", "embed", "light:1", {}
        )
        with pytest.raises(WorkLost):
            await delivery.put(uri, b"stale", work=job.id)

    asyncio.run(main())
    assert read_object(stack, uri) == b"newer"


@pytest.mark.parametrize("action", ["long", "grip"])
def test_a_job_far_longer_than_its_lease_runs_once(q, hire, order, action):
    hire(), hire()
    status = q.embed(order(action), "faulty").wait(120)
    assert (status.state, status.attempts, order.runs()) == ("succeeded", 1, [1])
    assert status.finished_at - status.started_at > 2.5


def test_a_job_that_crashes_its_worker_ends_after_three_tries_and_spares_its_neighbours(q, hire, order, origin):
    origin.open.clear()
    bystander = q.embed(origin.url(1), "light")
    files = [bytes(n) for n in range(1, 30)]
    jobs = q.embed_many([*files[:9], order("crash"), *files[9:], order("crash") + b"2"], "faulty", reuse=False)
    hire()
    for guilty in (jobs.pop(), jobs.pop(9)):
        status = guilty.wait(120)
        assert (status.state, status.error.code) == ("failed", "worker_crashed")
    assert 2 <= len(order.runs()) <= 3
    origin.open.set()
    assert_right([bystander], [1])
    assert [job.result(60)[0] for job in jobs] == list(range(1, 30))


def test_a_lone_crashing_job_gets_exactly_three_tries(q, hire, order):
    hire()
    status = q.embed(order("crash"), "faulty").wait(120)
    assert (status.error.code, status.attempts, len(order.runs())) == ("worker_crashed", 3, 3)


@pytest.mark.parametrize(("action", "code"), [("crash", "worker_crashed"), ("hang", "timeout")])
def test_a_row_that_crashes_or_hangs_fails_alone_in_its_shard(q, hire, order, tmp_path, action, code):
    (tmp_path / "in").mkdir()
    for n in range(40):
        (tmp_path / "in" / f"{n:02}.png").write_bytes(order(action) if n == 13 else bytes(n + 1))
    hire(job_seconds=2)
    q.bulk(tmp_path / "in", tmp_path / "out", "faulty").wait(120)
    assert load_run(tmp_path / "out")[0][:, 0].tolist() == [n + 1 for n in range(40) if n != 13]
    with (tmp_path / "out/failures.csv").open(newline="") as file:
        assert [(row["row"], row["code"]) for row in csv.DictReader(file)] == [("13", code)]


@pytest.mark.parametrize("action", ["hang", "spin", "freeze"])
def test_a_hung_job_ends_timeout_and_its_worker_is_replaced(q, hire, stack, order, action):
    hire(job_seconds=2)
    (before,) = q.workers()
    hung, *neighbours = q.embed_many([order(action), b"a", b"bb"], "faulty", reuse=False)
    until(lambda: [worker.health for worker in q.workers()] == ["hung"], 60)
    with pytest.raises(JobFailed, match="INFERQ_JOB_SECONDS") as caught:
        hung.result(90)
    assert caught.value.code == "timeout"
    assert [job.result(60)[0] for job in neighbours] == [1, 2]
    until(lambda: [(worker.health, worker.pid != before.pid) for worker in q.workers()] == [("ok", True)])
    assert redis_of(stack).get("inferq:hangs") == str(len(order.runs())).encode()


def test_a_batch_that_runs_out_of_memory_is_retried_in_smaller_ones(q, hire, order):
    hire()
    (before,) = q.workers()
    q.infer("faulty", {"file": [[b"warm"]]}).result(60)
    jobs = q.infer_many("faulty", [{"file": [[order("greedy")]]}] * 64)
    assert {job.wait(60).state for job in jobs} == {"succeeded"}
    assert max(order.runs()) > 2
    assert [worker.pid for worker in q.workers()] == [before.pid]


def test_sigterm_hands_back_what_cannot_be_finished(q, hire, origin):
    leaving = hire(grace_seconds=1, lease_seconds=60)
    origin.open.clear()
    jobs = q.embed_many(map(origin.url, range(10)), "light")
    until(lambda: len(origin.requests) == 10)
    leaving.terminate()
    assert leaving.wait(10) == 0
    assert ({job.status().state for job in jobs}, q.workers()) == ({"queued"}, [])
    origin.open.set()
    hire()
    assert_right(jobs, range(10))
    assert {job.status().attempts for job in jobs} == {1}


def test_sigterm_lets_a_running_job_finish(q, hire, order):
    leaving = hire()
    job = q.embed(order("long"), "faulty")
    until(order.runs)
    leaving.terminate()
    assert leaving.wait(30) == 0
    assert job.status().state == "succeeded"


def test_a_rolling_restart_loses_nothing(q, hire, origin):
    origin.delay, jobs, old = 0.02, [], hire()
    for step in range(3):
        new = hire()
        jobs += q.embed_many(map(origin.url, range(step * 300, step * 300 + 300)), "light", reuse=False)
        old.terminate()
        assert old.wait(30) == 0
        old = new
    assert_right(jobs, range(900))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:-900] + bytes(900)], ids=["half", "changed"]
)
def test_a_damaged_cached_model_is_fetched_again(q, hire, stack, damage):
    first = hire()
    q.embed(picture(1), "light", reuse=False).result(30)
    first.terminate()
    first.wait(30)
    (cached,) = (stack.settings.home / "cache/models").glob("light-*/model.onnx")
    whole = cached.read_bytes()
    cached.write_bytes(damage(whole))
    hire()
    assert_right([q.embed(picture(1), "light", reuse=False)], [1])
    assert cached.read_bytes() == whole


def test_a_slow_host_does_not_hold_up_other_hosts(q, hire, origin):
    hire(host_connections=16)
    with Origin("127.0.0.2") as slow:
        slow.open.clear()
        stuck = q.embed_many(map(slow.url, range(1500)), "light")
        assert_right(q.embed_many(map(origin.url, range(50)), "light"), range(50), seconds=30)
        assert not any(job.status().done for job in stuck[::100])
        assert slow.most_at_once == 16


def test_a_job_that_must_run_wholly_alone_waits_for_nothing_that_others_hold(q, hire, origin, stack):
    """The others fill every place for downloads, and keep them while they wait for the suspect's turn to end."""
    hire()
    # A worker takes hundreds of jobs at once only when it has learnt that they are quick.
    assert_right(q.embed_many(map(origin.url, range(1500)), "light", reuse=False), range(1500))
    origin.requests.clear()
    server, gate = redis_of(stack), Origin("127.0.0.2")
    with gate, Client(stack.settings, pool="aside") as aside:
        gate.open.clear()
        suspects = aside.embed_many([gate.url(0), *map(origin.url, range(1, 12))], "light", reuse=False)
        message = server.lpop("inferq.aside")
        server.lpush(
            "inferq.default", message.replace(b'"inferq_history":""', b'"inferq_history":"' + b"lost " * 4 + b'"')
        )
        until(lambda: gate.requests)
        others = q.embed_many(map(origin.url, range(1500)), "light", reuse=False)
        until(lambda: origin.requests)
        gate.open.set()
        assert_right([*map(q.job, (job.id for job in suspects)), *others], [*range(12), *range(1500)])
