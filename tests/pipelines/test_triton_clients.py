"""What Triton's clients and tools expect of Python models and ensembles."""

import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tests.gateway.serving import AUTH, Gateway
from tests.gateway.test_triton import tensors as inputs_of
from tests.pipelines.kit import each, ensemble, failure, link, python, row
from tests.support import graphs
from tests.support.processes import until

TEXT = {"kinds": ("FP32", "STRING")}
SCORES = np.array([[1, 3, 2]], np.float32)


@pytest.fixture(scope="module")
def gateway(python_stack):
    with Gateway(python_stack) as started:
        yield started


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def triton(request, gateway):
    """Calls a model with the array `x`."""
    module = request.param
    with module.InferenceServerClient(
        gateway.grpc_address if module is tritonclient.grpc else gateway.address
    ) as client:

        def infer(model, x, **options):
            return client.infer(model, inputs_of(module, x=x), headers=dict(AUTH), **options).as_numpy("y")

        infer.wanted = module.InferRequestedOutput
        yield infer


def edited(files, old, new):
    return {name: text.replace(old, new) if name.endswith(".pbtxt") else text for name, text in files.items()}


@pytest.fixture(scope="module")
def models(add):
    three = {"dims": ("3", "3")}
    calling = "result(ask(b'tc-echo', x, request_id=b'inner', parameters={'from': r.request_id()}).exec())"
    add(
        "tc",
        each("tc-echo", "[[json.dumps([r.request_id(), json.loads(r.parameters())])]]", **TEXT)
        | ensemble("tc-echoes", link("tc-echo"), **TEXT)
        | each("tc-caller", calling, **TEXT)
        | edited(each("tc-classes", "x", **three), 'name: "y"', 'name: "y" label_filename: "names.txt"')
        | {"tc-classes/names.txt": "ant\nbee\ncat\n"}
        | ensemble("tc-inner", link("tc-classes"), **three)
        | ensemble("tc-outer", link("tc-inner"), **three)
        | each("tc-bytes", "x", kinds=("STRING", "STRING"))
        | edited(each("tc-planes", "x", dims=("3, -1, 2", "3, -1, 2")), 'name: "x"', 'name: "x" format: FORMAT_NCHW')
        | each("tc-grid", "x", dims=("-1, -1", "-1, -1")),
    )


pytestmark = pytest.mark.usefixtures("models")


def test_a_request_id_and_parameters_reach_python_models_and_their_callees(triton):
    given = {"tone": "très sec", "count": 3, "loud": True}

    def heard(model, **options):
        return json.loads(triton(model, row(1)["x"], **options).item())

    for model in ("tc-echo", "tc-echoes"):
        assert heard(model, request_id="mine", parameters=given, priority=1, timeout=10**9) == ["mine", given]
    assert heard("tc-echo")[1] == {}
    assert heard("tc-caller", request_id="outer", parameters=given) == ["inner", {"from": "outer"}]
    with pytest.raises(InferenceServerException, match="65,536 characters"):
        heard("tc-echo", parameters={"long": "x" * 70_000})


def test_an_ensemble_has_its_steps_labels_and_its_steps_have_statistics(triton, client, gateway):
    def counts():
        found = {
            each["name"]: each["inference_stats"] for each in gateway.http.get("/v2/models/stats").json()["model_stats"]
        }
        return [
            found[name][field]["count"]
            for name in ("tc-outer", "tc-inner", "tc-classes")
            for field in ("success", "queue")
        ]

    before = counts()[0]
    assert triton("tc-outer", SCORES, outputs=[triton.wanted("y", class_count=1)]).item() == b"3.000000:1:bee"
    assert client.infer("tc-outer", {"x": SCORES}, top_k=1).result(60)["y_labels"].item() == "bee"
    assert client.models.labels("tc-outer") == {"y": ["ant", "bee", "cat"]}
    until(lambda: counts() == [before + 2] * 6, every=0.2)


def test_unknown_models_and_repeated_outputs_are_refused(triton):
    with pytest.raises(InferenceServerException) as raised:
        triton("tc-absent", SCORES)
    assert raised.value.message().startswith("Request for unknown model")
    with pytest.raises(InferenceServerException, match="'y' is requested twice"):
        triton("tc-classes", SCORES, outputs=[triton.wanted("y")] * 2)


def test_an_inputs_format_is_kept(gateway, client, tmp_path):
    graphs.save(tmp_path / "m/1/model.onnx", "g (float[N,2,2,3] x) => (float[N,2,2,3] y) { y = Neg(x) }")
    (tmp_path / "m/config.pbtxt").write_text(
        'max_batch_size: 4 input { name: "x" format: FORMAT_NHWC dims: [2, 2, 3] }'
    )
    client.models.upload("tc-graph", tmp_path / "m").result(120)
    formats = [
        gateway.http.get(f"/v2/models/tc-{name}/config").json()["input"][0]["format"] for name in ("planes", "graph")
    ]
    assert formats == ["FORMAT_NCHW", "FORMAT_NHWC"]


