import asyncio
import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import celery
import numpy as np
import pytest
from PIL import Image

from inferq import AsyncClient, InferqError, JobFailed, WaitTimeout
from inferq_worker.host import gpus
from tests.support import graphs
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.processes import until
from tests.support.stacks import bucket_keys, read_object, s3_of


def assert_embeds(vector, seed):
    assert vector.dtype == np.float32
    assert vector.shape == (24,)
    assert cosine(vector, light_embedding(picture(seed))) > 0.999


def test_a_url_a_path_and_bytes_give_the_same_stored_embedding(either, stack, origin, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(1))
    for image in (origin.url(1), tmp_path / "a.png", picture(1)):
        job = either.embed(image, "light", reuse=False)
        assert_embeds(job.result(30), 1)
        status = either.job(job.id).status()
        assert (status.state, status.model, status.attempts) == ("succeeded", "light:1", 1)
        assert status.device == ("cuda:0" if gpus.visible() else "cpu")
        assert status.submitted_at <= status.started_at <= status.finished_at
        assert {"decode", "model", "store"} <= status.timings.keys()
        assert status.uri.startswith("s3://inferq/embeddings/light/1/sha256/")
        np.testing.assert_array_equal(np.load(io.BytesIO(read_object(stack, status.uri))), job.result())


def test_a_large_image_is_staged(either):
    noise = io.BytesIO()
    from PIL import Image

    Image.fromarray(np.random.default_rng(0).integers(0, 200, (700, 700, 3), np.uint8)).save(noise, "PNG")
    assert len(noise.getvalue()) > 1 << 20
    assert cosine(either.embed(noise.getvalue(), "light").result(30), light_embedding(noise.getvalue())) > 0.999


def test_each_of_many_has_its_own_outcome(either, origin):
    images = [origin.url(seed) for seed in range(100, 200)]
    images[7], images[50] = origin.base + "/missing", "not a url"
    jobs = either.embed_many(images, "light")
    assert {job.id for job in either.as_completed(jobs, 60)} == {job.id for job in jobs}
    for index, job in enumerate(jobs):
        if index in (7, 50):
            with pytest.raises(JobFailed) as caught:
                job.result()
            assert caught.value.code == {7: "fetch_failed", 50: "bad_input"}[index]
        else:
            assert_embeds(job.result(), 100 + index)


def test_independent_jobs_share_batches(q, origin):
    origin.open.clear()
    jobs = [q.embed(origin.url(seed), "light", reuse=False) for seed in range(200, 260)]
    until(lambda: len(origin.requests) == 60)
    origin.open.set()
    assert max(job.wait(30).batch_size for job in jobs) > 1


def test_the_same_bytes_are_computed_once_while_the_object_exists(q, stack):
    first = q.embed(picture(300), "light").wait(30)
    again = q.embed(picture(300), "light").wait(30)
    assert (first.reused, again.reused, again.uri) == (False, True, first.uri)
    assert "model" not in again.timings
    assert not q.embed(picture(300), "light", reuse=False).wait(30).reused
    s3_of(stack).delete_object(Bucket="inferq", Key=first.uri.removeprefix("s3://inferq/"))
    assert not q.embed(picture(300), "light").wait(30).reused
    assert read_object(stack, first.uri)


def test_the_same_bytes_submitted_together_are_computed_once(q):
    statuses = [job.wait(30) for job in q.embed_many([picture(301)] * 20, "light")]
    assert sum(not status.reused for status in statuses) == 1


def test_keys_hold_what_was_put_last(either):
    either.embed(picture(1), "light", key="sku").result(30)
    old = either.embed(picture(2), "light", key="sku")
    old.result(30)
    assert_embeds(either.embeddings.get("light", "sku"), 2)
    either.embeddings.put("light", "sku", np.arange(24))
    np.testing.assert_array_equal(either.embeddings.get("light:1", "sku"), np.arange(24, dtype=np.float32))
    assert_embeds(either.job(old.id).result(), 2)
    assert either.embeddings.delete("light", "sku")
    assert not either.embeddings.delete("light", "sku")
    with pytest.raises(InferqError, match="no embedding under the key 'sku'") as caught:
        either.embeddings.get("light", "sku")
    assert caught.value.code == "unknown_key"


