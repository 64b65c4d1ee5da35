"""Flower, the doctor, the compose file, and the packages."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

from inferq import Client, Settings
from inferq_ops.stack import programs
from inferq_ops.stack.services import free_port
from tests.support import graphs
from tests.support.pictures import picture
from tests.support.processes import INFERQ, Command, until
from tests.support.servers import Servers, answers

ROOT = Path(__file__).parents[2]


def get(url, authorization=None, data=None):
    """The status and the body."""
    request = urllib.request.Request(url, data, {"Authorization": authorization} if authorization else {})
    try:
        with urllib.request.urlopen(request, timeout=30) as answer:
            return answer.status, answer.read().decode(errors="replace")
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def basic(password):
    return "Basic " + base64.b64encode(f"inferq:{password}".encode()).decode()


def test_flower_shows_workers_and_failed_jobs_but_no_secrets(cli, q, origin, stack):
    assert "needs a password" in cli("flower", status=1).stderr
    port, login = free_port(), basic("open sesame")
    cli.start("flower", "--port", port, env={"INFERQ_FLOWER_PASSWORD": "open sesame"})
    base = f"http://127.0.0.1:{port}"
    until(lambda: answers(f"{base}/healthcheck"))
    assert {get(f"{base}/{page}")[0] for page in ("", "tasks", "metrics", "api/tasks")} == {401}

    def tasks():
        return json.loads(get(f"{base}/api/tasks", login)[1])

    until(lambda: q.infer("add-sub", {"a": [[7] * 16], "b": [[7] * 16]}).wait(30) and tasks(), every=0.3)
    good = q.embed(origin.url(1) + "?sig=hunter2", "light")
    _, bad = q.embed_many([origin.url(2), origin.base + "/gone?sig=hunter2"], "light")
    until(lambda: [tasks().get(job.id, {}).get("state") for job in (good, bad)] == ["SUCCESS", "FAILURE"], every=0.2)
    shown = tasks()
    assert (shown[good.id]["name"], shown[good.id]["args"]) == ("inferq.embed", "light:1, 1 job")
    assert shown[good.id]["runtime"] > 0
    assert "fetch_failed" in shown[bad.id]["exception"]
    (worker,) = q.workers()
    assert worker.name.startswith("cpu-")
    until(lambda: worker.name in get(f"{base}/api/workers?refresh=1", login)[1])
    pages = [
        "",
        "broker",
        f"worker/{worker.name}",
        f"task/{bad.id}",
        "api/tasks",
        "api/workers",
        f"api/task/result/{bad.id}",
    ]
    for page in pages:
        status, text = get(f"{base}/{page}", login)
        assert status == 200, page
        assert not any(secret in text for secret in ("hunter2", stack.services.secrets.redis_password)), page
    assert get(f"{base}/api/worker/shutdown/{worker.name}", login, b"")[0] == 403


def test_celerys_own_remote_control_reaches_workers_and_cancels_jobs(q, stack, origin):
    import celery

    control = celery.Celery(broker=stack.settings.redis_url, set_as_current=False).control
    assert control.ping(timeout=10, limit=1) == [{q.workers()[0].name: {"ok": "pong"}}]
    job = q.embed(origin.silent(), "light")
    control.revoke(job.id)
    assert job.wait(3).state == "cancelled"


def findings(done):
    return {each["check"]: each for each in json.loads(done.stdout)}


def test_the_doctor_passes_a_sound_stack_with_no_gpu_and_no_model(cli, own_cli):
    assert findings(cli("doctor", "--json"))["A real job"]["status"] == "ok"
    assert "there is no model yet" in own_cli("doctor").stdout


def test_the_doctor_gives_a_remedy_for_each_fault(cli, tmp_path):
    (tmp_path / "onnxruntime-1.0.dist-info").mkdir()
    (tmp_path / "onnxruntime-1.0.dist-info/METADATA").write_text("Name: onnxruntime\nVersion: 1.0\n")
    (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    with Servers(tmp_path) as servers:
        careless = servers.redis("appendonly no", "maxmemory-policy allkeys-lru")
        env = {"INFERQ_REDIS_URL": servers.redis_url(careless), "PYTHONPATH": str(tmp_path)}
        found = findings(cli("doctor", "--json", env=env, status=1))
    failed = {name: each["remedy"] for name, each in found.items() if each["status"] == "failed"}
    assert failed.keys() == {"Redis eviction", "Redis persistence", "ONNX Runtime", "Workers"}
    assert all(failed.values())
    assert (
        findings(cli("doctor", "--json", env={"AWS_SECRET_ACCESS_KEY": "wrong"}, status=1))["S3"]["status"] == "failed"
    )


def test_logs_carry_the_job_id_as_json(cli, stack, tmp_path):
    env = {"INFERQ_LOG_FORMAT": "json"}
    with (tmp_path / "log").open("w") as log, Client(stack.settings, pool="logged") as q:
        worker = cli.start("worker", "--pool", "logged", env=env, stderr=log)
        failed = q.embed(b"junk", "light").wait(60)
        worker.terminate()
        worker.wait(30)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert any(line.get("job") == failed.id and "bad_image" in line["message"] for line in lines)


def test_a_librarys_warning_is_a_line_of_json_too():
    code = "import warnings; from inferq_worker import logs; logs.configure('w', 'json'); warnings.warn('Too old')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Too old" in json.loads(done.stderr)["message"]


@pytest.fixture
def project(tmp_path):
    """A copy of the compose file with a generated .env."""
    for name in ("docker-compose.yml", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    compose = [programs.installed("docker-compose", "docker-compose"), "--profile", "gpu", "config"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("INFERQ_")}
    refused = subprocess.run(compose, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (refused.returncode != 0, "run make .env" in refused.stderr) == (True, True)
    subprocess.run(["make", ".env"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    return yaml.safe_load(subprocess.run(compose, cwd=tmp_path, env=env, check=True, capture_output=True).stdout)


def test_the_compose_services_work_with_their_own_commands_and_variables(project, tmp_path):
    services = project["services"]
    for service in services.values():
        assert service["restart"] == "unless-stopped"
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
    assert int(services["worker"]["stop_grace_period"].removesuffix("s")) > Settings().grace_seconds + 5
    ports = {port: str(free_port()) for port in ("6379", "9000", "8000", "8001", "5555")}

    def local(text):
        """Containers' names, addresses, ports and folders, as they are on this machine."""
        text = re.sub(r"(?<=[@/])(redis|minio)(?=:)|0\.0\.0\.0|^(?=:9000)", "127.0.0.1", text)
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda found: ports[found[0]], text).replace(
            "/data", f"{tmp_path}/data"
        )

    redis_server = programs.redis_server()
    path = os.pathsep.join([str(Path(INFERQ).parent), str(redis_server.parent), os.environ["PATH"]])
    entries = {"redis": [], "minio": [programs.minio()], "worker": [INFERQ], "gateway": [INFERQ], "flower": [INFERQ]}
    services["redis"]["command"][:1] = [str(redis_server), "--bind", "127.0.0.1"]
    with Servers(tmp_path) as servers:
        for name, entry in entries.items():
            env = Command(PATH=path, INFERQ_HOME=tmp_path / name).env
            env |= {key: local(value) for key, value in services[name]["environment"].items()}
            servers.start(*entry, *map(local, services[name]["command"]), env=env, port=None)
            kind, *words = map(local, services[name]["healthcheck"]["test"])
            check = words if kind == "CMD" else ["sh", "-c", *words]
            if shutil.which(check[0], path=path):
                until(lambda c=check, e=env: not subprocess.run(c, env=e, capture_output=True).returncode, 60, 0.3)
        with Client(Settings().joining(env)) as q:
            graphs.add_basics(q, tmp_path)
            job = q.embed(picture(1), "light")
            job.result(30)
        url = f"http://127.0.0.1:{ports['8000']}/v1/jobs/{job.id}"
        assert get(url)[0] == 401
        (link,) = re.findall(r'"(http[^"]+)"', get(url, f"Bearer {env['INFERQ_TOKEN']}")[1])
        assert "NUMPY" in get(link)[1]
        assert get(f"http://127.0.0.1:{ports['5555']}/", basic(env["INFERQ_FLOWER_PASSWORD"]))[0] == 200


def test_the_client_package_has_the_clients_dependencies_and_no_others():
    whole, alone = (
        tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in (".", "producer")
    )
    assert alone["version"] == whole["version"]
    assert alone["dependencies"] == whole["dependencies"][: len(alone["dependencies"])]
    assert whole["dependencies"][len(alone["dependencies"])].startswith("aiohttp")


def test_importing_the_client_loads_nothing_heavy_and_starts_nothing():
    program = "from inferq import Client; import sys, threading; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert threads == "1"
    assert not {"boto3", "celery", "kombu", "onnxruntime", "PIL", "pyarrow"} & set(modules)


def test_an_app_with_its_own_celery_is_not_disturbed(q, stack):
    import celery
    from celery.contrib.testing.worker import start_worker

    app = celery.Celery("theirs", broker=stack.settings.redis_url, backend=stack.settings.redis_url)

    @app.task(name="theirs.embed")
    def embed(seed):
        return q.embed(picture(seed), "light").result(30).shape

    with start_worker(app, perform_ping_check=False):
        assert [embed.delay(seed).get(30) for seed in range(3)] == [[24]] * 3
    assert celery.current_app.main == "theirs"
