"""Ensembles, and pipelines as the models of embed jobs and runs."""

import asyncio
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import inferq
from inferq import InferqError
from inferq.specs import ModelSpec, Step, TensorSpec
from inferq_models.pipelines.ensemble import Ensemble
from tests.gateway.serving import Gateway
from tests.models.kit import DOUBLE, EIGHT_PIXELS, MEAN_COLOUR, model
from tests.pipelines.kit import each, ensemble, failure, link, number, python, row
from tests.support.pictures import picture

WAIT = "dynamic_batching { max_queue_delay_microseconds: 300000 }"
TWICE = {"twice/1/model.onnx": model(DOUBLE.replace("4", "1")), "twice/config.pbtxt": "max_batch_size: 8"}
TEXT = {"kinds": ("STRING", "STRING")}
DECODE = """
def execute(self, requests):
    import io
    from PIL import Image
    files = [value(r).item() if value(r).dtype == object else value(r).tobytes() for r in requests]
    pictures = [Image.open(io.BytesIO(file)).convert("RGB").resize((8, 8), 2) for file in files]
    return [answer(np.asarray(each).transpose(2, 0, 1)[None] / 255) for each in pictures]
"""


def meeting(name, other, folder):
    """Answers a positive input only once `other` is running too."""
    code = f"""
    def execute(self, requests):
        if value(requests[0]).item() > 10:
            pathlib.Path({str(folder / name)!r}).touch()
            while not pathlib.Path({str(folder / other)!r}).exists():
                time.sleep(0.01)
        return [answer(value(r)) for r in requests]
    """
    return python(name, code, batch=1)


def test_independent_steps_run_at_once(client, add, tmp_path):
    steps = ("join", {"a": "l", "b": "r"}, {"y": "y"}), link("left", target="l"), link("right", target="r")
    files = meeting("left", "right", tmp_path) | meeting("right", "left", tmp_path)
    files |= each("join", "value(r, 'a') + value(r, 'b')", inputs="ab") | ensemble("diamond", *steps, batch=1)
    add("diamond", files)
    assert number(client.infer("diamond", row(21))) == 42


def test_steps_are_batched_with_other_jobs_and_fail_alone(client, add):
    files = TWICE | each("counted", "x * 100 + len(requests) + 0 // int(x.item() - 6)", WAIT)
    add("batched", files | ensemble("batched", link("twice", target="t"), link("counted", "t")))
    answers = list(map(number, client.infer_many("batched", [row(n) for n in range(10, 18)])))
    assert [each // 100 for each in answers] == list(range(20, 36, 2))
    assert max(each % 100 for each in answers) > 1
    bad, good = client.infer_many("batched", [row(3), row(4)])
    assert "counted:1" in failure(bad) and number(good) // 100 == 8


def test_the_gateway_calls_a_pipeline(python_stack, add):
    add("greeting", each("greeter", "[[b'hello ' + x.item()]]", **TEXT) | ensemble("greeting", link("greeter"), **TEXT))
    body = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1, 1], "data": ["you"]}]}
    with Gateway(python_stack) as gateway:
        reply = gateway.http.post("/v2/models/greeting/infer", json=body)
    assert reply.json()["outputs"][0]["data"] == ["hello you"]


def test_steps_are_pinned_at_upload(client, add, tmp_path):
    def repository(version):
        inner = ensemble("middle", link("plus"))
        return each("plus", f"x + {version}", version=version) | inner | ensemble("top", link("middle"))

    assert set(add("top", repository(1)).models) == {"plus:1", "middle:1", "top:1"}
    assert set(add("top", repository(1) | each("extra", "x")).models) == {"plus:1", "middle:1", "top:1", "extra:1"}
    add("plus", each("plus", "x + 2", version=2))
    assert number(client.infer("top", row(0))) == 1
    with pytest.raises(InferqError, match="the ensemble middle:1"):
        client.models.remove("plus:1")

    client.models.upload("same", client.models.download("middle", tmp_path)).result(60)
    assert client.models.get("same").fingerprint == client.models.get("middle").fingerprint
    assert set(add("top", repository(2)).models) == {"plus:2", "middle:2", "top:2"}
    assert client.models.get("top:1").fingerprint != client.models.get("top:2").fingerprint
    client.models.alias("newest", "plus")
    add("by-alias", ensemble("by-alias", link("newest")))
    assert [number(client.infer(ref, row(0))) for ref in ("top:1", "top", "same", "by-alias")] == [1, 2, 1, 2]


