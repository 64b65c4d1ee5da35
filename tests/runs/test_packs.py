"""Images that workers cannot read in place."""

import uuid

import psutil
import pytest

import inferq
from tests.support.pictures import picture
from tests.support.processes import Command, until
from tests.support.stacks import bucket_keys


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed in range(3):
        (folder / f"{seed}.png").write_bytes(picture(seed))
    return folder


def packs_of(stack, run):
    """How many lie in the home, and how many in the bucket."""
    in_home = list(stack.settings.home.glob(f"packs/*{run.id}/*"))
    return len(in_home), sum(key.endswith(".pack") for key in bucket_keys(stack, f"staging/{run.id}/"))


@pytest.mark.parametrize("elsewhere", [None, "client", "worker"])
def test_packs_wait_in_the_home_only_if_all_share_it(stack, photos, out, check, tmp_path, elsewhere):
    pool, homes = uuid.uuid4().hex, {"client": stack.settings.home, "worker": stack.settings.home}
    homes[elsewhere] = tmp_path / "other"
    with inferq.Client(stack.settings, pool=pool, home=homes["client"]) as q, Command.aimed_at(stack) as cli:
        supervisor = cli.start("worker", "--workers", 1, "--pool", pool, env={"INFERQ_HOME": str(homes["worker"])})
        (report,) = until(lambda: [each for each in q.workers() if pool in each.pools and each.health == "ok"], 60)
        (worker := psutil.Process(report.pid)).suspend()
        try:
            run = q.bulk(photos, out, model="light")
            assert packs_of(stack, run) == ((0, 1) if elsewhere else (1, 0))
        finally:
            worker.resume()
        assert run.wait(60).embedded == 3
        supervisor.terminate(), supervisor.wait()
    check(out, range(3))
    assert packs_of(stack, run) == (0, 0)
    assert not list(stack.settings.home.glob(f"packs/*{run.id}"))