def test_raw_binary_requests(gateway):
    def raw(model, body):
        reply = gateway.http.post(
            f"/v2/models/{model}/infer", content=body, headers={"Inference-Header-Content-Length": "0"}
        )
        if not (length := int(reply.headers.get("Inference-Header-Content-Length", 0))):
            return reply.status_code, reply.json()["error"]
        return json.loads(reply.content[:length])["outputs"][0]["shape"], reply.content[length:]

    data = np.arange(24, dtype=np.float32).tobytes()
    assert raw("tc-planes", data) == ([1, 3, 4, 2], data)
    assert raw("tc-bytes", b"\xff\0") == ([1, 1], b"\2\0\0\0\xff\0")
    assert [raw(*call)[0] for call in (("tc-planes", data[:-4]), ("tc-grid", data), ("tc-classes", data))] == [400] * 3


def test_bytes_that_a_format_cannot_hold_are_an_error(gateway, client):
    x = np.array([[b"\xff\0"]], object)
    with tritonclient.http.InferenceServerClient(gateway.address) as triton:
        outputs = [tritonclient.http.InferRequestedOutput("y", binary_data=False)]
        with pytest.raises(InferenceServerException, match="not UTF-8"):
            triton.infer("tc-bytes", inputs_of(tritonclient.http, x=x), outputs=outputs, headers=dict(AUTH))
    job = client.infer("tc-bytes", {"x": x})
    assert job.result(60)["y"].item() == b"\xff\0"
    assert [gateway.http.get(f"/v1/jobs/{job.id}/result?format={form}").status_code for form in ("json", "npz")] == [
        400
    ] * 2


def test_an_ensemble_without_batches_gives_its_steps_a_batch_of_one_and_may_reshape(add, client, refusal):
    flat = {"dims": ("4", "4")}
    steps = each("tc-rows", "x + (x.shape == (1, 4))", **flat) | each("tc-flat", "x * x.ndim * 2", batch=0, **flat)
    chain = link("tc-rows", "x", "a"), link("tc-flat", "a", "b"), link("tc-rows", "b", "y")
    square = edited(
        ensemble("tc-square", *chain, batch=0, dims=("2, 2", "2, 2")), "[2, 2]", "[2, 2] reshape { shape: 4 }"
    )
    add("tc-more", steps | ensemble("tc-lone", *chain, batch=0, **flat) | square)
    assert client.infer("tc-lone", {"x": [0, 1, 2, 3]}).result(60)["y"].tolist() == [3, 5, 7, 9]
    assert client.infer("tc-square", {"x": [[0, 1], [2, 3]]}).result(60)["y"].tolist() == [[3, 5], [7, 9]]
    assert "Make the two agree" in refusal(steps | ensemble("m", *chain, batch=8, **flat))


MEASURING = """
def initialize(self, args):
    family = lambda name, kind: pb.MetricFamily(name=name, description="About\\nit", kind=kind)
    self.calls = family("calls", pb.MetricFamily.COUNTER).Metric(labels={"note": 'a"\\n'})
    self.last = family("last", pb.MetricFamily.GAUGE).Metric()
    self.sizes = family("sizes", pb.MetricFamily.HISTOGRAM).Metric(buckets=[1, 10])

def execute(self, requests):
    x = value(requests[0]).item()
    self.calls.increment(x), self.last.set(float("nan")), self.sizes.observe(x)
    return [answer([[self.calls.value()]])]
"""


def test_custom_metrics_are_exported_with_inferqs_own(add, client, gateway):
    add("tc-measuring", python("tc-measuring", MEASURING, batch=1))
    assert [client.infer("tc-measuring", row(x)).result(60)["y"].item() for x in (1, 5)] == [1, 6]
    assert "calls is a counter, which cannot fall" in failure(client.infer("tc-measuring", row(-1)))

    def exported():
        families = text_string_to_metric_families(gateway.http.get("/metrics").text)
        found = {(s.name, s.labels.get("le") or s.labels.get("note")): s for each in families for s in each.samples}
        return found if getattr(found.get(("sizes_count", None)), "value", 0) == 2 else None

    samples = until(exported, every=0.2)
    assert (samples["calls", 'a"\n'].value, samples["calls", 'a"\n'].labels["worker"]) == (6, client.workers()[0].name)
    assert [samples["sizes_bucket", bound].value for bound in ("1.0", "10.0", "+Inf")] == [1, 2, 2]
    assert np.isnan(samples["last", None].value)
