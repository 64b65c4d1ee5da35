"""A stock Celery app sends tasks, and gets their results in its own."""

import io
import queue
import subprocess
import sys
import uuid

import celery
import numpy as np
import pytest
from celery.contrib.testing.worker import start_worker

from tests.support.checks import assert_right
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture
from tests.support.processes import until
from tests.support.stacks import redis_of

QUEUE = "inferq.default"
PAIR = {"a": [[3] * 16], "b": [[1] * 16]}


@pytest.fixture(scope="module")
def app(stack):
    """It has a worker of its own, whose tasks put what they get in `app.heard`."""
    made = celery.Celery(
        "shop", broker=stack.settings.redis_url, backend=stack.settings.redis_url, set_as_current=False
    )
    made.conf.update(task_routes={"inferq.*": {"queue": QUEUE}}, task_default_queue="shop")
    made.heard = queue.Queue()

    @made.task(name="shop.hear", shared=False)
    def hear(*given):
        made.heard.put(given)

    @made.task(name="shop.same", shared=False)
    def same(given):
        return given

    with start_worker(made, perform_ping_check=False):
        yield made


def task(app, kind, *args, **kwargs):
    return app.signature(f"inferq.{kind}", args, kwargs)


def own(app, name):
    return app.signature(f"shop.{name}", queue="shop")


def is_right(result, seed):
    return cosine(np.load(io.BytesIO(result["npy"])), light_embedding(picture(seed))) > 0.999


def test_an_app_without_inferq_gets_results_and_errors(stack, origin):
    program = f"""
import sys, celery
sys.modules["inferq"] = None
app = celery.Celery(broker=sys.argv[1], backend=sys.argv[1])
send = lambda url: app.send_task("inferq.embed", kwargs=dict(url=url, model="light"), queue="{QUEUE}")
print(send(sys.argv[2]).get(30)["uri"])
print(repr(send(sys.argv[3]).get(30, propagate=False)))"""
    given = stack.settings.redis_url, origin.url(1), origin.base + "/gone"
    uri, error = subprocess.check_output([sys.executable, "-c", program, *given], text=True).splitlines()
    assert uri.startswith("s3://inferq/embeddings/light/1/")
    assert "fetch_failed" in error


def test_each_kind_of_task_becomes_an_ordinary_job(app, q, origin, text_models):
    sent = [
        app.send_task("inferq.embed", [origin.url(1)], {"model": "light", "key": "from celery"}),
        app.send_task("inferq.embed", kwargs={"image": picture(2), "model": "light"}),
        app.send_task("inferq.text", kwargs={"text": ["red scarf", "hat"], "model": "words"}),
        app.send_task("inferq.rerank", ["scarf", ["red scarf", "hat"], "judge"]),
        app.send_task("inferq.infer", kwargs={"model": "add-sub", "inputs": PAIR, "outputs": ["sum"], "app": "shop"}),
    ]
    assert [is_right(each.get(30), seed) for each, seed in zip(sent, (1, 2), strict=False)] == [True, True]
    *images, texts, scores, tensors = (each.get(30) and q.job(each.id) for each in sent)
    assert_right(images, [1, 2])
    assert np.array_equal(q.embeddings.get("light", "from celery"), images[0].result())
    assert np.allclose(texts.result(), q.embed_text(["red scarf", "hat"], "words").result(30))
    assert np.allclose(scores.result(), q.rerank("scarf", ["red scarf", "hat"], "judge").result(30))
    assert (tensors.result()["sum"].tolist(), tensors.status().app) == ([[4] * 16], "shop")


@pytest.mark.parametrize(
    ("name", "kwargs", "options", "code", "words"),
    [
        ("embed", {"url": "file:///etc/hostname", "model": "light"}, {}, "fetch_denied", ""),
        ("embed", {"url": "/etc/hostname", "model": "light"}, {}, "bad_input", ""),
        ("embed", {"url": "http://127.0.0.1/a", "modle": "light"}, {}, "bad_input", "modle"),
        ("embed", {"url": "http://127.0.0.1/a", "model": "none"}, {}, "unknown_model", "none"),
        ("embed", {"url": "http://127.0.0.1/a"}, {"serializer": "pickle"}, "bad_input", "JSON"),
        ("infer", {"model": "add-sub", "inputs": {"a": [[1]]}}, {}, "bad_input", ""),
        ("upload", {"name": "x"}, {}, "bad_input", "none of inferq's"),
    ],
)
def test_a_wrong_task_fails_with_its_cause_and_calls_link_error(app, q, name, kwargs, options, code, words):
    sent = app.send_task(f"inferq.{name}", kwargs=kwargs, link_error=own(app, "hear"), **options)
    error = sent.get(30, propagate=False)
    assert (error.code, words in error.message) == (code, True), error.message
    assert options or app.heard.get(timeout=30) == (sent.id,)  # A pickle's links are never read.
    assert q.job(sent.id).status().state == "failed"


