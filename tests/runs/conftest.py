import csv
import json
import uuid
from pathlib import Path

import numpy as np
import pytest

import inferq
from inferq_ops.stack import LocalStack
from tests.runs.catalogue import Shop
from tests.support import graphs
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.processes import Command


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def s3_out(stack, monkeypatch):
    """A fresh prefix, which `load_run` in this process can reach too."""
    for name, value in stack.variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://inferq/runs/{uuid.uuid4().hex}"


@pytest.fixture
def listed(tmp_path):
    def write(lines, name="urls.txt"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return tmp_path / name

    return write


@pytest.fixture
def gated(origin):
    """URLs of pictures. Those from `held` on are not answered until `origin.open` is set again."""

    def urls(count, held):
        origin.open.clear()
        return [origin.add(f"/free/{n}.png", picture(n)) if n < held else origin.url(n) for n in range(count)]

    return urls


@pytest.fixture
def check():
    def check_run(out, seeds):
        """Asserts that the run holds the picture `seeds[row]` for each row that has one, and nothing else."""
        vectors, table = inferq.load_run(out)
        rows = [row for row, seed in enumerate(seeds) if seed is not None]
        assert table["row"].to_pylist() == rows
        assert (vectors.shape, vectors.dtype) == ((len(rows), 24), np.float32)
        for row, vector in zip(rows, vectors, strict=True):
            assert cosine(vector, light_embedding(picture(seeds[row]))) > 0.999, row
        if isinstance(out, Path):
            with (out / "failures.csv").open(newline="") as file:
                failed = [int(each["row"]) for each in csv.DictReader(file)]
            assert failed == [row for row, seed in enumerate(seeds) if seed is None]
        return table

    return check_run


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A stack whose worker and Redis a test may harm."""
    options = {"fetch_allow": ["127.0.0.1", "s3://inferq/pictures"], "lease_seconds": 3, "grace_seconds": 0.2}
    with LocalStack(home=tmp_path_factory.mktemp("fragile"), **options) as stack:
        with inferq.Client(stack.settings) as client:
            graphs.add_basics(client, tmp_path_factory.mktemp("models"))
        yield stack


@pytest.fixture
def fragile_cli(fragile):
    with Command.aimed_at(fragile) as command:
        yield command


@pytest.fixture
def as_first_release():
    """Takes out of a local output the fields that the first release did not write."""

    def strip(out):
        for path in [out / "run.json", *out.glob(".parts/*.json")]:
            fields = json.loads(path.read_text())
            for name in ("stamps", "stored_bytes", "journal", "chunk_bytes"):
                fields.pop(name, None)
            path.write_text(json.dumps(fields))

    return strip


@pytest.fixture
def shop(origin, tmp_path):
    return Shop(origin, tmp_path, 12)
