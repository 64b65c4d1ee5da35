"""An INFERQ_HOME whose disk fills up."""

import json
import subprocess
import sys

import pytest

from inferq import Client, InferqError
from inferq.settings import Settings
from tests.support import graphs
from tests.support.disks import small_disk
from tests.support.pictures import cosine, picture
from tests.support.processes import Command, processes_of, until


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", "size=64m") as made:
        yield made


@pytest.fixture
def cli(disk):
    command = Command(INFERQ_HOME=disk.path / "home")
    yield command
    command.close()


def run(cli, disk, *arguments):
    command = cli.start(*arguments, prefix=disk.prefix, stderr=subprocess.PIPE, text=True)
    said = command.communicate(timeout=30)[1]
    return command.returncode, said


@pytest.mark.slow
def test_up_says_that_the_disk_is_full_and_goes_on_once_there_is_room(cli, disk, tmp_path, origin):
    home, notice, log = disk.path / "home", disk.outside / "home/up.json", tmp_path / "up.log"
    with log.open("w") as file:
        up = cli.start("up", "--cpu", "--workers", 1, "--allow-fetch", "127.0.0.1", prefix=disk.prefix, stderr=file)
    until(notice.exists, 90)
    with Client(Settings.load(home=tmp_path).joining(json.loads(notice.read_text()))) as q:
        model, preprocess = graphs.light(tmp_path)
        q.models.upload("light", model, preprocess=preprocess).result(60)
        origin.open.clear()
        jobs = q.embed_many(map(origin.url, range(5)), "light")
        disk.fill()
        with pytest.raises(InferqError):
            q.embed_many([picture(seed) for seed in range(10, 20)], "light")
        processes_of(home, "minio server")[0].kill()
        until(lambda: f"{home}, is on a disk that is full" in log.read_text())
        assert f"{home}, is on a disk that is full" in run(cli, disk, "status")[1]
        origin.open.set()
        disk.empty()
        until(lambda: "are working again" in log.read_text())
        for seed, job in enumerate(jobs):
            assert cosine(job.result(60), graphs.light_embedding(picture(seed))) > 0.999

        (daemon,) = processes_of(home, "stack/daemon.py")
        daemon.kill()
        until(lambda: set(processes_of(home, "stack/daemon.py")) - {daemon})
        until((disk.outside / "home/services.json").exists)
        assert q.embed(picture(7), "light").wait(60).state == "succeeded"
    up.terminate()
    assert up.wait(60) == 0
    assert processes_of(home) == []


@pytest.mark.parametrize("arguments", [("up",), ("models", "list")])
def test_a_command_in_a_full_home_fails_with_that_cause(cli, disk, arguments):
    disk.fill()
    status, said = run(cli, disk, *arguments)
    assert status == 1
    assert f"{disk.path / 'home'}, is on a disk that is full" in said
    assert processes_of(disk.path / "home") == []


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    script = """import pathlib, resource, sys
from inferq.host.home import write_whole
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_whole(pathlib.Path(sys.argv[1]), bytes(1000))"""
    said = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True).stderr
    assert f"File too large: '{path}'" in said
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"kept": "old"}
