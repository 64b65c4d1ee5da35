import pytest

from inferq import Client, InferqError
from inferq.uploads import UploadOptions
from inferq_models.upload.__main__ import Job, prepare
from inferq_ops.stack import LocalStack
from tests.models.kit import write

OPTIONS = {"allow_python_models": True, "fetch_allow": ["127.0.0.1"], "grace_seconds": 1}


@pytest.fixture(scope="session")
def python_stack(tmp_path_factory):
    with LocalStack(home=tmp_path_factory.mktemp("home"), **OPTIONS) as stack:
        yield stack


@pytest.fixture(scope="session")
def client(python_stack):
    with Client(python_stack.settings) as client:
        yield client


@pytest.fixture(scope="session")
def add(client, tmp_path_factory):
    """Uploads files, given by their names, and answers what was added."""

    def run(name, files, **options):
        return client.models.upload(name, write(tmp_path_factory.mktemp("source"), files), **options).result(120)

    return run


@pytest.fixture
def check(tmp_path_factory):
    """Checks an upload as a worker would, but in this process, and answers the specs."""

    def run(files, samples=None, allow_python=True, **options):
        home = tmp_path_factory.mktemp("upload")
        write(home / "source", files)
        write(home / "samples", samples or {})
        job = Job(name="m", staging=home, out=home / "out", allow_python=allow_python, options=UploadOptions(**options))
        return [each.spec for each in prepare(job)]

    return run


@pytest.fixture
def refusal(check):
    def run(files, code="bad_model", **options):
        with pytest.raises(InferqError) as caught:
            check(files, **options)
        assert caught.value.code == code, caught.value
        return caught.value.message

    return run