def test_the_last_submitted_wins_a_key_even_if_it_finishes_first(q, origin):
    origin.open.clear()
    slow = q.embed(origin.url(3), "light", key="race")
    q.embed(picture(4), "light", key="race").result(30)
    origin.open.set()
    assert_embeds(slow.result(30), 3)
    assert_embeds(q.embeddings.get("light", "race"), 4)


@pytest.mark.parametrize("array", [np.zeros(23), np.zeros((1, 24)), np.full(24, np.nan), ["a"] * 24, np.full(24, 1e99)])
def test_put_checks_the_array(q, array):
    with pytest.raises(InferqError) as caught:
        q.embeddings.put("light", "wrong", array)
    assert caught.value.code == "bad_input"


def test_any_text_is_a_key_of_its_own_inside_the_prefix(q, stack):
    keys = [
        "../../models/x",
        "a/b",
        "a%2Fb",
        "a//b",
        ".",
        "..",
        " ",
        "猫\n\0",
        "x" * 5000,
        "x" * 5001,
        "\udc80",
        "a?b#c",
    ]
    before = bucket_keys(stack)
    for job in q.embed_many([picture(400 + index) for index in range(len(keys))], "light", keys=keys):
        job.result(30)
    for index, key in enumerate(keys):
        assert_embeds(q.embeddings.get("light", key), 400 + index)
    added = [key for key in bucket_keys(stack) - before if "/sha256/" not in key]
    assert len(added) == len(keys)
    assert {key.rpartition("/")[0] for key in added} == {"embeddings/light/1/key"}


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (lambda q: q.embed("/etc/passwd", "light"), "bad_input", "pass a Path"),
        (lambda q: q.embed(3.5, "light"), "bad_input", "given: float"),
        (lambda q: q.embed(b"x", "ligth"), "unknown_model", "Did you mean light"),
        (lambda q: q.embed(b"x", "light:7"), "unknown_model", "versions are 1"),
        (lambda q: q.embed(b"x", "../light"), "unknown_model", "not a model's NAME"),
        (lambda q: q.embed(b"x", "add-sub"), "bad_input", "does not take images"),
        (lambda q: q.embed(b"x", "light", key=""), "bad_input", "at least one character"),
        (lambda q: q.embed(bytes(100_000_001), "light"), "too_large", "100 MB"),
        (lambda q: q.embed_many("http://a/b", "light"), "bad_input", "call embed"),
        (lambda q: q.embed_many([b"x"], "light", keys=[]), "bad_input", "1 images but 0 keys"),
        (lambda q: q.job("nothing").status(), "unknown_job", "no job nothing"),
        (lambda q: q.job("nothing").result(), "unknown_job", "no job nothing"),
        (lambda q: q.job("nothing").cancel(), "unknown_job", "no job nothing"),
    ],
)
def test_a_wrong_call_is_refused_at_once(either, call, code, words):
    with pytest.raises(InferqError, match=words) as caught:
        call(either)
    assert caught.value.code == code


def test_a_list_that_cannot_be_submitted_whole_leaves_no_jobs(q, origin, tmp_path):
    origin.open.clear()
    with pytest.raises(InferqError, match="cannot be read"):
        q.embed_many([*map(origin.url, range(300)), tmp_path / "absent.png"], "light")
    assert q.jobs("queued") + q.jobs("running") == []


def test_waiting_times_out_and_cancelling_ends_the_job(either, origin):
    job = either.embed(origin.silent(), "light")
    until(lambda: origin.requests)
    with pytest.raises(WaitTimeout, match="still running"):
        job.result(0.05)
    with pytest.raises(TimeoutError):
        list(either.as_completed([job], 0.05))
    with pytest.raises(InferqError, match="has not ended"):
        job.forget()
    assert job.cancel()
    with pytest.raises(JobFailed) as caught:
        either.job(job.id).result()
    assert (caught.value.code, job.status().state) == ("cancelled", "cancelled")
    job.forget()
    with pytest.raises(InferqError, match="no job"):
        job.status()


def test_a_finished_job_cannot_be_cancelled(q):
    job = q.embed(picture(1), "light")
    job.wait(30)
    assert not q.job(job.id).cancel()
    assert q.job(job.id).status().state == "succeeded"


