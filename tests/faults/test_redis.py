"""A Redis that is shared, filling up, short of rights, or has a replica in place of a disk."""

import json
import signal

import pytest
import redis
from celery import Celery

from inferq import Client, InferqError
from inferq.jobstore.connection import RIGHTS
from tests.support.checks import assert_right, assert_run_right
from tests.support.pictures import picture
from tests.support.processes import until
from tests.support.servers import Servers
from tests.support.stacks import redis_of

pytestmark = pytest.mark.slow


@pytest.fixture
def limit_memory(stack):
    """Sets Redis's limit so that it is now this full, as a share of the use at which it takes no more jobs."""
    server = redis_of(stack)
    before = server.config_get("maxmemory")["maxmemory"]
    yield lambda share: server.config_set("maxmemory", int(server.info("memory")["used_memory"] / 0.8 / share))
    server.config_set("maxmemory", before)


def test_deployments_in_two_databases_never_hear_each_others_results(q, hire, stack, origin):
    url = stack.settings.redis_url.removesuffix("/0") + "/1"
    with Client(stack.settings, redis_url=url) as other:
        theirs = other.embed(picture(2), "light", idempotency_key="order 1")
        waiting = Celery(backend=url, set_as_current=False).AsyncResult(theirs.id)
        with pytest.raises(InferqError, match="still queued"):
            theirs.result(0.1)
        hire()
        ours = q.embed(picture(1), "light", idempotency_key="order 1")
        assert_right([ours], [1])
        assert (ours.id != theirs.id, theirs.status().state, waiting.ready()) == (True, "queued", False)
        assert other.embed(picture(2), "light", idempotency_key="order 1").id == theirs.id


def test_records_lose_their_copies_as_redis_fills_and_results_still_come(q, hire, stack, origin, limit_memory):
    hire()
    server, pair = redis_of(stack), {"a": [[1] * 16], "b": [[2] * 16]}
    jobs = q.embed_many(map(origin.url, range(600)), "light", keys=[None, "slim"] * 300)
    tensors = q.infer("add-sub", pair)
    statuses = [job.wait(60) for job in jobs]
    names = [f"celery-task-meta-{job.id}" for job in jobs]
    assert all(b'"npy"' in record for record in server.mget(names))
    limit_memory(0.75)
    until(lambda: not any(b'"npy"' in record for record in server.mget(names)))
    assert_right([q.job(job.id) for job in jobs[::7]], range(0, 600, 7))
    assert [q.job(job.id).status() for job in jobs[::7]] == statuses[::7]
    assert q.job(tensors.id).result()["sum"].tolist() == [[3] * 16]
    assert (server.memory_usage(names[0]) < 900, server.ttl(names[0]) > 80_000) == (True, True)


def test_a_run_goes_on_in_a_full_redis_and_says_why_it_is_slow(q, hire, cli, origin, listed, tmp_path, limit_memory):
    q.models.get("light")
    limit_memory(1.2)
    with pytest.raises(InferqError, match="Redis uses"):
        q.embed(picture(1), "light")
    seeds = [n % 50 for n in range(1200)]
    command = cli.start("embed", listed(map(origin.url, seeds)), "-o", tmp_path / "out", "-m", "light")
    until(lambda: "Redis is full, so the run" in cli("status").stdout)
    hire()
    assert command.wait(120) == 0
    assert_run_right(tmp_path / "out", seeds)
    assert "Redis is full" in cli("status", "--check", status=1).stdout


def test_purge_drops_finished_records_only(q, hire, cli, stack):
    hire()
    good, bad = q.embed_many([picture(1), b"junk"], "light", keys=["purged", None])
    many = q.infer_many("add-sub", [{"a": [[1] * 16], "b": [[2] * 16]}] * 2500)
    assert len(list(q.as_completed([good, bad, *many], 60))) == 2502
    with Client(stack.settings, pool="unserved") as aside:
        queued = aside.embed(picture(1), "light")
    assert cli("jobs", "purge", "--older-than", 600).stdout == "Purged 0 succeeded, 0 failed, 0 cancelled.\n"
    assert json.loads(cli("jobs", "purge", "--state", "failed", "--json").stdout) == {"failed": 1}
    assert json.loads(cli("jobs", "purge", "--json").stdout) == {"succeeded": 2501, "failed": 0, "cancelled": 0}
    assert [status.id for status in q.jobs()] == [queued.id]
    assert q.embeddings.get("light", "purged").shape == (24,)
    assert "No live worker serves the pool unserved" in cli("status", "--check", status=1).stdout


