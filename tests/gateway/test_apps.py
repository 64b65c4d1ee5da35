"""What an app's token may do, on every route and method."""

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2 as pb

from inferq import Client, InferqError, Settings
from tests.gateway.serving import Gateway, add_sub_call
from tests.support.pictures import picture
from tests.support.processes import until

APPS = ("shop:secret:of-shop", "blog:secret-of-blog")
FOR_THE_OWNER = {
    "POST /v1/models/{name}",
    "DELETE /v1/models/{name}",
    "GET /v1/models/{name}/download",
    "PUT /v1/aliases/{name}",
    "POST /v1/runs",
    "GET /v1/runs",
    "GET /v1/runs/{id}",
    "DELETE /v1/runs/{id}",
    "POST /v2/repository/models/{name}/load",
    "POST /v2/repository/models/{name}/unload",
    "GET /metrics",
}
OF_ONES_OWN = {
    *(f"{method} /v1/embeddings/{{model}}/{{key}}" for method in ("GET", "DELETE")),
    *(f"{method} /v1/jobs/{{id}}" for method in ("GET", "DELETE")),
    "GET /v1/jobs/{id}/result",
}
FOR_ALL = {
    *(f"POST /v1/jobs/{kind}" for kind in ("embed", "infer", "text", "rerank")),
    *(f"POST {path}" for path in ("/v1/embeddings", "/v1/rerank", "/embedding", "/v2/repository/index")),
    *(f"GET {path}" for path in ("/v1/models", "/v1/models/{name}", "/healthz", "/readyz")),
    *(f"GET /v2{path}" for path in ("", "/health/live", "/health/ready", "/models/stats")),
    *(
        f"{method} /{api}/models/{{name}}{version}{suffix}"
        for version in ("", "/versions/{version}")
        for method, api, suffix in (
            *(("GET", "v2", each) for each in ("", "/ready", "/config", "/stats")),
            ("POST", "v2", "/infer"),
            ("POST", "v1", ":predict"),
        )
    ),
    "PUT /v1/embeddings/{model}/{key}",
}


def client(gateway, app):
    token = dict(each.split(":", 1) for each in APPS)[app]
    return httpx.Client(base_url=gateway.url, headers={"authorization": f"Bearer {token}"}, timeout=60, trust_env=False)


@pytest.fixture(scope="module")
def gateway(stack):
    with Gateway(stack, app_tokens=APPS) as started:
        yield started


@pytest.fixture
def shop(gateway):
    with client(gateway, "shop") as http:
        yield http


@pytest.fixture
def blog(gateway):
    with client(gateway, "blog") as http:
        yield http


def embed(http, seed, headers=None, **options):
    reply = http.post(
        "/v1/jobs/embed", params={"model": "light", **options}, files={"f": picture(seed)}, headers=headers
    )
    return http.get(f"/v1/jobs/{reply.raise_for_status().json()['id']}?wait=30").json()


def metric(gateway, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(gateway.http.get("/metrics").text) for each in family.samples
    )
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@pytest.mark.parametrize("other", ["blog", "owner"])
def test_every_route_is_for_all_for_ones_own_or_for_the_owner(gateway, shop, blog, other):
    theirs = blog if other == "blog" else gateway.http
    job = embed(theirs, 1, key=f"of-{other}")
    names = {"id": job["id"], "name": "add-sub", "version": 1, "model": "light", "key": f"of-{other}"}
    paths = gateway.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert routes == FOR_THE_OWNER | OF_ONES_OWN | FOR_ALL
    for route in routes:
        method, path = route.format(**names).split()
        status = shop.request(method, path, json={} if method in ("POST", "PUT") else None).status_code
        assert status in ({403} if route in FOR_THE_OWNER else {404} if route in OF_ONES_OWN else {200, 400}), route
    assert shop.delete(f"/v1/embeddings/light/of-{other}?purge=true").status_code == 404
    assert theirs.get(f"/v1/jobs/{job['id']}/result").is_success
    assert theirs.get(f"/v1/embeddings/light/of-{other}").is_success


