"""Origins that are down for a while, or for good."""

import itertools
import signal
import time

import psutil
import pytest

from tests.support.checks import assert_right, assert_run_right
from tests.support.origin import Origin
from tests.support.pictures import picture
from tests.support.processes import until

pytestmark = pytest.mark.slow


def test_a_dead_host_is_paused_while_a_run_goes_on_and_then_its_rows_fail(q, hire, origin, listed, tmp_path):
    hire(download_seconds=2, outage_seconds=5)
    with Origin("127.0.0.2") as dead:
        silent = dead.silent()
        urls = [*(f"{silent}?{n}" for n in range(10_000)), *map(origin.url, range(300))]
        run = q.bulk(listed(urls), tmp_path / "out", "light")
        until(lambda: len(origin.requests) == 300, 60)
        assert run.progress().failed < 10_000
        assert "has answered no download" in until(lambda: run.progress().note)
        run.wait(120)
        assert len(dead.requests) < 1000
    failures = assert_run_right(tmp_path / "out", [None] * 10_000 + list(range(300)))
    assert {each["code"] for each in failures} == {"timeout"}


def test_jobs_for_a_paused_host_wait_with_a_note_and_go_on_once_a_probe_is_answered(q, hire):
    hire(host_connections=8)
    with Origin("127.0.0.2") as down:
        down.open.clear()
        jobs = q.embed_many(map(down.url, range(100)), "light", reuse=False)
        assert "has answered no download" in until(
            lambda: next(filter(None, (job.status().note for job in jobs)), None)
        )
        down.open.set()
        assert_right(jobs, range(100))


@pytest.mark.parametrize("fault", ["503", "500", "hang up"])
def test_an_outage_longer_than_a_downloads_tries_fails_no_row(q, hire, origin, listed, tmp_path, fault):
    hire()
    served, ends = itertools.count(), []

    def answer(request):
        if next(served) == 100:
            ends.append(time.monotonic() + 6)
        if not ends or time.monotonic() > ends[0]:
            return request.reply(picture(int(request.path.partition("?")[2])))
        request.close_connection = fault == "hang up"
        return None if fault == "hang up" else request.reply(status=int(fault))

    url = origin.add("/picture", answer)
    assert q.bulk(listed(f"{url}?{n}" for n in range(1000)), tmp_path / "out", "light").wait(120).failed == 0
    assert_run_right(tmp_path / "out", list(range(1000)))


def test_a_row_that_never_works_fails_after_its_time_and_its_neighbours_are_fetched_once(
    q, hire, origin, listed, tmp_path
):
    hire(outage_seconds=2)
    broken = origin.add("/broken", lambda request: request.reply(status=500))
    q.bulk(listed([*map(origin.url, range(50)), broken, origin.base + "/gone"]), tmp_path / "out", "light").wait(60)
    failures = assert_run_right(tmp_path / "out", [*range(50), None, None])
    assert ["answered 500" in failures[0]["message"], "answered 404" in failures[1]["message"]] == [True, True]
    assert 3 < origin.requests.count("/broken") <= 12
    assert len(origin.requests) - origin.requests.count("/broken") == 51


def test_a_suspend_longer_than_the_limit_of_a_download_fails_no_row(q, hire, origin, listed, tmp_path):
    supervisor = psutil.Process(hire(download_seconds=2, lease_seconds=10).pid)
    origin.open.clear()
    run = q.bulk(listed(map(origin.url, range(200))), tmp_path / "out", "light")
    until(lambda: origin.at_once > 50)
    family = [supervisor, *supervisor.children()]
    for number, seconds in ((signal.SIGSTOP, 2.5), (signal.SIGCONT, 0.2)):
        for process in family:
            process.send_signal(number)
        time.sleep(seconds)
    origin.open.set()
    assert run.wait(60).failed == 0
    assert_run_right(tmp_path / "out", list(range(200)))


def test_time_in_the_queue_uses_up_none_of_a_rows_patience(q, hire, origin, listed, tmp_path):
    worker, down = hire(outage_seconds=4, download_tries=1), True
    url = origin.add("/picture", lambda request: request.reply(picture(1), 500 if down else 200))
    run = q.bulk(listed([url]), tmp_path / "out", "light")
    until(lambda: run.progress().note)
    worker.terminate()
    worker.wait(30)
    time.sleep(4)  # For as long as its patience, no worker tries the row.
    asked = len(origin.requests)
    hire(outage_seconds=4, download_tries=1)
    until(lambda: len(origin.requests) > asked)
    down = False
    assert run.wait(60).failed == 0
