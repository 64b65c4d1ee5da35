"""Jobs, puts and deletes for one key: the one submitted last wins, however late the others are."""

import io
import random
import threading

import numpy as np
import pytest

from inferq import InferqError
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.processes import until
from tests.support.stacks import bucket_keys, read_object

pytestmark = pytest.mark.slow


def stored(q, key):
    try:
        return q.embeddings.get("light", key)
    except InferqError as error:
        assert error.code == "unknown_key"
        return None


def test_a_key_that_is_deleted_while_its_job_waits_stays_deleted(q, hire, stack):
    job = q.embed(picture(1), "light", key="waiting")
    assert not q.embeddings.delete("light", "waiting")
    hire()
    assert cosine(job.result(60), light_embedding(picture(1))) > 0.999
    assert (stored(q, "waiting"), bucket_keys(stack, "embeddings/light/1/key/waiting")) == (None, set())
    q.embed(picture(2), "light", key="waiting").result(60)
    assert cosine(stored(q, "waiting"), light_embedding(picture(2))) > 0.999


@pytest.mark.parametrize(
    ("before", "after"), [(None, [None]), (1, [None]), (1, [None, 1]), (1, [1]), (1, [2, 1]), (None, [None, None])]
)
def test_a_write_that_reaches_the_store_late_changes_nothing(q, hire, store, stack, before, after):
    """The proxy holds the worker's last request, as if the worker had frozen just before it sent that."""
    key, held, released, answered = f"late {before} {after}", threading.Event(), threading.Event(), threading.Event()

    def answer(request):
        if request.command == "PUT" and "/key/" in request.path and bool(before) == ("If-Match" in request.headers):
            held.set()
            released.wait()
        request.forward()
        if released.is_set():
            answered.set()

    def set_to(value):
        q.embeddings.delete("light", key) if value is None else q.embeddings.put("light", key, [value] * 24)

    set_to(before)
    store.answer = answer
    hire(s3_endpoint=store.url)
    job = q.embed(picture(1), "light", key=key)
    until(held.is_set)
    for value in after:
        set_to(value)
    released.set()
    until(answered.is_set)
    uri = job.wait(30).uri
    if after[-1] is None:
        assert (stored(q, key), q.embeddings.delete("light", key)) == (None, False)
    else:
        assert stored(q, key).tolist() == np.load(io.BytesIO(read_object(stack, uri))).tolist() == [after[-1]] * 24


def test_of_many_writes_and_deletes_the_last_wins(q, hire, origin, stack):
    rng, last, jobs = random.Random(1), {}, []
    hire(), hire()
    for step in range(300):
        key, seed = f"many {rng.randrange(12)}", rng.randrange(3)
        action = rng.choice(["embed", "embed", "put", "delete"])
        if action == "embed":
            delay = rng.choice([0, 0, 0.05, 0.3])
            url = origin.add(f"/{step}", lambda r, s=seed, d=delay: (origin.closing.wait(d), r.reply(picture(s))))
            jobs.append(q.embed(url, "light", key=key))
        elif action == "put":
            q.embeddings.put("light", key, light_embedding(picture(seed)))
        else:
            q.embeddings.delete("light", key)
        last[key] = None if action == "delete" else seed
    assert {job.wait(60).state for job in jobs} == {"succeeded"}
    for key, seed in last.items():
        assert (
            stored(q, key) is None if seed is None else cosine(stored(q, key), light_embedding(picture(seed))) > 0.999
        )
