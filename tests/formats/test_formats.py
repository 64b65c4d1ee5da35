"""What earlier releases stored still opens. The samples are never edited; a new format gets a folder of its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from inferq import InferqError, iter_changes, load_run
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.stacks import redis_of, s3_of

HERE = Path(__file__).parent
SAMPLES = sorted(each.parent for each in HERE.glob("format-*/bucket"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, stack):
    """The sample's folder, with its `bucket` in the stack's S3."""
    for path in (request.param / "bucket").rglob("*"):
        if path.is_file():
            key = path.relative_to(request.param / "bucket").as_posix()
            s3_of(stack).put_object(Bucket="inferq", Key=key, Body=path.read_bytes())
    return request.param


def assert_embeds(vector, seed):
    assert cosine(vector, light_embedding(picture(seed))) > 0.999


def test_models_aliases_and_keys(q, sample):
    assert q.models.get("old-alias").ref == "old:1"
    assert_embeds(q.embed(picture(9), "old").result(30), 9)
    assert_embeds(q.embeddings.get("old", "sku 1/é"), 1)


def test_finished_records(q, stack, sample):
    jobs = {}
    for name, record in json.loads((sample / "records.json").read_text()).items():
        jobs[name] = q.job(json.loads(record)["task_id"])
        redis_of(stack).set(f"celery-task-meta-{jobs[name].id}", record, ex=60)
    assert_embeds(jobs["embed"].result(), 1)
    assert jobs["infer"].result()["embedding"].shape == (1, 24)
    assert jobs["upload"].result().ref == "old:1"
    assert [jobs[name].status().error.code for name in ("failed", "cancelled")] == ["bad_image", "cancelled"]


def test_queued_jobs(q, stack, sample):
    queued = json.loads((sample / "queued.json").read_text())
    redis_of(stack).mset({f"celery-task-meta-{name}": record for name, record in queued["records"].items()})
    redis_of(stack).lpush("inferq.default", *queued["messages"])
    first, second, tensors = (q.job(name).result(30) for name in queued["records"])
    assert_embeds(first, 2)
    assert_embeds(second, 3)
    np.testing.assert_array_equal(tensors["embedding"], np.zeros((1, 24)))


def test_a_run_opens_and_resumes(q, sample, tmp_path):
    out = shutil.copytree(sample / "run", tmp_path / "run")
    progress = q.bulk(sample / "run.csv", out).wait(60)
    assert (progress.resumed, progress.embedded, progress.failed) == (3, 2, 1)
    vectors, table = load_run(out)
    assert table.select(["row", "id"]).to_pydict() == {"row": [0, 2], "id": ["001", "003"]}
    assert_embeds(vectors[1], 5)


def test_a_newer_format_is_named(q, stack):
    redis_of(stack).set("celery-task-meta-newer", '{"status":"SUCCESS","task_id":"newer","format":2}', ex=60)
    with pytest.raises(InferqError, match="has format 2"):
        q.job("newer").status()


def test_a_run_is_updated(q, sample, origin, tmp_path):
    out, (_, before) = shutil.copytree(sample / "run", tmp_path / "run"), load_run(sample / "run")
    rows = [f"003,{before['source'][1]}", f"004,{origin.url(8)}"]
    (tmp_path / "today.csv").write_text("\n".join(["id,url", *rows]))
    q.bulk(tmp_path / "today.csv", out, key="id", update=True, trust_urls=True).wait(60)
    vectors, table = load_run(out)
    assert_embeds(vectors[0], 5), assert_embeds(vectors[1], 8)
    run = json.loads((out / "run.json").read_text())
    assert (table["id"].to_pylist(), run["format"], len(origin.requests)) == (["003", "004"], 2, 1)
    (batch,) = iter_changes(out, run["generation"] - 1)
    assert (batch.table["id"].to_pylist(), batch.removed) == (["004"], ["001"])


def test_a_run_of_format_2_opens_and_is_updated(q, sample, tmp_path):
    """Only runs have that format. This one is in its second generation."""
    out = shutil.copytree(HERE / "format-2/run", tmp_path / "run")
    q.bulk(HERE / "format-2/run.csv", out, update=True, trust_urls=True).wait(60)
    for place, generation in ((HERE / "format-2/run", 2), (out, 3)):
        vectors, table = load_run(place)
        assert table["sku"].to_pylist() == ["002", "001", "000"]
        assert_embeds(vectors[0], 2), assert_embeds(vectors[1], 9)
        (batch,) = iter_changes(place, 1)
        assert (batch.table["sku"].to_pylist(), batch.removed, batch.generation) == (["001"], ["003"], generation)
