"""The memory for decoding, which worker processes share."""

import mmap
import os
import random
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from inferq import Client
from tests.support.pictures import picture
from tests.support.processes import until

HOLDER = """
import asyncio, sys
from inferq_worker.inputs.memory_budget import Budget

def start():
    print("granted", flush=True)
    return asyncio.get_running_loop().run_in_executor(None, sys.stdin.read)

asyncio.run(Budget(int(sys.argv[1]), float(sys.argv[3])).spend(int(sys.argv[2]), start))
"""


def flat_webp(side):
    """A lossless WebP of one colour, whose pixels take no bits."""
    stream = b"\x2f" + struct.pack("<I", (side - 1) | (side - 1) << 14) + bytes.fromhex("8888080000")
    return b"RIFF" + struct.pack("<I", 12 + len(stream)) + b"WEBPVP8L" + struct.pack("<I", len(stream)) + stream


def claims(total):
    """The claims on that budget which have taken their place."""
    found = Path("/dev/shm").glob(f"inferq-decoding-*-{total}-*")
    return [path for path in found if path.exists() and path.stat().st_size]


@pytest.fixture
def memory():
    """About 1 GB, and unlike any other test's, so that it shares no budget with them."""
    count = 10**9 // mmap.PAGESIZE * mmap.PAGESIZE + mmap.PAGESIZE * random.SystemRandom().randrange(2000)
    yield count
    for path in claims(count * 4 // 10):
        path.unlink(missing_ok=True)


@pytest.fixture
def budget(memory):
    return memory * 4 // 10


@pytest.fixture
def claim(budget):
    """Starts a process that claims a part of the budget, and holds it until its input is closed."""
    started = []

    def start(part, patience=60):
        command = [sys.executable, "-c", HOLDER, *map(str, (budget, int(part * budget), patience))]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        os.set_blocking(started[-1].stdout.fileno(), False)
        until(lambda: len(claims(budget)) == len(started))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def hire(cli, stack, memory):
    """Starts workers on a machine that seems to have `memory`. Answers a client of their pool, and their processes."""
    pool = f"small-{memory}"
    with Client(stack.settings, pool=pool) as client:

        def pids():
            return [worker.pid for worker in client.workers() if worker.pools == (pool,)]

        def start(count, **env):
            env |= {"PYTHONPATH": str(Path(__file__).parent / "standins/memory"), "STANDIN_MEMORY": str(memory)}
            cli.start("worker", "--cpu", "--pool", pool, "--workers", count, env=env)
            until(lambda: len(pids()) == count, 60)
            return client, [psutil.Process(pid) for pid in pids()]

        yield start


def test_claims_are_granted_in_order_and_a_killed_holder_frees_its_own(claim):
    first, second, third, fourth = claim(0.5), claim(0.3), claim(0.6), claim(0.1)
    until(first.stdout.read), until(second.stdout.read)
    assert (third.stdout.read(), fourth.stdout.read()) == (None, None)
    first.kill()
    until(third.stdout.read, 10), until(fourth.stdout.read, 10)


def test_a_frozen_holder_is_passed_over(claim):
    frozen = claim(1, patience=1)
    until(frozen.stdout.read)
    waiting = claim(1, patience=1)
    psutil.Process(frozen.pid).suspend()
    assert until(waiting.stdout.read, 10).startswith(b"granted")


def test_large_pictures_take_turns_and_give_their_memory_back(hire, budget):
    q, workers = hire(2)
    until(lambda: len({job.wait(30).worker for job in q.embed_many([picture(1)] * 80, "light", reuse=False)}) == 2)

    def used():
        return sum(worker.memory_info().rss for worker in workers)

    before, peaks = used(), []
    jobs = q.embed_many([flat_webp(4500 + extra) for extra in range(6)], "light", reuse=False)
    never = q.embed(flat_webp(14_000), "light").wait(60)
    until(lambda: peaks.append(used()) or all(job.status().state == "succeeded" for job in jobs), 60, 0.005)
    assert budget / 4 < max(peaks) - before < budget
    assert used() - before < 40e6
    assert (never.error.code, never.attempts) == ("too_large", 1)
    assert "more memory" in never.error.message


def test_waiting_for_memory_is_no_hang_and_holds_up_no_small_picture(hire, claim, budget):
    q, (worker,) = hire(1, INFERQ_JOB_SECONDS="2")
    holder = claim(1)
    large = q.embed_many([flat_webp(2000 + extra) for extra in range(12)], "light", reuse=False)
    until(lambda: len(claims(budget)) > 1)
    past_the_limit = time.monotonic() + 3
    while time.monotonic() < past_the_limit:
        assert q.embed(picture(1), "light", reuse=False).wait(20).state == "succeeded"
    assert not any(job.status().state == "succeeded" for job in large)
    holder.stdin.close()
    assert {(status.state, status.attempts) for status in (job.wait(60) for job in large)} == {("succeeded", 1)}
    assert worker.is_running()
