import shutil
from pathlib import Path

import pytest

from inferq import Client
from inferq_ops.stack import LocalStack
from tests.support import graphs
from tests.support.processes import until
from tests.support.stacks import redis_of
from tests.support.store_proxy import StoreProxy

FAULTY_CONFIG = """
backend: "python"
max_batch_size: 16
input [ { name: "file" data_type: TYPE_STRING dims: [ 1 ] } ]
output [ { name: "length" data_type: TYPE_FP32 dims: [ 2 ] } ]
"""


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    """A stack to be cruel to. It has the models `light`, `add-sub` and `faulty`, and no workers."""
    folder = tmp_path_factory.mktemp("faults")
    (folder / "faulty/1").mkdir(parents=True)
    (folder / "faulty/config.pbtxt").write_text(FAULTY_CONFIG)
    shutil.copy(Path(__file__).with_name("faulty_model.py"), folder / "faulty/1/model.py")
    with LocalStack(home=folder / "home", workers=0, allow_python_models=True) as bare:
        with LocalStack(bare.settings), Client(bare.settings) as client:
            graphs.add_basics(client, folder)
            client.models.upload("faulty", folder / "faulty").result(120)
        yield bare


@pytest.fixture
def q(stack):
    stack.services.wait_until_ready()
    redis_of(stack).flushall()
    with Client(stack.settings) as client:
        yield client


@pytest.fixture
def hire(q, cli):
    """Starts `inferq worker` with short leases, and answers its supervisor once it is ready."""

    def start(env=None, stderr=None, **settings):
        settings = {"lease_seconds": 2, "fetch_allow": "127.0.0.0/8", "allow_python_models": 1} | settings
        env = {f"INFERQ_{name.upper()}": str(value) for name, value in settings.items()} | (env or {})
        supervisor = cli.start("worker", "--workers", 1, env=env, stderr=stderr)
        until(lambda: any(f"-{supervisor.pid}-" in worker.name for worker in q.workers()), 60)
        return supervisor

    return start


@pytest.fixture
def order(tmp_path):
    """Makes inputs that tell the faulty model what to do. `runs()` has the batch size of each such run so far."""

    def make(action):
        return f"!{action} {tmp_path / 'journal'}".encode()

    (tmp_path / "journal").touch()
    make.runs = lambda: list(map(int, (tmp_path / "journal").read_text().split()))
    return make


@pytest.fixture
def store(stack):
    """A proxy before the stack's S3, for workers that are hired with `s3_endpoint=store.url`."""
    with StoreProxy(stack.settings.s3_endpoint) as proxy:
        yield proxy


@pytest.fixture
def listed(tmp_path):
    def write(urls):
        (tmp_path / "urls.txt").write_text("".join(f"{url}\n" for url in urls))
        return tmp_path / "urls.txt"

    return write
