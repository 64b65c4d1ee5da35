"""A purge leaves nothing of a key."""

import numpy as np
import pytest

from inferq import InferqError
from tests.support import graphs
from tests.support.pictures import picture
from tests.support.stacks import bucket_keys, read_object, redis_of, s3_of


@pytest.fixture
def add(q, tmp_path, request):
    """Adds a version of a model that is this test's own, and answers its name."""
    name = f"erase-{abs(hash(request.node.name))}"

    def version(seed=0):
        model, preprocess = graphs.light(tmp_path, seed)
        q.models.upload(name, model, preprocess=preprocess).result(120)
        return name

    return version


def test_a_purge_removes_each_value_of_the_key_in_every_version_and_nothing_else(q, stack, add, origin):
    name = add()
    kept = q.embed(picture(9), name, key="other")
    kept.result(30)
    before = bucket_keys(stack, f"embeddings/{name}/")
    jobs = [q.embed(origin.base + "/erased-person", name, key="me")]
    for seed in (1, 2):
        jobs.append(q.embed(origin.url(seed) + "?erased-person", name, key="me"))
        jobs[-1].result(30)
    q.job(jobs.pop(1).id).forget()  # The key itself knows its earlier copies.
    jobs += [q.embed(picture(3), add(1), key="me"), q.embed(picture(4), name, key="me")]
    assert [job.wait(30).state for job in jobs] == ["failed", "succeeded", "succeeded", "succeeded"]
    jobs.append(q.embed(origin.silent(), name, key="me"))
    assert q.embeddings.delete(name, "me", purge=True)
    assert bucket_keys(stack, f"embeddings/{name}/") == before
    for job in jobs:
        with pytest.raises(InferqError, match="There is no job"):
            q.job(job.id).status()
    server = redis_of(stack)
    assert not any(b"erased-person" in (server.get(key) or b"") for key in server.scan_iter(_type="string"))
    assert q.job(kept.id).status().state == "succeeded"
    assert not q.embeddings.delete(name, "me", purge=True)


def test_a_purge_finds_the_copy_of_a_key_from_the_first_release_and_of_a_removed_model(q, stack, add):
    job = q.embed(picture(1), name := add(), key="me")
    uri = job.wait(30).uri
    job.forget()
    s3_of(stack).put_object(Bucket="inferq", Key=uri.removeprefix("s3://inferq/"), Body=read_object(stack, uri))
    q.models.remove(name)
    assert q.embeddings.delete(name, "me", purge=True)
    assert not bucket_keys(stack, f"embeddings/{name}/")


def test_a_purge_after_a_put_or_a_plain_delete_still_finds_the_copy(q, stack, add):
    name = add()
    q.embed(picture(1), name, key="put").wait(30), q.embed(picture(2), name, key="deleted").wait(30)
    q.embeddings.put(name, "put", np.ones(24))
    assert q.embeddings.delete(name, "deleted")
    assert [q.embeddings.delete(name, key, purge=True) for key in ("put", "deleted")] == [True, True]
    assert not bucket_keys(stack, f"embeddings/{name}/")


def test_a_purge_for_an_unknown_model_says_so(q):
    with pytest.raises(InferqError) as raised:
        q.embeddings.delete("never-added", "me", purge=True)
    assert raised.value.code == "unknown_model"
