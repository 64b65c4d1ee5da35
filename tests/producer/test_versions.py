import json
import tarfile

import numpy as np
import pytest

from inferq import Client, InferqError, JobFailed
from inferq_ops.stack import LocalStack
from inferq_worker.host import assignments
from tests.support import graphs
from tests.support.pictures import cosine, picture
from tests.support.processes import until
from tests.support.stacks import bucket_keys, redis_of


@pytest.fixture
def upload(q, tmp_path):
    def add(name, seed, client=q, **options):
        model, preprocess = graphs.light(tmp_path, seed)
        return client.models.upload(name, model, preprocess=preprocess, **options)

    return add


def is_by(vector, seed):
    return cosine(vector, graphs.light_embedding(picture(1), seed)) > 0.999


def refused(call, *arguments, **options):
    with pytest.raises(InferqError) as caught:
        call(*arguments, **options)
    return caught.value


def test_a_new_version_serves_new_jobs_while_old_jobs_keep_theirs(q, upload, origin, stack):
    assert upload("weekly", 1).result(60).ref == "weekly:1"
    q.embed(picture(1), "weekly", key="k").result(30)
    origin.open.clear()
    old = q.embed(origin.url(1), "weekly")
    assert refused(q.models.remove, "weekly:1").code == "conflict"
    second = upload("weekly", 2)
    origin.open.set()
    assert second.result(60).version == 2
    assert is_by(old.result(30), 1)
    assert is_by(q.embed(picture(1), "weekly").result(30), 2)
    assert "It is held by weekly:1" in refused(q.embeddings.get, "weekly", "k").message
    assert not bucket_keys(stack, f"staging/{second.id}/")

    q.models.alias("purpose", "weekly:1")
    assert is_by(q.embed(picture(1), "purpose").result(30), 1)
    assert "the alias purpose" in refused(q.models.remove, "weekly:1").message
    assert refused(q.models.alias, "weekly", "light").code == "conflict"
    q.models.alias("purpose", "weekly")
    assert (q.models.get("purpose").ref, q.models.aliases()["purpose"]) == ("weekly:2", "weekly")

    q.models.remove("weekly:2")
    assert q.models.get("purpose").ref == "weekly:1"
    assert refused(q.embed, picture(1), "weekly:2").code == "unknown_model"
    assert bucket_keys(stack, "models/weekly/2/") == {"models/weekly/2/inferq.removed"}
    assert "never used twice" in refused(upload("weekly", 3, version=2).result, 60).message
    assert upload("weekly", 3).result(60).version == 3

    redis_of(stack).delete("inferq:catalog")
    assert q.models.get("purpose").ref == "weekly:3"
    q.models.remove("purpose")
    q.models.remove("weekly")
    assert "weekly" not in {spec.name for spec in q.models.list()}


def test_of_concurrent_uploads_of_one_version_exactly_one_wins(q, upload, stack):
    with LocalStack(stack.settings, workers=1):
        jobs = [upload("contested", seed, version=5) for seed in range(4)]
        statuses = [job.wait(120) for job in jobs]
    assert sorted(status.error.code if status.error else "won" for status in statuses) == ["conflict"] * 3 + ["won"]
    winner = [status.state for status in statuses].index("succeeded")
    assert is_by(q.embed(picture(1), "contested").result(30), winner)


def test_a_failed_upload_says_why_and_leaves_nothing(q, stack, tmp_path):
    graphs.save(tmp_path / "mixing.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Softmax <axis = 0> (x) }")
    job = q.models.upload("broken", tmp_path / "mixing.onnx", max_batch=8)
    with pytest.raises(JobFailed, match="row") as caught:
        job.result(60)
    assert caught.value.code == "bad_model"
    assert not bucket_keys(stack, "models/broken/") | bucket_keys(stack, f"staging/{job.id}/")
    assert refused(q.models.get, "broken").code == "unknown_model"
    assert refused(q.models.upload, "../x", tmp_path / "mixing.onnx").code == "bad_input"
    with Client(stack.settings, max_model_bytes=10) as limited:
        assert refused(limited.models.upload, "x", tmp_path / "mixing.onnx").code == "too_large"


def test_a_download_uploads_again_unchanged(cli, q, tmp_path):
    cli("models", "get", "light:1", cwd=tmp_path)
    with tarfile.open(tmp_path / "light.tar.gz") as archive:
        assert {"light/config.pbtxt", "light/1/model.onnx"} <= set(archive.getnames())
    added = json.loads(cli("models", "add", "copy", "light.tar.gz", "--json", cwd=tmp_path).stdout)
    assert added["fingerprint"] == q.models.get("light").fingerprint
    assert is_by(q.embed(picture(1), "copy").result(30), 0)
    cli("models", "get", "copy", "--extract", cwd=tmp_path)
    assert (tmp_path / "copy/config.pbtxt").is_file()
    assert "exists already" in cli("models", "get", "copy", "--extract", cwd=tmp_path, status=1).stderr
    assert "copy:1 exists already" in cli("models", "add", "copy", "copy", cwd=tmp_path, status=1).stderr
    cli("models", "alias", "image", "copy:1")
    assert any("copy:1" in line and line.endswith("image") for line in cli("models", "list").stdout.splitlines())
    assert "pixels FP32 [-1, 3, 32, 32]" in cli("models", "show", "image").stdout
    cli("models", "remove", "copy", status=1)
    cli("models", "remove", "image")


def test_a_precision_has_a_name_of_its_own(q, upload):
    assert upload("small", 0, precision="fp16").result(60).ref == "small-fp16:1"
    assert q.models.get("small-fp16").agreement.lowest > 0.99
    assert "share a precision" in refused(upload("small-fp16", 0).result, 60).message


def test_the_caller_picks_among_several_outputs(q, tmp_path):
    text = """g (float[N,3,32,32] pixels) => (float[N,3] mean, float[N,3] top) {
        a = GlobalAveragePool(pixels) mean = Flatten(a) b = GlobalMaxPool(pixels) top = Flatten(b) }"""
    q.models.upload("two", graphs.save(tmp_path / "two.onnx", text), preprocess=graphs.light(tmp_path)[1]).result(60)
    assert "Choose one of mean, top" in refused(q.embed, picture(1), "two").message
    mean, top = (q.embed(picture(1), "two", output=name, key="k").result(30) for name in ("mean", "top"))
    assert (top > mean).all()
    np.testing.assert_array_equal(q.embeddings.get("two", "k", output="mean"), mean)


def test_a_pool_serves_its_own_models_and_unloads_the_least_recently_used(q, upload, stack):
    waiting = upload("pooled-0", 0, pool="big")
    assert "inferq worker --pool big" in waiting.status().note
    small = LocalStack(stack.settings.model_copy(update={"model_memory_bytes": 10 << 20}), workers=0)
    with small:
        small.start_workers(assignments.plan(1, ["big"]))
        for job in [waiting, *(upload(f"pooled-{seed}", seed, pool="big") for seed in (1, 2))]:
            job.result(60)
        for seed in (0, 1, 0, 2):
            assert is_by(q.embed(picture(1), f"pooled-{seed}", reuse=False).result(30), seed)

        def loaded():
            return [set(worker.models) for worker in q.workers() if worker.pools == ("big",)]

        until(lambda: loaded() == [{"pooled-0:1", "pooled-2:1"}])
        assert is_by(q.embed(picture(1), "pooled-1", reuse=False).result(30), 1)
    orphan = q.embed(picture(1), "pooled-0")
    assert "No live worker serves the pool big" in refused(orphan.result, 0.2).message
    orphan.cancel()
