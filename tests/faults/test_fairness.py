"""Models, and apps within a model, share a pool."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict

import celery
import pytest

from inferq import AsyncClient, Client, records
from inferq.jobstore.leases import Ending
from inferq.jobstore.submitter import NewJob, Route
from tests.support.checks import assert_right
from tests.support.processes import until, workers_of
from tests.support.stacks import redis_of

pytestmark = pytest.mark.slow

PAIR = {"a": [[1] * 16], "b": [[2] * 16]}


def test_a_quick_job_does_not_wait_for_a_slow_models_backlog(q, hire, order):
    hire()
    q.infer("add-sub", PAIR).result(60), q.embed(order("nap"), "faulty").result(60)
    slow = q.embed_many([order("nap")] * 150, "faulty", reuse=False)
    slow[0].wait(60)
    for _ in range(5):
        q.infer("add-sub", PAIR).result(60)
    assert sum(job.status().done for job in slow) < 30
    for job in slow:
        job.cancel()


def test_a_late_app_does_not_wait_for_an_early_one_and_both_still_batch(q, hire, stack, origin):
    with Client(stack.settings, app="shop") as shop, Client(stack.settings, app="blog") as blog:
        early = shop.embed_many(list(map(origin.url, range(1000))), "light", reuse=False)
        late = blog.embed_many(list(map(origin.url, range(1000, 1100))), "light", reuse=False)
        hire()
        assert_right(early + late, range(1100))
        last = max(job.status().started_at for job in late)
        assert sum(job.status().started_at > last for job in early) > 500
        assert max(job.status().batch_size for job in late) > 1


def test_stock_tasks_outlive_workers_that_are_killed(q, hire, stack, origin):
    app = celery.Celery(broker=stack.settings.redis_url, backend=stack.settings.redis_url, set_as_current=False)
    options = {"queue": "inferq.default", "link": celery.signature("theirs", queue="theirs")}
    sent = [app.send_task("inferq.embed", [origin.url(seed), "light"], **options) for seed in range(400)]
    hire()
    server, killed = redis_of(stack), set()
    for _ in range(2):
        (worker,) = until(lambda: set(workers_of(stack.settings.home)) - killed)
        until(lambda: server.zcard("inferq:leases") and any(each.pid == worker.pid for each in q.workers()), 60, 0.001)  # noqa: B023
        worker.kill(), killed.add(worker)
    assert_right([each.get(60) and q.job(each.id) for each in sent], range(400))
    until(lambda: server.llen("theirs") >= 400)


class Queue:
    """The scripts alone, with jobs that nothing runs."""

    def __init__(self, deployment, costs):
        self.deployment, self.costs, self.owners, self.leases = deployment, costs, {}, itertools.count()

    async def submit(self, model, app, count):
        jobs = [
            NewJob(self.deployment.new_id(), Route("embed", model, "default", 0.1, app=app), b"") for _ in range(count)
        ]
        await self.deployment.submitter.submit(jobs)
        self.owners |= {job.id: (model, app) for job in jobs}

    async def take(self, jobs=32, express=0.1):
        """Answers the ids under each lease."""
        room = {"jobs": jobs, "express": express, "spare": 0.2, "turn": 0.25, "costs": self.costs, "unknown_cost": 0.1}
        taker = {"lease": f"w/{next(self.leases)}-", "pools": ["default"], "seconds": 60, "worker": '"worker":"w"'}
        *_, taken = await self.deployment.redis.run("take", **room, **taker)
        return {lease.decode(): ids.decode().split() for lease, _, _, ids, *_ in taken}

    async def finish(self, lease, ids):
        state, heads = records.final_heads([{}] * len(ids))
        await self.deployment.leases.finish(Ending(lease, state, ids, heads))
        await self.deployment.leases.finish(lease)


def play(stack, costs, scenario):
    async def main():
        async with AsyncClient(stack.settings) as client:
            return await scenario(Queue(client.deployment, costs))

    return asyncio.run(main())


def test_models_get_equal_time_and_their_apps_equal_numbers(q, stack):
    costs = {"slow:1": 0.2, "middling:1": 0.02, "quick:1": 0.005}

    async def scenario(queue):
        for model, app in [*itertools.product(costs, [None]), ("quick:1", "shop")]:
            await queue.submit(model, app, 3000)
        taken = Counter()
        while taken["slow:1", None] < 60:
            taken.update(queue.owners[job] for ids in (await queue.take()).values() for job in ids)
        return taken

    taken, seconds = play(stack, costs, scenario), defaultdict(float)
    for (model, _), count in taken.items():
        seconds[model] += count * costs[model]
    assert list(seconds.values()) == pytest.approx([12] * 3, rel=0.15)
    assert taken["quick:1", "shop"] == pytest.approx(taken["quick:1", None], abs=10)


@pytest.mark.parametrize("seed", range(5))
def test_every_job_ends_once_and_no_count_is_left(q, stack, seed):
    chance = random.Random(seed)
    costs = {f"m{n}:1": chance.choice([0.001, 0.05, 1]) for n in range(4)}

    async def scenario(queue):
        held, ended = {}, []
        for _ in range(300):
            action = chance.choice(["submit", "take", "take", "finish", "finish", "release"])
            if action == "submit":
                model = chance.choice([*costs, "new:1"])
                await queue.submit(model, chance.choice([None, "shop", "blog"]), chance.choice([1, 1, 3, 40]))
            elif action == "take":
                held |= await queue.take(chance.choice([0, 32]), chance.choice([0, 0.1]))
            elif held:
                ids = held.pop(lease := chance.choice(sorted(held)))
                done = ids if action == "finish" else ids[: chance.randrange(len(ids))]
                await queue.finish(lease, done)
                ended += done
        while held := held or await queue.take():
            lease, ids = held.popitem()
            await queue.finish(lease, ids)
            ended += ids
        assert sorted(ended) == sorted(queue.owners)

    play(stack, costs, scenario)
    left = {key.decode().split(":")[1] for key in redis_of(stack).scan_iter("inferq:*")}
    assert left <= {"ended", "bell", "pools"}