def test_every_grpc_method_takes_an_apps_token_unless_it_manages_models(gateway):
    service, codes = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"], {}
    with grpc.insecure_channel(gateway.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in service.methods:
            call = channel.stream_stream(f"/{service.full_name}/{method.name}")
            for token in ("secret-of-blog", "wrong"):
                replies = call(iter([b""]), metadata=[("authorization", f"Bearer {token}")], timeout=30)
                try:
                    list(replies)
                except grpc.RpcError as error:
                    codes.setdefault((token, error.code()), set()).add(method.name)
    everything = {method.name for method in service.methods}
    assert codes["wrong", grpc.StatusCode.UNAUTHENTICATED] == everything - {"ServerLive", "ServerReady"}
    assert codes["secret-of-blog", grpc.StatusCode.PERMISSION_DENIED] == {
        "RepositoryModelLoad",
        "RepositoryModelUnload",
    }
    assert ("secret-of-blog", grpc.StatusCode.UNAUTHENTICATED) not in codes


def test_keys_and_reuse_do_not_cross_apps(gateway, shop, blog, stack):
    once = {"idempotency-key": "the same"}
    jobs = [embed(http, 77, once, key="same") for http in (shop, blog, gateway.http)]
    assert len({each["id"] for each in jobs}) == len({each["uri"] for each in jobs}) == 3
    assert [(each["app"], each["reused"]) for each in jobs[:2]] == [("shop", False), ("blog", False)]
    assert embed(shop, 77, once, key="same")["id"] == jobs[0]["id"]
    assert gateway.http.get(f"/v1/jobs/{jobs[0]['id']}").is_success
    assert blog.delete("/v1/embeddings/light/same?purge=true").status_code == 204
    with Client(stack.settings, app="shop") as q:
        vector = q.embeddings.get("light", "same")
    assert vector.tolist() == pytest.approx(shop.get("/v1/embeddings/light/same?format=json").json()["data"])


def test_metrics_name_the_app(gateway, blog):
    before = metric(gateway, "inferq_jobs_total", app="blog", model="add-sub:1")
    assert blog.post("/v2/models/add-sub/infer", json=add_sub_call()).is_success
    until(lambda: metric(gateway, "inferq_jobs_total", app="blog", model="add-sub:1") == before + 1, every=0.2)


def test_an_app_that_fills_its_share_of_the_queue_stops_no_other(idle_stack):
    call = {"model": "add-sub", **add_sub_call()}
    with Gateway(idle_stack, app_tokens=APPS, max_queued_jobs=9) as gateway:
        with client(gateway, "shop") as shop, client(gateway, "blog") as blog:
            replies = [shop.post("/v1/jobs/infer", json=call) for _ in range(4)]
            assert [each.status_code for each in replies] == [202, 202, 202, 429]
            assert "its share" in replies[-1].text
            assert [gateway.http.post("/v1/jobs/infer", json=call).status_code for _ in range(7)] == [202] * 6 + [429]
            assert blog.post("/v1/jobs/infer", json=call).status_code == 202
            assert metric(gateway, "inferq_app_queue_jobs", app="shop") == 3
            assert metric(gateway, "inferq_pool_work_seconds", pool="default") > 0
            shop.delete(f"/v1/jobs/{replies[0].json()['id']}")
            assert shop.post("/v1/jobs/infer", json=call).status_code == 202
        with Client(idle_stack.settings) as q:
            for each in q.jobs("queued"):
                q.job(each.id).cancel()


@pytest.mark.parametrize("given", ["hunter2", "shop:", "a b:hunter2", "a:hunter2,a:x", "a:hunter2,b:hunter2"])
def test_wrong_tokens_are_refused_without_being_shown(given):
    with pytest.raises(InferqError, match="INFERQ_APP_TOKENS") as raised:
        Settings.load(app_tokens=given)
    assert "hunter2" not in str(raised.value)