def test_a_plain_celery_app_reads_jobs_that_shared_a_message(q, stack, origin):
    app = celery.Celery(backend=stack.settings.redis_url, set_as_current=False)
    origin.open.clear()
    good, other, bad = q.embed_many([origin.url(5), origin.url(6), origin.base + "/missing"], "light")
    assert app.AsyncResult(good.id).state in ("PENDING", "STARTED")
    origin.open.set()
    for job, seed in ((good, 5), (other, 6)):
        result = app.AsyncResult(job.id).get(timeout=30)
        assert result["uri"] == job.status().uri
        assert_embeds(np.load(io.BytesIO(result["npy"])), seed)
    with pytest.raises(JobFailed, match="404"):
        app.AsyncResult(bad.id).get(timeout=30)
    assert [app.AsyncResult(job.id).state for job in (good, bad)] == ["SUCCESS", "FAILURE"]


def test_threads_share_a_client(q):
    with ThreadPoolExecutor(16) as threads:
        vectors = list(threads.map(lambda seed: q.embed(picture(seed), "light").result(30), range(500, 600)))
    for seed, vector in enumerate(vectors, 500):
        assert_embeds(vector, seed)


def test_a_client_works_on_both_sides_of_a_fork(q):
    q.embed(picture(7), "light", key="before-fork").result(30)
    q.embeddings.get("light", "before-fork")
    pending = q.embed(picture(8), "light")

    def child():
        assert_embeds(pending.result(30), 8)
        assert_embeds(q.embed(picture(9), "light").result(30), 9)
        assert_embeds(q.embeddings.get("light", "before-fork"), 7)
        q.close()

    children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(3)]
    for each in children:
        each.start()
    for each in children:
        assert_embeds(q.embed(picture(10), "light").result(30), 10)
        each.join(60)
    assert [each.exitcode for each in children] == [0, 0, 0]


def test_a_cancelled_task_stops_whatever_redis_call_it_is_in(stack):
    async def main():
        async with AsyncClient(stack.settings) as client:

            async def poll():
                while True:
                    await client.workers()

            for turns in range(300):
                task = asyncio.create_task(poll())
                for _ in range(turns % 30):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task], timeout=10)
                assert task.cancelled()

    asyncio.run(main())


def test_the_async_client_leaves_the_event_loop_free(stack, origin):
    """Other tasks run while it waits for a job, and it does S3 and file work on other threads."""

    async def main():
        origin.open.clear()
        async with AsyncClient(stack.settings) as client:
            waiting = asyncio.create_task((await client.embed(origin.url(11), "light", key="loop")).result(30))
            await asyncio.to_thread(until, lambda: origin.requests)
            assert not waiting.done()
            origin.open.set()
            await waiting
            reading = asyncio.create_task(client.embeddings.get("light", "loop"))
            turns = 0
            while not reading.done():
                turns += 1
                await asyncio.sleep(0)
            return reading.result(), turns

    vector, turns = asyncio.run(main())
    assert_embeds(vector, 11)
    assert turns > 20


def test_a_job_that_stores_nothing_leaves_s3_alone(q, stack, origin):
    before, noise = bucket_keys(stack), np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)
    Image.fromarray(noise).save(large := io.BytesIO(), "PNG")
    jobs = [q.embed(origin.url(801), "light", store=False), *q.embed_many([picture(802)], "light", store=False)]
    for job, seed in zip(jobs, (801, 802), strict=True):
        assert_embeds(job.result(30), seed)
        assert_embeds(q.job(job.id).result(), seed)
        assert job.status().uri is None
    assert q.embed(large.getvalue(), "light", store=False).result(30).shape == (24,)
    assert bucket_keys(stack) <= before
    with pytest.raises(InferqError, match="does not go with store=False"):
        q.embed(picture(1), "light", key="a", store=False)


def test_an_unstored_embedding_that_is_too_large_for_a_record_is_staged(q, stack, tmp_path):
    text = "g (float[N,3,256,256] pixels) => (float[N,3,256,256] y) { y = Identity(pixels) }"
    (tmp_path / "steps.json").write_text('{"size": 256}')
    model = q.models.upload("planes", graphs.save(tmp_path / "m.onnx", text), preprocess=tmp_path / "steps.json")
    job = q.embed(picture(1), model.result(60).ref, store=False)
    assert (job.result(30).shape, job.status().uri) == ((3, 256, 256), None)
    assert not bucket_keys(stack, "embeddings/planes/")
