import json
import re
import signal
import subprocess

import numpy as np
import pytest

from inferq_ops.cli.run_display import Pace
from tests.runs.test_sources import write_tar
from tests.support import graphs
from tests.support.pictures import cosine, picture
from tests.support.processes import processes_of, until, workers_of
from tests.support.stacks import redis_of, s3_of


def parts_in(out):
    return len(list(out.glob(".parts/*.json")))


def fetched_free(origin):
    return sum(path.startswith("/free/") for path in origin.requests)


def test_one_image_goes_to_one_file_without_pyarrow(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    done = cli("embed", "a.png", "-o", "a.npy", "-m", "light", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert cosine(np.load(tmp_path / "a.npy"), graphs.light_embedding(picture(1))) > 0.999
    assert "pyarrow" not in done.stderr


def test_wrong_calls_say_what_to_do(cli, tmp_path, out):
    assert "one image" in cli("embed", tmp_path, "-o", tmp_path / "x.npy", status=2).stderr
    assert "s3://" in cli("embed", tmp_path, "-o", out, "--detach", status=2).stderr
    assert "neither a URL nor" in cli("embed", tmp_path / "nothing", "-o", out, status=1).stderr
    assert "no images" in cli("embed", tmp_path, "-o", out, "-m", "light", status=1).stderr
    assert "no run" in cli("runs", "show", "nonesuch", status=1).stderr
    assert not out.exists()


def test_standard_input_and_the_summary(cli, origin, out, check):
    lines = "\n".join([origin.url(1), f"{origin.base}/a?key=secret", f"{origin.base}/b", "\x1b[31m[red]"])
    done = cli("embed", "-", "-o", out, "-m", "light", input=lines, status=3)
    check(out, [1, None, None, None])
    assert "Embedded 1 of 4 images with light:1" in done.stdout
    assert re.search(r"2  fetch_failed: .*404", done.stdout)
    assert "\\x1b[31m[red]" in done.stdout
    assert "secret" not in done.stdout + done.stderr
    assert json.loads(cli("runs", "show", out, "--json").stdout)["causes"][0]["count"] == 2


def test_a_detached_run_finishes_with_no_client(cli, q, origin, gated, listed, s3_out, check):
    run = cli("embed", listed(gated(20, held=0)), "-o", s3_out, "-m", "light", "--detach").stdout.strip()
    assert q.run(run).progress().state == "running"
    origin.open.set()
    until(lambda: q.run(run).progress().state == "succeeded")
    check(s3_out, range(20))
    assert json.loads(cli("runs", "wait", run, "--json").stdout)["embedded"] == 20
    assert run in cli("runs", "list").stdout
    assert "Embedded 20 images" in cli("runs", "show", run).stdout
    assert "already ended" in cli("runs", "cancel", run).stdout


def test_cancelling_ends_the_command_that_follows_the_run(fragile_cli, gated, listed, out):
    cli = fragile_cli
    command = cli.start("embed", listed(gated(300, held=290)), "-o", out, "-m", "light", stderr=subprocess.PIPE)
    until(lambda: parts_in(out))
    assert "Cancelled" in cli("runs", "cancel", json.loads((out / "run.json").read_text())["id"]).stdout
    assert b"was cancelled" in command.communicate(timeout=20)[1]
    assert (command.returncode, json.loads((out / "run.json").read_text())["state"]) == (1, "cancelled")


@pytest.mark.slow
def test_ctrl_c_stops_a_run_and_a_second_command_is_kept_out(fragile_cli, origin, gated, listed, out, check):
    call = "embed", listed(gated(600, held=590)), "-o", out, "-m", "light"
    first = fragile_cli.start(*call, stderr=subprocess.PIPE, text=True)
    until(lambda: parts_in(out) and fetched_free(origin) == 590)
    assert "Another command" in fragile_cli(*call, status=1).stderr
    first.send_signal(signal.SIGINT)
    assert "resumes" in first.communicate(timeout=20)[1]
    assert json.loads((out / "run.json").read_text())["state"] == "interrupted"
    origin.open.set()
    fragile_cli(*call)
    check(out, range(600))
    assert fetched_free(origin) == 590


@pytest.mark.parametrize("fault", ["kill", "terminate", "flush"])
@pytest.mark.slow
def test_a_run_goes_on_through(fault, fragile, fragile_cli, origin, gated, listed, out, check):
    command = fragile_cli.start("embed", listed(gated(700, held=600)), "-o", out, "-m", "light")

    def rows_in_parts():
        return sum(json.loads(path.read_text())["rows"] for path in out.glob(".parts/*.json"))

    until(lambda: rows_in_parts() >= 512 and fetched_free(origin) == 600)
    finished = rows_in_parts()
    if fault == "flush":
        redis_of(fragile).flushall()
    else:
        (worker,) = workers_of(fragile.settings.home)
        getattr(worker, fault)()
        until(lambda: worker not in workers_of(fragile.settings.home))
    origin.open.set()
    assert command.wait(60) == 0
    check(out, range(700))
    assert fetched_free(origin) - 600 <= (0 if fault == "terminate" else 600 - finished)


def test_a_prefix_of_more_than_one_page(fragile, fragile_cli, out, check):
    s3 = s3_of(fragile)
    for row in range(1005):
        s3.put_object(Bucket="inferq", Key=f"pictures/{row:04}.png", Body=picture(row % 7))
    s3.put_object(Bucket="inferq", Key="pictures/notes.txt", Body=b"x")
    assert "1 hidden or non-image" in fragile_cli("embed", "s3://inferq/pictures", "-o", out, "-m", "light").stdout
    check(out, [row % 7 for row in range(1005)])


@pytest.mark.slow
def test_a_command_killed_with_its_whole_stack_resumes(own_cli, home, origin, gated, listed, tmp_path, out, check):
    model, preprocess = graphs.light(tmp_path)
    own_cli("models", "add", "light", model, "--preprocess", preprocess)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/last.png").write_bytes(picture(600))
    call = (
        "embed",
        listed(gated(600, held=520)),
        tmp_path / "in",
        "-o",
        out,
        "-m",
        "light",
        "--allow-fetch",
        "127.0.0.1",
    )
    command = own_cli.start(*call)
    until(lambda: parts_in(out) >= 2 and fetched_free(origin) == 520)
    finished = sum(json.loads(path.read_text())["rows"] for path in out.glob(".parts/*.json"))
    command.kill()
    until(lambda: not processes_of(home))
    origin.open.set()
    origin.requests.clear()
    assert json.loads(own_cli(*call, "--json").stdout)["resumed"] >= finished
    assert len(origin.requests) <= 600 - finished
    check(out, range(601))


def test_the_report_stands_alone_and_keeps_names_as_text(cli, q, origin, listed, tmp_path, out):
    name = '<img src=x onerror="a()">.png'
    (tmp_path / name).write_bytes(picture(1))
    tar = write_tar(tmp_path / "x.tar", {"0.png": picture(2)})
    q.bulk([listed([name, origin.url(1) + "?key=secret", "<script>"]), tar], out, model="light").wait(30)
    origin.requests.clear()
    assert "1 of the images" in cli("runs", "report", out).stderr
    assert not origin.requests

    assert not cli("runs", "report", out, "--allow-fetch", "127.0.0.1").stderr
    page = (out / "report.html").read_text()
    assert page.count('src="data:image/jpeg') == page.count("<img") == 9
    assert page.count("<b>1.000</b>") == 2
    assert not re.search("<script|secret|href=", page)


def test_the_rate_is_steady_between_parts_and_falls_in_a_stall():
    pace = Pace()
    rates = [pace.note(second, second // 10 * 500) for second in range(100)]
    assert set(rates[10:]) == {50}
    assert pace.note(400, 4500) < 10
