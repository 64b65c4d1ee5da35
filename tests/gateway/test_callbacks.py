import hmac
import json
import queue

import pytest

from inferq import Client, InferqError
from inferq.jobstore import keys
from inferq_worker.host import assignments
from tests.gateway.serving import TOKEN
from tests.support.origin import Origin
from tests.support.pictures import picture
from tests.support.processes import until
from tests.support.stacks import redis_of


def receiver(origin, *statuses):
    """A URL that answers with these statuses and then with 200, and the queue of what it is sent."""
    calls, left = queue.Queue(), list(statuses)

    def receive(request):
        calls.put((request.headers, request.rfile.read(int(request.headers["Content-Length"]))))
        request.reply(status=left.pop(0) if left else 200, Location="/elsewhere")

    return origin.add("/hook", receive) + "?secret=hush", calls


def failed_callback(q, origin):
    def find():
        return next((each for each in q.jobs("failed") if each.kind == "callback" and origin.base in each.source), None)

    return until(find, every=0.1)


def test_a_callback_is_signed_and_retried(http, origin):
    url, calls = receiver(origin, 503)
    job = http.post("/v1/jobs/embed", json={"url": origin.url(1), "model": "light", "callback_url": url}).json()
    calls.get(timeout=60)
    headers, body = calls.get(timeout=60)
    told = json.loads(body)
    assert (told["id"], told["state"], bool(told["link"])) == (job["id"], "succeeded", True)
    time, signature = (part.partition("=")[2] for part in headers["Inferq-Signature"].split(","))
    key = hmac.digest(TOKEN.encode(), job["id"].encode(), "sha256")
    assert signature == hmac.digest(key, time.encode() + b"." + body, "sha256").hex()


def test_a_redirect_fails_the_callback_which_can_be_retried(q, origin):
    url, calls = receiver(origin, 307)
    job = q.embed(picture(1), "light", callback_url=url)
    failed = failed_callback(q, origin)
    assert "307" in failed.error.message and "hush" not in str(failed)
    assert (origin.requests, job.status().state) == (["/hook?secret=hush"], "succeeded")
    q.job(failed.id).retry()
    until(lambda: calls.qsize() == 2)


def test_callbacks_obey_the_fetch_policy(q):
    with Origin("127.0.0.2") as outside:
        q.embed(picture(1), "light", callback_url=receiver(outside)[0])
        assert failed_callback(q, outside).error.code == "fetch_denied"
        assert not outside.connections
    with pytest.raises(InferqError, match="not an http"):
        q.embed(picture(1), "light", callback_url="file:///hook")


def test_a_job_cancelled_with_no_worker_up_is_reported_once_there_is_one(idle_stack, origin):
    (url, calls), redis = receiver(origin), redis_of(idle_stack)
    records = set(redis.keys(f"{keys.RECORD}*"))
    with Client(idle_stack.settings) as q:
        job = q.infer("add-sub", {"a": [[1] * 16], "b": [[1] * 16]}, callback_url=url)
        assert job.cancel()
        idle_stack.start_workers(assignments.plan(1, ["default"]))
        assert json.loads(calls.get(timeout=60)[1])["error"]["code"] == "cancelled"
        job.forget()
    until(lambda: set(redis.keys(f"{keys.RECORD}*")) == records)
    assert not redis.exists(keys.CALLBACKS, keys.NEEDS, keys.OPEN) and calls.empty()
