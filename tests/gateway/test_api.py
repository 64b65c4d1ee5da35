"""The jobs, embeddings, models and runs routes, and the two older protocols."""

import io
import tarfile
import uuid
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from google.protobuf import json_format
from onnx import TensorProto, helper, numpy_helper
from prometheus_client.parser import text_string_to_metric_families

from inferq.tensors import to_npy
from inferq_gateway.routes.predict import message_types
from tests.gateway.serving import add_sub_call
from tests.support import graphs
from tests.support.pictures import cosine, picture
from tests.support.processes import until


def finished(http, reply):
    assert reply.status_code == 202, reply.text
    return http.get(reply.headers["location"], params={"wait": 100}).json()


def loaded(reply):
    return np.load(io.BytesIO(reply.raise_for_status().content))


def is_embedding_of(seed, vector):
    return cosine(vector, graphs.light_embedding(picture(seed))) > 0.999


def test_a_url_becomes_a_link_a_result_and_a_key(http, origin):
    job = finished(http, http.post("/v1/jobs/embed", json={"url": origin.url(1), "model": "light", "key": "gw/1"}))
    assert (job["state"], job["model"], job["error"]) == ("succeeded", "light:1", None)
    result = f"/v1/jobs/{job['id']}/result"
    for reply in (httpx.get(job["link"], trust_env=False), http.get(result), http.get("/v1/embeddings/light/gw/1")):
        assert is_embedding_of(1, loaded(reply))
    assert is_embedding_of(1, http.get(result, headers={"accept": "application/json"}).json()["data"])
    assert http.delete(f"/v1/jobs/{job['id']}").json()["state"] == "succeeded"


def test_lists_and_uploads(http, origin):
    listed = http.post("/v1/jobs/embed?model=light", json=[{"url": origin.url(seed)} for seed in range(3)]).json()
    form = http.post("/v1/jobs/embed", files={"file": picture(3)}, data={"model": "light"}).json()
    raw = http.post("/v1/jobs/embed?model=light", content=picture(4), headers={"content-type": "image/png"}).json()
    for seed, job in enumerate([*listed, form, raw]):
        assert is_embedding_of(seed, loaded(http.get(f"/v1/jobs/{job['id']}/result?wait=60")))


@pytest.mark.parametrize("wrap", [dict, lambda call: [call, call]])
def test_idempotency(http, origin, wrap):
    def post(**changes):
        return http.post("/v1/jobs/embed", json=wrap({"url": origin.url(1), "model": "light"} | changes), headers=key)

    def ids(reply):
        return [job["id"] for job in np.ravel(reply.json())]

    key = {"idempotency-key": str(uuid.uuid4())}
    first = ids(post())
    assert ids(post()) == first and len(set(first)) == len(first)
    assert post(url=origin.url(2)).status_code == post(callback_url=origin.base).status_code == 409
    assert http.get(f"/v1/jobs/{first[0]}?wait=60").json()["state"] == "succeeded"


def test_failed_unfinished_cancelled_and_unknown_jobs(http, origin):
    failed = finished(http, http.post("/v1/jobs/embed", json={"url": f"{origin.base}/none", "model": "light"}))
    assert (failed["state"], failed["error"]["code"], failed["link"]) == ("failed", "fetch_failed", None)
    assert http.get(f"/v1/jobs/{failed['id']}/result").json()["error"] == failed["error"]
    slow = http.post("/v1/jobs/embed", json={"url": origin.silent(), "model": "light"}).headers["location"]
    assert http.get(f"{slow}?wait=0.05").json()["state"] in ("queued", "running")
    assert http.get(f"{slow}/result").status_code == 409
    assert http.delete(slow).json()["state"] == "cancelled"
    for reply in (http.get("/v1/jobs/x"), http.get("/v1/jobs/x?wait=60"), http.delete("/v1/jobs/x")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "unknown_job")


def test_the_gateway_reads_no_file(http, tmp_path):
    (path := tmp_path / "a.png").write_bytes(picture(1))
    assert http.post("/v1/jobs/embed", json={"url": str(path), "model": "light"}).status_code == 400
    job = finished(http, http.post("/v1/jobs/embed", json={"url": path.as_uri(), "model": "light"}))
    assert job["error"]["code"] == "fetch_denied"
    assert http.post("/v1/models/stolen", json={"source": str(path)}).status_code == 400
    assert http.post("/v1/runs", json={"sources": [str(tmp_path)], "model": "light"}).status_code == 403


