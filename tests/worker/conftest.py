"""Runs workers on the stand-in GPUs."""

import os
from pathlib import Path

import pytest

from inferq import Client
from tests.support.processes import until

STANDINS = Path(__file__).with_name("standins")
FIRST, SECOND = "GPU-aaaaaaaa-0000-0000-0000-000000000000", "GPU-bbbbbbbb-1111-1111-1111-111111111111"


@pytest.fixture
def gpu_workers(cli, stack, tmp_path):
    """Starts `inferq worker` on stand-in GPUs, for a pool of its own. Answers a client and the workers' reports."""
    pool = f"gpu-{os.urandom(4).hex()}"
    with Client(stack.settings, pool=pool) as client:

        def reports():
            return [worker for worker in client.workers() if worker.pools == (pool,)]

        def run(*options, count, decode=False, **env):
            folders = [STANDINS / name for name in ("nvml", "cuda", *["decode"] * decode)]
            env |= {"PYTHONPATH": ":".join(map(str, folders)), "STANDIN": str(tmp_path)}
            supervisor = cli.start("worker", "--pool", pool, *options, env=env)
            until(lambda: len(reports()) == count, 60)
            supervisors.append(supervisor)
            return client, reports

        supervisors = []
        yield run
        for supervisor in supervisors:
            supervisor.terminate()
            supervisor.wait(30)
