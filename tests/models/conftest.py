import importlib

import pytest

from inferq.errors import InferqError
from inferq.uploads import UploadOptions
from inferq_models.formats.files import place
from inferq_models.upload.__main__ import Job, prepare
from inferq_models.upload.gather import localise
from tests.models import kit


@pytest.fixture(scope="session")
def upload(tmp_path_factory):
    """Prepares a source, given as its files by name or as a caller would name it, and returns its versions."""

    def run(source, *, name="m", preprocess=None, samples=None, max_bytes=2**35, local=None, **options):
        home = tmp_path_factory.mktemp("upload")
        staging = home / "staging"
        if isinstance(source, dict):
            kit.write(staging / "source", source)
        else:
            for relative, path in localise(source, home / "scratch", **(local or {})).items():
                place(path, staging / "source" / relative)
        kit.write(staging, {} if preprocess is None else {"preprocessor_config.json": preprocess})
        kit.write(staging / "samples", samples or {})
        return prepare(
            Job(name=name, staging=staging, out=home / "out", options=UploadOptions(**options), max_bytes=max_bytes)
        )

    return run


@pytest.fixture(scope="session")
def refusal(upload):
    """The message with which an upload is refused."""

    def run(source, code="bad_model", **options):
        with pytest.raises(InferqError) as caught:
            upload(source, **options)
        assert caught.value.code == code, caught.value
        return caught.value.message

    return run


@pytest.fixture(scope="session")
def from_hub(upload):
    def run(repository, **options):
        try:
            return upload(f"hf:{repository}", **options)
        except InferqError as error:
            if error.code == "fetch_failed":
                pytest.skip(f"needs the Hugging Face hub: {error}")
            raise

    return run


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs the export extra")
    importlib.import_module("inferq_models.export")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the export extra")
