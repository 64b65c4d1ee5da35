"""Both images are built, and the compose file's services run as containers."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from inferq import Client
from inferq_ops.stack.services import free_port
from tests.containers.engine import Engine, run
from tests.support import graphs
from tests.support.checks import assert_right, assert_run_right
from tests.support.pictures import picture
from tests.support.processes import until

pytestmark = pytest.mark.containers

ROOT = Path(__file__).parents[2]
PROJECT = "inferq-test"
MEMORY = 1 << 30


@pytest.fixture(scope="module")
def engine():
    assert shutil.which("podman"), "These tests need podman and runc, and debootstrap for --stand-ins."
    with tempfile.TemporaryDirectory(prefix="inferq-") as folder, Engine(Path(folder)) as started:
        yield started


@pytest.fixture(scope="module")
def build(engine, pytestconfig):
    base = ["--build-arg", f"BASE={engine.stand_in('python')}"] if pytestconfig.getoption("stand_ins") else []

    def target(name):
        image = f"localhost/inferq-test-{name}"
        files = "-f", ROOT / "ops/Dockerfile", "--ignorefile", ROOT / "ops/Dockerfile.dockerignore"
        engine.podman("build", "--network=host", "--layers", *files, *base, "--target", name, "-t", image, ROOT)
        print(f"The {name} image has {engine.inspect(image)['Size'] / 1e9:.2f} GB.")
        return image

    return target


class Fleet:
    """The project's own compose file, with built images, free ports and a memory limit."""

    def __init__(self, engine, image, stand_ins):
        self.engine, self.folder = engine, engine.folder / "project"
        self.folder.mkdir()
        for name in ("docker-compose.yml", "Makefile"):
            shutil.copy(ROOT / name, self.folder)
        run("make", ".env", cwd=self.folder)
        self.ports = {port: free_port() for port in (6379, 9000, 8000, 8001, 5555)}
        with (self.folder / ".env").open("a") as file:
            file.write(f"COMPOSE_PROJECT_NAME={PROJECT}\nINFERQ_APP_TOKENS=shop:secret-of-the-shop\n")
            file.write(f"INFERQ_S3_PUBLIC_ENDPOINT={self.url(9000)}\n")
        self.env = dict(line.split("=", 1) for line in (self.folder / ".env").read_text().splitlines())
        text = (self.folder / "docker-compose.yml").read_text()
        for port, free in self.ports.items():
            text = text.replace(f'"127.0.0.1:{port}:', f'"127.0.0.1:{free}:')
        (self.folder / "docker-compose.yml").write_text(text)
        services = {name: {"image": image, "mem_limit": MEMORY} for name in ("worker", "gateway", "flower")}
        services |= {name: {"image": engine.stand_in(name)} for name in ("redis", "minio") if stand_ins}
        (self.folder / "docker-compose.override.yml").write_text(yaml.safe_dump({"services": services}))

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def compose(self, *arguments):
        return self.engine.compose(self.folder, *arguments)

    def up(self, *arguments):
        self.compose("up", "-d", "--no-build", "--no-recreate", "--wait", "--wait-timeout", "180", *arguments)

    def containers(self, service):
        return self.compose("ps", "-q", service).split()

    def client(self):
        return Client(
            redis_url=f"redis://:{self.env['REDIS_PASSWORD']}@127.0.0.1:{self.ports[6379]}/0",
            s3_endpoint=self.url(9000),
            aws_access_key_id="inferq",
            aws_secret_access_key=self.env["MINIO_PASSWORD"],
        )


@pytest.fixture(scope="module")
def fleet(engine, build, pytestconfig):
    started = Fleet(engine, build("cpu"), pytestconfig.getoption("stand_ins"))
    engine.keep_checking_health(PROJECT)
    try:
        started.up()
        with started.client() as q:
            graphs.add_basics(q, started.folder)
        yield started
    finally:
        logs = started.compose("logs")
        started.compose("down", "--volumes")
    assert "Traceback" not in logs, logs[-5000:]


