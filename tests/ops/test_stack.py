import json
import os
import signal
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest
import redis

from inferq import Client, InferqError, load_run
from tests.support import graphs
from tests.support.pictures import cosine, picture
from tests.support.processes import processes_of, until, workers_of


def bring_up(cli, *options):
    up = cli.start("up", *options, start_new_session=True)
    until(lambda: up.poll() is not None or cli("env", status=None).returncode == 0, 90, 0.3)
    return up, json.loads(cli("env", "--json").stdout)


def add_light(cli, folder):
    model, preprocess = graphs.light(folder)
    cli("models", "add", "light", model, "--preprocess", preprocess)


@pytest.mark.slow
def test_up_is_private_and_keeps_its_data(own_cli, home, tmp_path):
    assert "inferq up" in own_cli("env", status=1).stderr
    assert "inferq up" in own_cli("worker", status=1).stderr
    with pytest.raises(InferqError, match="inferq up"):
        Client(home=home)
    add_light(own_cli, tmp_path)
    assert processes_of(home) == []

    up, variables = bring_up(own_cli, "--workers", "0")
    assert "already running" in own_cli("up", status=1).stderr
    assert workers_of(home) == []
    listening = [c.laddr.ip for p in processes_of(home) for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
    for secret in ("secrets.json", "services.json", "up.json", "redis/redis.conf"):
        assert stat.S_IMODE((home / secret).stat().st_mode) == 0o600
    lines = " ".join(word for process in processes_of(home) for word in process.cmdline())
    assert not any(
        value in lines for value in json.loads((home / "secrets.json").read_text()).values() if isinstance(value, str)
    )
    server = redis.Redis.from_url(variables["INFERQ_REDIS_URL"])
    config = server.config_get("append*") | server.config_get("maxmemory*")
    assert (config["appendonly"], config["appendfsync"], config["maxmemory-policy"]) == ("yes", "always", "noeviction")
    assert int(config["maxmemory"]) > 0
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(port=server.connection_pool.connection_kwargs["port"], protocol=2).ping()
    with Client(home=home) as q:
        job, doomed = q.embed_many([picture(1), picture(2)], "light")
    assert "No live worker" in own_cli("jobs", "show", job.id).stdout
    own_cli("jobs", "cancel", doomed.id)
    os.killpg(up.pid, signal.SIGINT)
    assert up.wait(30) == 0
    assert processes_of(home) == []

    assert json.loads(own_cli("jobs", "wait", job.id, "--json").stdout)["state"] == "succeeded"
    own_cli("jobs", "wait", job.id, doomed.id, status=3)
    assert processes_of(home) == []


@pytest.mark.slow
def test_a_worker_joins_and_a_kill_leaves_no_process(own_cli, home):
    up, _ = bring_up(own_cli, "--workers", "1")
    joined = own_cli.start("worker", "--workers", "1")
    until(lambda: len(json.loads(own_cli("status", "--json").stdout)["workers"]) == 2, every=0.3)
    assert own_cli("status").stdout.count(" ok ") == 2
    joined.kill()
    os.killpg(up.pid, signal.SIGKILL)
    until(lambda: not processes_of(home), 15)
    own_cli("env", status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_command_leaves_no_process(own_cli, home, tmp_path, origin, number):
    add_light(own_cli, tmp_path)
    arguments = ("embed", origin.silent(), "-m", "light", "-o", tmp_path / "x.npy", "--allow-fetch", "127.0.0.1")
    command = own_cli.start(*arguments, stderr=subprocess.PIPE)
    until(lambda: origin.requests, 60)
    command.send_signal(number)
    assert b"Traceback" not in command.communicate(timeout=30)[1]
    assert command.returncode != 0
    until(lambda: not processes_of(home), 15 if number == signal.SIGKILL else 0)


def test_two_commands_at_once_in_an_empty_home_both_succeed(own_cli, home, tmp_path):
    model, preprocess = graphs.light(tmp_path)
    adding = [own_cli.start("models", "add", name, model, "--preprocess", preprocess) for name in "ab"]
    assert [each.wait(120) for each in adding] == [0, 0]
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "p.png").write_bytes(picture(seed))
    embedding = [own_cli.start("embed", tmp_path / name, "-m", name, "-o", tmp_path / f"out-{name}") for name in "ab"]
    assert [each.wait(120) for each in embedding] == [0, 0]
    for seed, name in enumerate("ab"):
        assert cosine(load_run(tmp_path / f"out-{name}")[0], graphs.light_embedding(picture(seed))) > 0.999
    until(lambda: not processes_of(home), 5)


@pytest.mark.slow
def test_the_default_model_is_added_on_first_use_and_matches_the_reference(own_cli, tmp_path, shared):
    names = (shared / "reference/photos.txt").read_text().split()[:12]
    done = own_cli("embed", *(shared / "photos" / name for name in names), "-o", tmp_path / "out")
    assert "Adding the default model" in done.stderr
    reference = np.load(shared / "reference/dinov2-small.npy")[: len(names)]
    assert min(map(cosine, load_run(tmp_path / "out")[0], reference, strict=True)) >= 0.999


@pytest.mark.slow
def test_the_library_gets_the_default_model_on_first_use_too(q):
    jobs = q.embed_many([picture(1), picture(1, kind="BMP"), picture(2)])
    first, same, other = (job.result(240) for job in jobs)
    assert (first.shape, jobs[0].status().model) == ((384,), "dinov2-small:1")
    assert cosine(first, same) > 0.9999 > cosine(first, other)


def test_a_users_own_tests_get_the_stack_from_the_fixture(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "def test_it(inferq_client):\n    assert len(inferq_client.workers()) == 1\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "words"),
    [
        (["jobs", "show", "nothing"], {}, 1, "There is no job nothing"),
        (["models", "show", "nothing"], {}, 1, "There is no model nothing"),
        (["models", "add", "x", "nothing.onnx"], {}, 1, "nothing.onnx"),
        (["jobs", "list", "--state", "lost"], {}, 2, "lost"),
        (["jobs", "list"], {"INFERQ_JOB_SECONDS": "soon"}, 1, "INFERQ_JOB_SECONDS is wrong"),
        (
            ["jobs", "list"],
            {"INFERQ_REDIS_URL": "redis://:hunter2@127.0.0.1:9/0"},
            1,
            "redis://127.0.0.1:9/0 is unavailable",
        ),
        (["worker", "--allow-fetch", "a b"], {}, 1, "is not a host"),
    ],
)
def test_errors_are_a_sentence(cli, arguments, variables, status, words):
    assert words in cli(*arguments, env=variables, status=status).stderr


def test_the_command_names_its_version(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version").stdout == f"inferq {project['version']}\n"