@pytest.mark.parametrize("inputs", [{"a": [[1] * 16], "b": [[2] * 16]}, add_sub_call()["inputs"]])
def test_infer_jobs(http, inputs):
    job = finished(http, http.post("/v1/jobs/infer", json={"model": "add-sub", "inputs": inputs}))
    assert loaded(http.get(f"/v1/jobs/{job['id']}/result"))["sum"].tolist() == [[3] * 16]
    assert loaded(httpx.get(job["link"], trust_env=False))["sum"].tolist() == [[3] * 16]
    outputs = http.get(f"/v1/jobs/{job['id']}/result?format=json").json()["outputs"]
    assert outputs[1] == {"name": "difference", "datatype": "FP32", "shape": [1, 16], "data": [-1] * 16}


@pytest.mark.parametrize("key", ["gw-plain", "gw/../x y?", "gw-ü\n"])
def test_embeddings_by_key(http, q, key):
    path, vector = f"/v1/embeddings/light/{quote(key, safe='')}", np.arange(24, dtype=np.float32)
    http.put(path, content=to_npy(vector)).raise_for_status()
    np.testing.assert_array_equal(q.embeddings.get("light", key), vector)
    http.put(path, json=http.get(f"{path}?format=json").json()).raise_for_status()
    http.put(path, json=(vector + 1).tolist()).raise_for_status()
    np.testing.assert_array_equal(loaded(http.get(path)), vector + 1)
    pickled = io.BytesIO()
    np.save(pickled, vector.astype(object))
    for wrong in (b"[1, 2]", b'"x"', pickled.getvalue(), to_npy(vector)[:-1], b"\x93NUMPY\x01\x00\x02\x00{("):
        assert http.put(path, content=wrong).status_code == 400
    assert [call(path).status_code for call in (http.delete, http.delete, http.get)] == [204, 404, 404]


def test_a_model_goes_up_comes_down_and_goes_up_again(http, tmp_path):
    body = graphs.add_sub(tmp_path).read_bytes()
    job = finished(http, http.post("/v1/models/gw-up?version=3&max_batch=4", content=iter([body[:9], body[9:]])))
    assert http.get(f"/v1/jobs/{job['id']}/result").json()["models"] == ["gw-up:3"]
    archive = http.get("/v1/models/gw-up/download").content
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        assert "gw-up/3/model.onnx" in members.getnames()
    assert finished(http, http.post("/v1/models/gw-again", content=archive))["state"] == "succeeded"
    assert http.get("/v1/models/gw-again").json()["max_batch"] == 4
    assert [http.delete(f"/v1/models/{name}").status_code for name in ("gw-up", "gw-again")] == [204, 204]
    assert "gw-up" not in {each["name"] for each in http.get("/v1/models").json()["models"]}


def test_runs(http, origin, tmp_path):
    call = {"sources": [*map(origin.url, range(5)), f"{origin.base}/none.png"], "model": "light"}
    run = finished(http, http.post("/v1/runs", json=call))
    assert (run["state"], run["embedded"], run["failed"]) == ("succeeded", 5, 1)
    assert run["id"] in [each["id"] for each in http.get("/v1/runs").json()]
    slow = http.post("/v1/runs", json=call | {"sources": [origin.silent("/slow.png")]}).headers["location"]
    assert http.delete(slow).json()["state"] == "cancelled"
    for out in (str(tmp_path), "s3://inferq/models/x", "s3://other/runs/x", "s3://inferq/runs/../models"):
        assert http.post("/v1/runs", json=call | {"out": out}).status_code in (400, 403)
    assert http.post("/v1/runs", json=call | {"sources": ["s3://inferq/models/"]}).status_code == 403


def test_the_old_embedding_route(http, origin):
    def post(name, url=None):
        return http.post("/embedding", json={"img_url": url or origin.url(6), "onnx_name": name})

    for alias in ("gw_decoder", "gw_whole.onnx"):
        http.put(f"/v1/aliases/{alias}", json={"target": "light"}).raise_for_status()
    for name in ("light", "light:1", "light.onnx", "gw_decoder.onnx", "gw_whole.onnx", "gw_whole"):
        assert is_embedding_of(6, loaded(httpx.get(post(name).json()["msg"], trust_env=False)))
    assert post("../light.onnx").status_code == 404
    failed = post("light", f"{origin.base}/none")
    assert failed.status_code == 400 and "answered 404" in failed.json()["detail"]
    for alias in ("gw_decoder", "gw_whole.onnx"):
        http.delete(f"/v1/models/{alias}").raise_for_status()


def predict(http, path, request, **headers):
    return http.post(path, content=request, headers={"content-type": "application/x-protobuf", **headers})