@pytest.fixture
def q(fleet):
    with fleet.client() as client:
        yield client


@pytest.mark.parametrize("service", ["worker", "gateway", "flower"])
def test_each_service_is_healthy_limited_and_not_root(fleet, engine, service):
    (name,) = fleet.containers(service)
    engine.podman("healthcheck", "run", name)
    assert engine.podman("exec", name, "id", "-u").strip() == "10001"
    assert engine.inspect(name)["HostConfig"]["Memory"] == MEMORY


def test_a_job_goes_through_the_gateway_and_its_link_works(fleet):
    with httpx.Client(headers={"authorization": "Bearer secret-of-the-shop"}, timeout=90, trust_env=False) as http:
        job = http.post(f"{fleet.url(8000)}/v1/jobs/embed?model=light", files={"file": picture(1)}).json()
        ended = http.get(f"{fleet.url(8000)}/v1/jobs/{job['id']}?wait=60").json()
    assert (ended["state"], ended["app"]) == ("succeeded", "shop")
    assert httpx.get(ended["link"], trust_env=False).content.startswith(b"\x93NUMPY")
    login = "inferq", fleet.env["INFERQ_FLOWER_PASSWORD"]
    until(lambda: job["id"] in httpx.get(f"{fleet.url(5555)}/api/tasks", auth=login, trust_env=False).text)


def test_a_bulk_run_from_the_hosts_files(q, tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(600):
        (tmp_path / f"photos/{seed:03}.png").write_bytes(picture(seed))
    q.bulk(tmp_path / "photos", tmp_path / "out", "light").wait(120)
    assert_run_right(tmp_path / "out", range(600))


def test_a_picture_too_large_for_the_memory_limit_fails_alone(q):
    before = {worker.pid for worker in q.workers()}
    large, small = q.embed(picture(0, (15_000, 15_000), "WEBP"), "light"), q.embed(picture(2), "light")
    assert large.wait(120).error.code == "too_large"
    assert_right([small], [2])
    assert {worker.pid for worker in q.workers()} == before


def test_the_doctor_passes_inside_a_worker(fleet, engine):
    findings = json.loads(engine.podman("exec", fleet.containers("worker")[0], "inferq", "doctor", "--json"))
    assert {each["check"]: each["status"] for each in findings}["A real job"] == "ok"


def test_no_job_is_lost_in_a_scale_up_and_a_rolling_restart(fleet, engine, q):
    fleet.up("--scale", "worker=2")
    assert len({worker.name.partition("@")[2] for worker in q.workers()}) == 2
    jobs, seeds = [], []
    for name in fleet.containers("worker"):
        stopping = subprocess.Popen(["podman", "stop", name], env=engine.env, stdout=subprocess.DEVNULL)
        while stopping.poll() is None or len(jobs) < 200:
            some = range(1000 + len(jobs), 1020 + len(jobs))
            jobs += q.embed_many(list(map(picture, some)), "light")
            seeds += some
        assert engine.inspect(name)["State"]["ExitCode"] == 0
        engine.podman("rm", name)
        fleet.up("--scale", "worker=2")
    assert_right(jobs, seeds)


def test_queued_jobs_and_models_outlive_a_restart_of_everything(fleet, q):
    fleet.compose("stop", "worker")
    job = q.embed(picture(3), "light")
    fleet.compose("down")
    fleet.up()
    assert_right([q.job(job.id)], [3])


def test_the_gpu_image_has_its_libraries_and_never_falls_back_on_the_cpu(engine, build):
    start = "run", "--rm", "--network=none"
    image, program = (
        build("gpu"),
        "import cupy, nvidia.nvimgcodec, onnxruntime as o; print(o.get_available_providers())",
    )
    assert "CUDAExecutionProvider" in engine.podman(*start, "--entrypoint=python", image, "-c", program)
    refused = subprocess.run(["podman", *start, image], env=engine.env, capture_output=True, text=True)
    assert refused.returncode != 0
    assert "GPU" in refused.stderr
