"""A store that answers wrongly, oddly or not at all."""

import asyncio
import collections
import itertools
import json

import pytest

from inferq import Client, InferqError
from inferq.storage.fast import FastStorage
from inferq.storage.s3 import Storage
from tests.support import graphs
from tests.support.checks import assert_right
from tests.support.pictures import cosine, picture
from tests.support.processes import Command, until
from tests.support.servers import Servers
from tests.support.stacks import s3_of
from tests.support.store_proxy import StoreProxy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(stack):
    """The bucket `photos`, with the pictures 0 to 19."""
    s3_of(stack).create_bucket(Bucket="photos")
    for seed in range(20):
        named = {"ContentDisposition": 'attachment; filename="café.png"'} if seed % 2 else {}
        s3_of(stack).put_object(Bucket="photos", Key=f"{seed}.png", Body=picture(seed), **named)
    return [f"s3://photos/{seed}.png" for seed in range(20)]


def test_objects_with_any_header_are_read(q, hire, photos):
    hire(fetch_allow="s3://photos")
    assert_right(q.embed_many(photos, "light", reuse=False), range(20))


def test_a_bucket_in_another_region_is_followed(q, hire, store, photos):
    def moved(request):
        if request.path.startswith("/photos") and "/eu-west-1/" not in request.headers["Authorization"]:
            return request.refuse(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")
        return request.forward()

    store.answer = moved
    hire(fetch_allow="s3://photos", s3_endpoint=store.url)
    assert_right(q.embed_many(photos, "light", reuse=False), range(20))


@pytest.mark.parametrize("named_by", ["AWS_CA_BUNDLE", "SSL_CERT_FILE", "profile"])
def test_both_libraries_trust_a_private_authority_and_reach_a_profiles_endpoint(stack, tmp_path, monkeypatch, named_by):
    with StoreProxy(stack.settings.s3_endpoint, tls=tmp_path) as proxy:
        agents = []
        proxy.answer = lambda request: (agents.append(request.headers["User-Agent"][:5]), request.forward())
        for name in ("AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            monkeypatch.delenv(name, raising=False)
        profile = f"[default]\nendpoint_url = {proxy.url}\n"
        if named_by == "profile":
            profile += f"ca_bundle = {proxy.authority}\n"
        else:
            monkeypatch.setenv(named_by, str(proxy.authority))
        (tmp_path / "config").write_text(profile)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        settings = stack.settings.model_copy(update={"s3_endpoint": None})

        async def main():
            assert Storage(settings, 0).client(None).meta.endpoint_url == proxy.url
            await FastStorage(settings, 0).put("s3://inferq/trusted", named_by.encode())
            return await Storage(settings, 0).get("s3://inferq/trusted")

        assert asyncio.run(main()) == named_by.encode()
        assert agents == ["objec", "Boto3"]


def test_a_request_timeout_is_tried_again_and_a_refusal_names_its_code(q, hire, store, photos):
    turns = collections.defaultdict(itertools.count)

    def moody(request):
        if request.path.startswith("/photos/0") and request.command == "GET":
            return request.refuse(403, "InvalidObjectState")
        if next(turns[request.command, request.path]) < 2:
            return request.refuse(400, "RequestTimeout")
        return request.forward()

    store.answer = moody
    hire(fetch_allow="s3://photos", s3_endpoint=store.url)
    archived, fine = q.embed_many(photos[:2], "light", reuse=False)
    assert_right([fine], [1])
    error = archived.wait(30).error
    assert (error.code, "InvalidObjectState" in error.message) == ("fetch_failed", True)


def test_a_thousand_jobs_for_a_failing_bucket_block_nothing_and_can_be_cancelled(q, hire, store, photos):
    store.answer = lambda request: request.hang_up() if request.path.startswith("/photos") else request.forward()
    hire(fetch_allow="s3://photos", s3_endpoint=store.url)
    kept, *doomed = q.embed_many(photos * 50, "light", reuse=False)
    assert_right([q.embed(picture(30), "light", reuse=False)], [30])
    assert "s3://photos/0.png" in until(lambda: kept.status().note)
    for job in doomed:
        assert job.cancel()
    until(lambda: not any(worker.holding for worker in q.workers()), 60)
    store.mend()
    assert_right([kept], [0])


def test_a_worker_that_is_cut_off_from_the_store_says_so_and_leaves_the_work_to_others(q, hire, cli, store):
    hire(s3_endpoint=store.url)
    assert_right([q.embed(picture(1), "light", reuse=False)], [1])
    store.answer = lambda request: request.refuse(503, "SlowDown")
    job = q.embed(picture(2), "light", reuse=False)
    assert "SlowDown" in until(lambda: job.status().note)
    until(lambda: [worker.health for worker in q.workers()] == ["waiting"])
    assert "S3 is unavailable" in cli("status", "--check", status=1).stdout
    hire()
    assert_right([job], [2])


def findings(cli, store):
    done = cli("doctor", "--json", env={"INFERQ_S3_ENDPOINT": store.url}, status=None)
    return {each["check"]: each for each in json.loads(done.stdout)}


def test_keys_are_overwritten_on_a_store_that_refuses_quoted_etags(q, hire, cli, store, stack):
    store.answer = lambda r: (
        r.refuse(412, "PreconditionFailed") if '"' in r.headers.get("If-Match", "") else r.forward()
    )
    hire(s3_endpoint=store.url)
    with Client(stack.settings, s3_endpoint=store.url) as client:
        for seed in (1, 2, 3):
            client.embed(picture(seed), "light", key="quoted").result(30)
            assert cosine(client.embeddings.get("light", "quoted"), graphs.light_embedding(picture(seed))) > 0.999
        client.embeddings.put("light", "quoted", [1] * 24)
        assert client.embeddings.get("light", "quoted").tolist() == [1] * 24
    assert findings(cli, store)["S3 conditional writes"]["status"] == "ok"


def test_a_store_that_refuses_every_etag_is_named_and_not_hammered(q, cli, store, stack):
    refused = []

    def answer(request):
        if "If-Match" not in request.headers:
            return request.forward()
        refused.append(request.path)
        return request.refuse(412, "PreconditionFailed")

    store.answer = answer
    with Client(stack.settings, s3_endpoint=store.url) as client:
        client.embeddings.put("light", "any etag", [1] * 24)
        with pytest.raises(InferqError, match=r"conditional writes.*doctor"):
            client.embeddings.put("light", "any etag", [2] * 24)
    assert len(refused) < 20
    assert findings(cli, store)["S3 conditional writes"]["detail"] == "refused, even with the right ETag"


@pytest.mark.parametrize("restarted", [False, True])
def test_an_old_redis_with_a_new_bucket_serves_the_new_weights(stack, tmp_path, restarted):
    bucket = f"replaced-{restarted}".lower()
    with Servers(tmp_path) as servers:
        variables = stack.variables | {"INFERQ_REDIS_URL": servers.redis_url(servers.redis()), "INFERQ_BUCKET": bucket}
        cli = Command(INFERQ_HOME=tmp_path, **variables)
        servers.callback(cli.close)
        q = servers.enter_context(Client(stack.settings.joining(variables)))
        s3_of(stack).create_bucket(Bucket=bucket)
        worker = cli.start("worker", "--workers", 1)
        for seed in (1, 2):
            model, preprocess = graphs.light(tmp_path, seed)
            assert q.models.upload("m", model, preprocess=preprocess).result(60).version == 1
            assert cosine(q.embed(picture(1), "m").result(30), graphs.light_embedding(picture(1), seed)) > 0.999
            for each in s3_of(stack).list_objects_v2(Bucket=bucket)["Contents"]:
                s3_of(stack).delete_object(Bucket=bucket, Key=each["Key"])
            if restarted and seed == 1:
                worker.terminate()
                worker.wait(30)
                worker = cli.start("worker", "--workers", 1)
                assert q.embed(picture(1), "m").wait(60).error.code == "unknown_model"
