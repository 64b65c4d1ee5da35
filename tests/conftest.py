import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import graphs, texts
from tests.support.origin import Origin
from tests.support.processes import Command

os.environ.update(ORT_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1")
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # Time for a slow mirror. Over 24 days, httpcore2 2.19 overflows.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    for name, default in {"jobs": 1200, "rows": 1500, "faults": 8, "seed": 1}.items():
        parser.addoption(f"--chaos-{name}", type=int, default=default)
    parser.addoption("--stand-ins", action="store_true", help="make base images from Debian and conda-forge")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all that the tests import.


@pytest.fixture(scope="session")
def shared():
    """The folder of photos, reference embeddings and tricky images that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("needs ../shared, whose photos belong to other people and are not part of the project")
    return folder


@pytest.fixture(scope="session")
def inferq_options():
    return {"download_seconds": 4, "outage_seconds": 1, "fetch_allow": ["127.0.0.1"]}


@pytest.fixture(scope="session")
def stack(inferq_stack, tmp_path_factory):
    """The shared stack, with the models `light` and `add-sub`."""
    from inferq import Client

    with Client(inferq_stack.settings) as client:
        graphs.add_basics(client, tmp_path_factory.mktemp("models"))
    return inferq_stack


@pytest.fixture(scope="session")
def text_models(stack, tmp_path_factory):
    """Adds `words`, which embeds texts, and `judge`, a cross-encoder, to the shared stack."""
    from inferq import Client

    with Client(stack.settings) as client:
        uploads = [
            client.models.upload("words", texts.tiny_bert(tmp_path_factory.mktemp("words")), precision="fp32"),
            client.models.upload("judge", texts.tiny_bert(tmp_path_factory.mktemp("judge"), reranks=True)),
        ]
        for job in uploads:
            job.result(120)


@pytest.fixture
def q(stack, inferq_client):
    return inferq_client


@pytest.fixture
def origin():
    with Origin() as server:
        yield server


@pytest.fixture
def cli(stack):
    """The command, aimed at the shared stack as at any deployment."""
    with Command.aimed_at(stack) as command:
        yield command


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def own_cli(home):
    """The command in an empty home, where it starts a stack for itself."""
    command = Command(INFERQ_HOME=home)
    yield command
    command.close()