def test_predict_a_large_image_in_the_published_wire_format(http, q, tmp_path):
    text = """g (float[1,3,1200,1200] image) => (float[1,3,1,1] scores, int64[4] labels) {
        scores = GlobalMaxPool(image)
        labels = Shape(image) }"""
    q.models.upload("gw-large", graphs.save(tmp_path / "large.onnx", text)).result(120)
    image = np.random.default_rng(0).random((1, 3, 1200, 1200), np.float32)
    request = message_types()[0]()
    request.inputs["image"].ParseFromString(numpy_helper.from_array(image).SerializeToString())
    encoded = request.SerializeToString()
    reply = predict(http, "/v1/models/gw-large/versions/1:predict", encoded).raise_for_status().content
    assert (encoded[0] >> 3, reply[0] >> 3) == (2, 1)
    outputs = message_types()[1].FromString(reply).outputs
    arrays = {k: numpy_helper.to_array(TensorProto.FromString(outputs[k].SerializeToString())) for k in outputs}
    np.testing.assert_array_equal(arrays["scores"], image.max((2, 3), keepdims=True), strict=True)
    np.testing.assert_array_equal(arrays["labels"], np.array(image.shape), strict=True)


def test_predict_in_json_with_typed_fields(http):
    given = {
        "x": (TensorProto.FLOAT, [2.5]),
        "text": (TensorProto.STRING, [b"hi"]),
        "flag": (TensorProto.BOOL, [True]),
        "half": (TensorProto.FLOAT16, [0.5]),
    }
    inputs = {k: json_format.MessageToDict(helper.make_tensor(k, kind, [1], v)) for k, (kind, v) in given.items()}
    path, call = "/v1/models/gw-mixed:predict", {"inputs": inputs, "outputFilter": ["whole", "echo", "half_again"]}
    outputs = http.post(path, json=call, headers={"accept": "application/json"}).json()["outputs"]
    values = {k: numpy_helper.to_array(json_format.ParseDict(v, TensorProto())).tolist() for k, v in outputs.items()}
    assert values == {"whole": [2], "echo": ["hi"], "half_again": [0.5]}
    for wrong in ({"dataLocation": "EXTERNAL"}, {"dims": [-1]}, {"rawData": "AA=="}, {"dataType": 16}):
        reply = http.post(path, json={"inputs": inputs | {"x": inputs["x"] | wrong}})
        assert (reply.status_code, reply.json()["error_code"]) == (400, 400)
    assert predict(http, path, b"\xff").status_code == 400
    assert "no model absent" in predict(http, "/v1/models/absent:predict", b"").json()["error_message"]


def test_metrics(http):
    def samples():
        families = text_string_to_metric_families(http.get("/metrics").text)
        found = [each for family in families for each in family.samples]
        return {each.name: each for each in found if each.labels.get("model", "add-sub:1") == "add-sub:1"}

    http.post("/v2/models/add-sub/infer", json=add_sub_call()).raise_for_status()
    found = until(lambda: "inferq_batch_size_bucket" in (now := samples()) and now, every=0.2)
    for name in ("jobs_total", "stage_seconds_total", "batch_size_bucket", "workers", "redis_memory_bytes"):
        assert found[f"inferq_{name}"].value > 0
    assert {"inferq_queue_jobs", "inferq_queue_oldest_seconds", "inferq_device_busy_ratio"} <= found.keys()


def test_a_delivered_job_leaves_no_record(http, q):
    before = {each.id for each in q.jobs(limit=10_000)}
    reply = http.post("/v2/models/add-sub/infer", json=add_sub_call(5, 3))
    assert reply.json()["outputs"][0]["data"] == [8] * 16
    until(lambda: {each.id for each in q.jobs(limit=10_000)} <= before)


def test_an_embedding_that_is_only_returned(http):
    job = http.post(
        "/v1/jobs/embed?model=light&store=false", content=picture(803), headers={"Content-Type": "image/png"}
    )
    result = http.get(f"{job.headers['Location']}/result?wait=30&format=json").json()
    assert cosine(np.array(result["data"]), graphs.light_embedding(picture(803))) > 0.999
    assert [http.get(job.headers["Location"]).json()[name] for name in ("uri", "link", "precision")] == [
        None,
        None,
        "fp32",
    ]


def test_a_run_is_updated(http, origin):
    out = f"s3://inferq/runs/{uuid.uuid4().hex}"
    for seeds, options in (([1, 2, 3], {"model": "light"}), ([4, 3, 2], {"update": True, "trust_urls": True})):
        origin.requests.clear()
        started = http.post("/v1/runs", json={"sources": list(map(origin.url, seeds)), "out": out, **options})
        ended = http.get(started.headers["location"], params={"wait": 30}).json()
        assert (ended["state"], ended["embedded"]) == ("succeeded", 3)
    assert origin.requests == ["/pictures/4.png"]
