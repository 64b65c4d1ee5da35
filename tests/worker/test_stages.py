"""The worker's building blocks, without Redis."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq.concurrency.slots import Slots
from inferq.host.limits import usable_cores
from inferq_worker.batching.batcher import Batcher, BatchPolicy
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.work.backlog import Backlog, Lane
from inferq_worker.work.health import Health
from inferq_worker.work.item import Item
from tests.support.processes import until


def item(bulk=False):
    return Item(SimpleNamespace(model="m:1", lane=Lane.BULK if bulk else Lane.JOBS), ["id"])


def through_batcher(work, entries, rows=8):
    """Submits (payload, key, rows, bulk) entries all at once. Answers their outcomes."""

    async def main():
        batcher = Batcher("model", work, BatchPolicy(1, rows, 1e6), Watchdog())
        batcher.row_seconds = 1e-6
        until(lambda: batcher._changed._waiters)  # Its thread is idle, so it sees all entries at once.
        futures = [batcher.submit(item(bulk), payload, key, count) for payload, key, count, bulk in entries]
        try:
            return await asyncio.gather(*futures, return_exceptions=True)
        finally:
            batcher.close()

    return asyncio.run(main())


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 8), st.booleans(), st.booleans()), max_size=40))
def test_every_item_gets_its_own_answer_from_a_batch_of_its_like(specs):
    batches = []

    def work(payloads):
        batches.append([specs[index] for index in payloads])
        if any(specs[index][3] for index in payloads):
            raise ValueError("guilty")
        return [-index for index in payloads]

    outcomes = through_batcher(work, [(index, key, rows, bulk) for index, (key, rows, bulk, _) in enumerate(specs)])
    for index, (outcome, (*_, guilty)) in enumerate(zip(outcomes, specs, strict=True)):
        assert isinstance(outcome, ValueError) if guilty else outcome == -index
    for batch in batches:
        assert len({(key, bulk) for key, _, bulk, _ in batch}) == 1
        assert sum(rows for _, rows, _, _ in batch) <= 8


def test_jobs_go_ahead_of_bulk_rows():
    order, busy, go = [], threading.Event(), threading.Event()

    def work(payloads):
        busy.set()
        go.wait()
        order.extend(payloads)
        return payloads

    async def main():
        batcher = Batcher("model", work, BatchPolicy(1, 1, 1), Watchdog())
        futures = [batcher.submit(item(bulk=True), f"row {n}") for n in range(3)]
        await asyncio.to_thread(busy.wait)
        futures.append(batcher.submit(item(), "job"))
        go.set()
        await asyncio.gather(*futures)
        batcher.close()

    asyncio.run(main())
    assert order == ["row 0", "job", "row 1", "row 2"]


def test_batches_stay_smaller_after_one_ran_out_of_memory():
    sizes = []

    def work(payloads):
        sizes.append(len(payloads))
        if len(payloads) > 4:
            raise MemoryError
        return payloads

    assert through_batcher(work, [(n, None, 1, False) for n in range(200)], rows=16) == list(range(200))
    assert 0 < sum(size > 4 for size in sizes) <= 5


def test_batches_grow_again_after_one_passing_failure():
    sizes, failures = [], [MemoryError()]

    def work(payloads):
        if len(payloads) == 2 and failures:
            raise failures.pop()
        sizes.append(len(payloads))
        return payloads

    async def main():
        batcher = Batcher("model", work, BatchPolicy(1, 64, 1e6), Watchdog())
        batcher.row_seconds = 1e-6
        while failures:
            await asyncio.gather(batcher.submit(item(), 0), batcher.submit(item(), 1))
        assert batcher.rows == 1
        async with asyncio.timeout(20):
            while 64 not in sizes:
                await asyncio.gather(*(batcher.submit(item(), n) for n in range(256)))
        batcher.close()

    asyncio.run(main())


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=30))
def test_slots_keep_their_limit_and_lose_none_to_cancelled_waiters(holders):
    async def main():
        slots, inside = Slots(lambda: 4), []

        async def hold(weight):
            await slots.acquire(weight)
            inside.append(weight)
            try:
                assert sum(inside) <= 4 or len(inside) == 1
                await asyncio.sleep(0)
            finally:
                inside.remove(weight)
                slots.release(weight)

        tasks = [asyncio.create_task(hold(weight)) for weight, _ in holders]
        for task, (_, cancelled) in zip(tasks, holders, strict=True):
            await asyncio.sleep(0)
            if cancelled:
                task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert not any(isinstance(outcome, Exception) for outcome in outcomes)
        return slots.used

    assert asyncio.run(main()) == 0


@given(st.lists(st.tuples(st.sampled_from(Lane), st.integers(1, 600), st.integers(0, 600)), max_size=20))
def test_a_backlog_has_room_again_and_says_so_once_its_messages_are_gone(messages):
    woken = []
    backlog = Backlog(2, lambda: woken.append(True), Health())
    empty, loads = backlog.room(), []
    for lane, count, ended in messages:
        loads.append(load := backlog.admit("model", lane, count, 1000))
        if lane is Lane.BULK:
            backlog.activate(load, count)
            backlog.set_unsaved(load, count)
        backlog.activate(load, -min(ended, count))
    full = backlog.room()
    woken.clear()
    for load in loads:
        backlog.remove(load)
        backlog.activate(load, -1)  # A cancelled item ends after its message.
    assert (backlog.room(), backlog.is_empty()) == (empty, True)
    assert bool(woken) == (full[:2] != empty[:2])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("0::/", {}, 16),
    ],
)
def test_the_containers_cpu_limit_counts(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "cgroup") == cores