def test_links_chains_and_chords_get_results(app, origin):
    embed = task(app, "embed", model="light")
    embed.clone([origin.url(1)]).apply_async(link=own(app, "hear"), link_error=own(app, "hear"))
    assert is_right(*app.heard.get(timeout=30), 1)
    chain = (
        own(app, "same").clone([origin.url(2)]) | embed.clone().set(queue=QUEUE) | own(app, "same") | own(app, "same")
    )
    assert is_right(chain.delay().get(30), 2)
    chord = celery.chord([embed.clone([origin.url(seed)]) for seed in (3, 4, 5)], own(app, "same"), app=app)
    assert all(map(is_right, chord.delay().get(30), (3, 4, 5), strict=True))
    assert app.heard.empty()


def test_a_failure_ends_its_chain_and_its_chord(app, origin):
    dead = task(app, "embed", origin.base + "/gone", model="light")
    with pytest.raises(Exception, match="404"):
        (dead.clone() | own(app, "hear") | own(app, "same")).delay().get(30)
    with pytest.raises(Exception, match="404"):
        celery.chord([dead.clone(), task(app, "embed", origin.url(1), "light")], own(app, "hear"), app=app)().get(30)
    assert app.heard.empty()


def test_countdown_expires_priority_and_revoke(app, q, origin):
    embed = task(app, "embed", origin.url(1), model="light")
    now = q.embed(picture(1), "light").wait(30).finished_at
    later, urgent, revoked = (
        embed.apply_async(countdown=2),
        embed.apply_async(priority=6),
        embed.apply_async(countdown=2),
    )
    revoked.revoke()
    for each in (revoked, embed.apply_async(countdown=1, expires=0.5)):
        assert (each.get(30, propagate=False) and each.state, q.job(each.id).status().state) == ("REVOKED", "cancelled")
    assert is_right(urgent.get(30), 1)
    assert later.get(30)
    assert q.job(later.id).status().started_at > now + 2


def test_a_task_that_is_sent_twice_runs_once_and_junk_blocks_nothing(app, q, stack, origin):
    redis_of(stack).lpush(QUEUE, b"\xff junk", b"{}", b'{"headers": {"id": 1, "task": []}}')
    task_id = str(uuid.uuid4())
    for _ in range(2):
        assert is_right(task(app, "embed", origin.url(6), model="light").apply_async(task_id=task_id).get(30), 6)
    assert task(app, "infer", "add-sub", PAIR).delay().get(30)
    assert len(origin.requests) == 1


def test_inspect_lists_what_a_worker_holds_and_revoking_a_message_cancels_its_jobs(app, q, origin):
    jobs, name = q.embed_many([origin.silent(f"/{n}") for n in range(3)], "light"), q.workers()[0].name

    def held():
        return [each for each in app.control.inspect([name], timeout=10).active()[name] if each["id"] in ids]

    ids = {job.id for job in jobs}
    active = until(held)
    assert {each["id"] for each in active} == ids
    ((message, kind),) = {(each["kwargs"]["message"], each["name"]) for each in active}
    assert kind == "inferq.embed"
    app.control.revoke(message, terminate=True)
    assert [job.wait(3).state for job in jobs] == ["cancelled"] * 3
    until(lambda: not held())


def test_a_job_whose_record_a_stock_worker_overwrites_still_ends(app, q, stack, origin):
    origin.open.clear()
    job = q.embed(origin.url(1), "light", callback_url=origin.add("/told", b""))
    until(lambda: origin.requests)
    app.backend.mark_as_revoked(job.id, "revoked")
    assert q.job(job.id).wait(30).error.code == "cancelled"
    origin.open.set()
    until(lambda: "/told" in origin.requests)
    assert redis_of(stack).zscore("inferq:open", job.id) is None
    assert (q.job(job.id).status().state, q.job(job.id).status().model) == ("cancelled", "light:1")
