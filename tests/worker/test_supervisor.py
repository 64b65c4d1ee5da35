"""Workers and GPUs that fail, beside others that do not."""

import json
import subprocess
import sys

import psutil
import pytest

from inferq_worker.host import assignments
from tests.support.pictures import picture
from tests.support.processes import until
from tests.worker.conftest import FIRST, SECOND, STANDINS


def health(reports):
    return {worker.device: worker.health for worker in reports()}


def embeds_on(q):
    return q.embed(picture(1), "light", reuse=False).wait(60).device


def standins(folder):
    return {"PYTHONPATH": f"{STANDINS}/nvml:{STANDINS}/cuda", "STANDIN": str(folder)}


def plan(folder, count, **env):
    script = f"""from inferq_worker.host import assignments
print(__import__("json").dumps([[each.gpu, each.gpu_bytes] for each in assignments.plan({count}, ["default"])]))"""
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=standins(folder) | env))


@pytest.mark.slow
def test_a_lost_gpu_stops_no_other_and_is_used_once_it_is_back(gpu_workers, tmp_path):
    (tmp_path / "lost-0").touch()
    q, reports = gpu_workers("--workers", "2", count=2)
    assert health(reports) == {"cuda:0": "unhealthy", "cuda:1": "ok"}
    assert "GPU 0 does not answer (GPU is lost)" in reports()[0].problem
    assert embeds_on(q) == "cuda:1"
    (tmp_path / "lost-0").unlink()
    until(lambda: health(reports) == {"cuda:0": "ok", "cuda:1": "ok"}, 60)
    first, second = reports()
    assert psutil.Process(first.pid).environ()["CUDA_VISIBLE_DEVICES"] == FIRST

    (tmp_path / f"broken-{SECOND}").touch()
    psutil.Process(second.pid).kill()
    until(lambda: health(reports) == {"cuda:0": "ok", "cuda:1": "unhealthy"}, 60)
    assert (embeds_on(q), reports()[0].pid) == ("cuda:0", first.pid)
    (tmp_path / f"broken-{SECOND}").unlink()
    until(lambda: health(reports) == {"cuda:0": "ok", "cuda:1": "ok"}, 60)


def test_the_command_fails_with_the_cause_if_no_gpu_works(cli, tmp_path):
    (tmp_path / "no-code").touch()
    for options in ["--workers", "2"], ["--workers", "1", "--tensorrt"]:
        refused = cli("worker", *options, env=standins(tmp_path), status=1, timeout=90).stderr
        assert "has no code for this GPU's architecture" in refused
    (tmp_path / "lost-0").touch(), (tmp_path / "lost-1").touch()
    assert "GPU 1 does not answer" in cli("worker", env=standins(tmp_path), status=1).stderr


@pytest.mark.slow
def test_a_lost_gpu_takes_no_process_from_one_that_works(tmp_path):
    (tmp_path / "lost-0").touch()
    assert [gpu for gpu, _ in plan(tmp_path, 1)] == [SECOND]
    assert [gpu for gpu, _ in plan(tmp_path, 3, CUDA_VISIBLE_DEVICES=f"{FIRST},{SECOND}")] == [SECOND, SECOND, FIRST]


def test_every_slice_and_a_gpu_without_memory_of_its_own_get_a_limit(gpu_workers, tmp_path):
    (tmp_path / "mig-0").touch(), (tmp_path / "shared-1").touch()
    shared = pytest.approx(0.85 * assignments.usable_memory() / 2)
    assert plan(tmp_path, 3) == [["MIG-small", 0.85 * 4e9], ["MIG-large", 0.85 * 8e9], [SECOND, shared]]
    _, reports = gpu_workers("--workers", "1", count=1, CUDA_VISIBLE_DEVICES="MIG-large")
    assert psutil.Process(reports()[0].pid).environ()["CUDA_VISIBLE_DEVICES"] == "MIG-large"
    asked = [json.loads(line)["CUDAExecutionProvider"] for line in (tmp_path / "sessions").read_text().splitlines()]
    assert {each["gpu_mem_limit"] for each in asked} == {"6800000000"}


@pytest.mark.slow
def test_a_worker_that_keeps_dying_with_no_job_is_started_less_often(gpu_workers, capfd):
    _, reports = gpu_workers("--cpu", "--workers", "1", count=1)
    killed = set()
    for _ in range(3):
        (pid,) = until(lambda: {each.pid for each in reports() if each.health == "ok"} - killed, 60)
        killed.add(pid)
        psutil.Process(pid).kill()
    (problem,) = until(lambda: [each.problem for each in reports() if each.health == "unhealthy"])
    assert "keeps ending" in problem
    assert "SIGKILL" in problem
    assert [line.rpartition(" in ")[2] for line in capfd.readouterr().err.splitlines() if "another" in line] == [
        *("0.1 s.", "0.3 s.", "0.9 s.")
    ]


def test_an_engine_that_was_cut_short_is_built_again(gpu_workers, stack):
    q, reports = gpu_workers("--tensorrt", "--workers", "1", count=1)
    assert embeds_on(q) == "cuda:0"
    engines = list((stack.settings.home / "cache" / "engines").rglob("*.engine"))
    for engine in engines:
        engine.write_text("who")
    psutil.Process(reports()[0].pid).kill()
    assert q.embed(picture(1), "light", reuse=False).wait(60).state == "succeeded"
    assert "whole" in {engine.read_text() for engine in engines}


@pytest.mark.parametrize(
    ("module", "heavy"), [("inferq_worker.main", ["onnx", "pyarrow"]), ("inferq_ops.foreground", ["numpy", "celery"])]
)
def test_a_process_starts_without_the_libraries_that_it_may_never_need(module, heavy):
    program = f"import sys, {module}; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