@pytest.fixture
def user(stack):
    """Makes a user with these rights, and answers its URL."""

    def make(rights):
        redis_of(stack).execute_command("ACL SETUSER", "app", "reset", "on", ">secret", *rights.split())
        return "redis://app:secret@" + stack.settings.redis_url.rpartition("@")[2]

    yield make
    redis_of(stack).acl_deluser("app")


def test_the_rights_in_the_docs_are_enough(q, hire, cli, stack, user, origin, listed, tmp_path, request):
    assert RIGHTS in (request.config.rootpath / "docs/guarantees.md").read_text()
    url = user(RIGHTS)
    redis_of(stack).acl_log_reset()
    hire(redis_url=url)
    with Client(stack.settings, redis_url=url) as limited:
        assert_right([limited.embed(picture(1), "light", key="rights")], [1])
        assert limited.embed(origin.silent(), "light").cancel()
        assert limited.embeddings.delete("light", "rights")
        assert limited.bulk(listed([origin.url(1)]), tmp_path / "out", "light").wait(60).embedded == 1
    assert redis_of(stack).acl_log() == []
    cli("doctor", env={"INFERQ_REDIS_URL": url})


@pytest.mark.parametrize(("rights", "lacking"), [("~* +@all", "SUBSCRIBE"), ("~* &* +@all -@dangerous", "INFO")])
def test_missing_rights_are_named_before_anything_is_changed(q, cli, stack, user, rights, lacking):
    job, url = q.embed(picture(1), "light"), user(rights)
    with Client(stack.settings, redis_url=url) as limited:
        for call in (limited.job(job.id).cancel, lambda: limited.embed(picture(2), "light")):
            with pytest.raises(InferqError, match=f"may not run {lacking}.*Give the user the rights") as caught:
                call()
            assert caught.value.code == "forbidden"
    assert [status.state for status in q.jobs()] == ["queued"]
    env = {"INFERQ_REDIS_URL": url}
    assert f"may not run {lacking}" in cli("worker", "--workers", 1, env=env, status=1, timeout=60).stderr
    assert job.status().attempts == 0
    assert "Give the user the rights" in cli("doctor", env=env, status=1).stdout


def test_a_cancel_is_whole_even_if_channel_rights_were_just_taken_away(q, stack, user):
    with Client(stack.settings, redis_url=user(RIGHTS)) as limited:
        job = limited.embed(picture(1), "light")
        user("~* +@all")
        assert job.cancel()
    assert not redis_of(stack).exists("inferq:open", "inferq:needs")


def test_a_submit_waits_for_a_replica_wherever_there_is_one(stack, cli, tmp_path):
    with Servers(tmp_path) as servers:
        primary = servers.redis("appendonly no")
        url = servers.redis_url(primary)
        q = servers.enter_context(Client(stack.settings, redis_url=url))
        q.embed(picture(1), "light")
        replica = servers.redis("appendonly no", f"replicaof 127.0.0.1 {primary.port}")
        until(lambda: redis.Redis.from_url(url).info().get("slave0", {}).get("state") == "online")
        report = cli("doctor", "--json", env={"INFERQ_REDIS_URL": url}, status=1).stdout
        assert [each["status"] for each in json.loads(report) if each["check"] == "Redis persistence"] == ["note"]
        replica.send_signal(signal.SIGSTOP)
        with pytest.raises(InferqError, match="no replica confirmed"):
            q.embed(picture(2), "light")
        replica.send_signal(signal.SIGCONT)
        job = q.embed(picture(3), "light")
        assert redis.Redis.from_url(servers.redis_url(replica)).exists(f"celery-task-meta-{job.id}")
        replica.kill()
        assert q.embed(picture(4), "light").status().state == "queued"