def test_pipelines_embed_images(client, add, origin, tmp_path):
    file, colour = {"kinds": ("STRING", "FP32"), "dims": ("1", "3")}, link("colour", "pixels")
    files = {"colour/1/model.onnx": model(MEAN_COLOUR), "colour/config.pbtxt": "max_batch_size: 8"}
    files |= python("from-file", DECODE, kinds=("STRING", "FP32"), dims=("1", "3, 8, 8"))
    files |= python("from-vector", DECODE, kinds=("UINT8", "FP32"), dims=("-1", "3, 8, 8"))
    files |= ensemble("by-file", link("from-file", target="pixels"), colour, **file)
    files |= each("by-pixels", "result(ask('colour', x).exec())", dims=("3, 8, 8", "3"))
    add("by-file", files | {"by-pixels/preprocessor_config.json": EIGHT_PIXELS})
    vector = {"kinds": ("UINT8", "FP32"), "dims": ("-1", "3")}
    add("by-vector", ensemble("by-vector", link("from-vector", target="pixels"), colour, **vector))

    urls = [origin.url(seed) for seed in range(12)]
    small = [Image.open(io.BytesIO(picture(seed))).resize((8, 8), 2) for seed in range(12)]
    expected = np.array(small).mean(axis=(1, 2)) / 255
    for name in ("by-file", "by-vector", "by-pixels"):
        np.testing.assert_allclose(client.embed(urls[0], model=name).result(60), expected[0], atol=0.005)
    assert "model.py, line" in failure(client.embed(b"no picture", model="by-file"))

    (tmp_path / "urls.txt").write_text("\n".join(urls))
    client.bulk(tmp_path / "urls.txt", out=tmp_path / "out", model="by-file").wait(60)
    np.testing.assert_allclose(inferq.load_run(tmp_path / "out")[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (ensemble("m", link("absent")), "absent is neither in this upload nor in the catalog"),
        (ensemble("m", link("twice"), kinds=("INT64", "FP32")), "x is INT64 [-1, 1] as the input of m, and FP32"),
        (ensemble("m", link("twice"), dims=("1", "2")), "FP32 [-1, 2] as the output of m"),
        (ensemble("m", link("twice"), batch=9), "takes at most 8"),
        (ensemble("m", link("twice"), link("twice")), "y comes both from"),
        (ensemble("m", link("twice", "typo")), "Nothing gives typo"),
        (ensemble("m", link("twice", target="t")), "Nothing gives y"),
        (ensemble("m", ("twice", {}, {"y": "y"})), "twice needs x"),
        (ensemble("m", ("twice", {"x": "x"}, {"z": "y"})), "has no output z"),
        (ensemble("m", link("twice", "t"), link("twice", "y", "t")), "form a cycle"),
        (ensemble("m", link("n")) | ensemble("n", link("m")), "in a cycle"),
        (ensemble("m"), "has no steps"),
    ],
)
def test_wrong_wiring_is_refused_at_upload(refusal, files, words):
    assert words in refusal(TWICE | files, allow_python=False)


@given(st.data())
def test_any_wiring_runs_the_needed_steps_once_and_in_order(data):
    """Step N adds 1 to the sum of two earlier tensors."""
    count = data.draw(st.integers(1, 8))
    sources = {n: data.draw(st.tuples(st.integers(0, n - 1), st.integers(0, n - 1))) for n in range(1, count + 1)}
    values, needs = [0], [set()]
    for n, (a, b) in sources.items():
        values.append(values[a] + values[b] + 1)
        needs.append({n} | needs[a] | needs[b])

    def spec(inputs, outputs, **more):
        ins, outs = ([TensorSpec(name=n, datatype="INT64", shape=()) for n in each] for each in (inputs, outputs))
        return ModelSpec(name="m", version=1, inputs=ins, outputs=outs, **more)

    steps = [
        Step(model=str(n), inputs={"a": str(a), "b": str(b)}, outputs={"y": str(n)})
        for n, (a, b) in data.draw(st.permutations(list(sources.items())))
    ]
    wired = Ensemble(spec("0", map(str, sources), steps=steps), [spec("ab", "y")] * count)
    wired.check()
    wanted, ran = data.draw(st.sets(st.integers(1, count), min_size=1)), []
    turns = data.draw(st.lists(st.integers(0, 4), min_size=count + 1, max_size=count + 1))

    async def run_step(ref, inputs, _):
        ran.append(int(ref))
        for _ in range(turns[int(ref)]):
            await asyncio.sleep(0)
        return {"y": inputs["a"] + inputs["b"] + 1}

    outputs = asyncio.run(wired.run({"0": np.array(0)}, list(map(str, wanted)), run_step))
    assert outputs == {str(n): values[n] for n in wanted}
    assert sorted(ran) == sorted(set().union(*(needs[n] for n in wanted)))
