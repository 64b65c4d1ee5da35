"""Uploads of .onnx files and safetensors folders."""

import hashlib
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from PIL import Image

from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq_models.formats import weights
from inferq_models.runtime.ort import ort
from inferq_models.upload.gather import localise
from tests.models import kit
from tests.models.kit import DOUBLE, EIGHT_PIXELS, MEAN_COLOUR, embedder, encode, model, runner

ORANGE = encode(Image.new("RGB", (20, 10), (255, 102, 0)))
TOKENS = """(float[N,3,8,8] x) => (float[N,3,64] tokens, float[N,3] pooled) {
    shape = Constant<value_ints=[0, 3, 64]>()
    tokens = Reshape(x, shape)
    pooled = ReduceMean<axes=[2,3], keepdims=0>(x) }"""
PRODUCT = "(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"


def external(location, length=64 * 64 * 4):
    proto = model(PRODUCT)
    tensor = proto.graph.initializer.add(name="w", data_type=1, dims=[64, 64], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value=str(length))
    return proto


@pytest.mark.parametrize("content", [model(DOUBLE), b"nonsense"], ids=["good", "bad"])
def test_the_subprocess_reports_through_its_result_file(tmp_path, content):
    job = {"name": "m", "staging": str(tmp_path), "hub": None, "options": {"version": 4}, "out": str(tmp_path / "out")}
    kit.write(tmp_path, {"source/a.onnx": content, "job.json": {**job, "max_bytes": 10**6, "threads": 1}})
    subprocess.run([sys.executable, "-m", "inferq_models.upload", tmp_path / "job.json"], check=True)
    result = json.loads((tmp_path / "out/result.json").read_text())
    if content == b"nonsense":
        assert result["error"]["code"] == "bad_model"
        return
    (entry,) = result["models"]
    spec = ModelSpec.model_validate(entry["spec"])
    on_disk = {
        each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in (tmp_path / entry["folder"]).iterdir()
    }
    assert on_disk == {name: each.sha256 for name, each in spec.files.items()}
    assert (entry["version"], spec.max_batch, spec.inputs[0].shape) == (4, 0, (-1, 4))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not an ONNX model"),
        (b"<html>", "not an ONNX model"),
        (model(PRODUCT, w=np.ones((64, 64), "f")).SerializeToString()[:9000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (model("(float[N] x) => (float[N] y) { y = Imaginary(x) }"), "Imaginary"),
        (model("(bfloat16[N] x) => (bfloat16[N] y) { y = Identity(x) }"), "BFLOAT16"),
        (model("(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }"), "sequence"),
        (external("../w.bin"), "not inside"),
        (external("/w.bin"), "not inside"),
        (external("w.bin"), "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_reason(refusal, content, words):
    assert words in refusal({"a.onnx": content})


def test_external_data_comes_along(upload, tmp_path):
    kit.write(tmp_path, {"a.onnx": external("data/w.bin"), "data/w.bin": np.eye(64, dtype="f").tobytes(), "other": ""})
    (prepared,) = upload(tmp_path / "a.onnx")
    assert set(prepared.spec.files) == {"config.pbtxt", "model.onnx", "data/w.bin"}
    assert runner(prepared).run({"x": np.ones((1, 64), "f")}, ["y"])["y"].sum() == 64


def test_a_link_out_of_the_folder_is_not_staged(tmp_path):
    kit.write(tmp_path, {"model/a.onnx": external("w.bin"), "private": "x"})
    (tmp_path / "model/w.bin").symlink_to(tmp_path / "private")
    with pytest.raises(InferqError, match="out of the model's folder"):
        localise(tmp_path / "model/a.onnx", tmp_path)


def test_a_large_file_is_not_loaded_by_the_caller(tmp_path):
    kit.write(tmp_path, {"a.onnx": model(PRODUCT, w=np.zeros(50_000_000, "f"))})
    script = f"from inferq_models.upload.gather import localise; localise({str(tmp_path / 'a.onnx')!r}, None)"
    assert kit.peak_megabytes(script) < 150
    (tmp_path / "a.onnx").unlink()


@pytest.mark.parametrize("what", ["opset", "IR version"])
def test_a_graph_that_is_newer_than_the_runtime_is_refused_in_plain_words(refusal, what):
    graph = model(DOUBLE)
    if what == "opset":
        graph.opset_import[0].version = 99
    else:
        graph.ir_version = 99
    said = refusal({"a.onnx": graph})
    assert f"it has {what} 99" in said and "Export it again" in said and "onnxruntime::" not in said


def test_the_size_limit(refusal):
    refusal({"a.onnx": model(DOUBLE)}, "too_large", max_bytes=10)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "mean = ReduceMean(x) y = Sub(x, mean)",
        "y = ReduceSum(x)",
        "q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)",
    ],
)
def test_rows_that_affect_each_other_cannot_be_declared_batchable(upload, refusal, body):
    source = {"a.onnx": model(f"(float[N,4] x) => (float[?,?] y) {{ {body} }}")}
    assert "declared to take batches" in refusal(source, max_batch=8)
    assert upload(source)[0].spec.max_batch == 0


def test_an_image_model_is_batched_only_if_its_rows_are_independent(upload):
    mixing = "(float[N,3,8,8] x) => (float[N,192] y) { flat = Flatten(x) y = Softmax<axis=0>(flat) }"
    graphs = (MEAN_COLOUR, MEAN_COLOUR.replace("N", "1"), mixing)
    assert [upload({"a.onnx": model(each)}, preprocess=EIGHT_PIXELS)[0].spec.max_batch for each in graphs] == [
        256,
        0,
        0,
    ]


def test_a_model_that_needs_real_inputs_asks_for_samples(upload, refusal, tmp_path):
    graph = "(float[N] x) => (float[7,11] y) { shape = Constant<value_ints=[7, 11]>() y = Reshape(x, shape) }"
    assert "--samples" in refusal({"a.onnx": model(graph)})
    np.savez(tmp_path / "a.npz", x=np.ones(77, "f"))
    assert upload({"a.onnx": model(graph)}, samples={"a.npz": tmp_path / "a.npz"})[0].spec.trial_seconds > 0


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (MEAN_COLOUR, [1, 0.4, 0]),
        (MEAN_COLOUR.replace("float", "double"), [1, 0.4, 0]),
        ("(float[N,H,W,3] x) => (float[N,3] y) { y = ReduceMean<axes=[1,2], keepdims=0>(x) }", [1, 0.4, 0]),
        ("(float[3,8,8] x) => (float[3] y) { y = ReduceMean<axes=[1,2], keepdims=0>(x) }", [1, 0.4, 0]),
        ("(uint8[N,8,8,3] x) => (uint8[N,3] y) { y = ReduceMax<axes=[1,2], keepdims=0>(x) }", [255, 102, 0]),
    ],
)
def test_pixels_arrive_in_the_layout_and_type_of_the_graph(upload, graph, expected):
    vector = embedder(upload({"a.onnx": model(graph)}, preprocess=EIGHT_PIXELS)[0])(ORANGE)
    assert vector.dtype == np.float32
    assert vector.tolist() == pytest.approx(expected, abs=1e-5)


def test_padding_comes_after_normalising_and_is_masked(upload):
    graph = """(float[N,3,8,8] x, int64[N,8,8] pixel_mask) => (float[N,3,8,8] y, int64[N,8,8] mask) {
        y = Identity(x) mask = Identity(pixel_mask) }"""
    (prepared,) = upload({"a.onnx": model(graph)}, preprocess={"size": {"longest_edge": 8}, "pad_size": 8})
    assert embedder(prepared, "y")(ORANGE)[2, :, 0].tolist() == [-1] * 4 + [0] * 4
    assert embedder(prepared, "mask")(ORANGE)[:, 0].tolist() == [1] * 4 + [0] * 4


def test_choosing_and_pooling_the_embedding(upload, refusal):
    source, image = {"a.onnx": model(TOKENS)}, {"preprocess": EIGHT_PIXELS}
    undecided = upload(source, **image)[0].spec.embedding
    assert (undecided.output, undecided.shapes) == (None, {"tokens": (3, 64), "pooled": (3,)})
    assert "cls (the first token), mean" in refusal(source, embedding_output="tokens", **image)
    assert "tokens [3, 64], pooled [3]" in refusal(source, embedding_output="other", **image)

    prints = set()
    for pooling, normalize, value in (("cls", False, 1), ("mean", False, 1.4 / 3), ("mean", True, 1 / 8)):
        (prepared,) = upload(source, embedding_output="tokens", pooling=pooling, normalize=normalize, **image)
        assert prepared.spec.embedding_shape() == (64,)
        assert embedder(prepared)(ORANGE).tolist() == pytest.approx([value] * 64, abs=1e-5)
        prints.add(prepared.spec.fingerprint)
    assert len(prints) == 3


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (True, {"pooling": "cls"}, [1, 2]),
        (True, {"pooling": "mean"}, [3, 4]),
        (True, {"pooling": "mean", "normalize": True}, [0.6, 0.8]),
        (False, {"pooling": "mean"}, [5, 6]),
    ],
)
def test_a_tensor_model_gains_a_pooled_output(upload, refusal, mask, options, expected):
    arguments = "float[N,T,2] x" + ", int64[N,T] attention_mask" * mask
    source = {"a.onnx": model(f"({arguments}) => (float[N,T,2] tokens) {{ tokens = Identity(x) }}")}
    (prepared,) = upload(source, max_batch=4, **options)
    inputs = {"x": np.array([[[1, 2], [5, 6], [9, 10]]], "f")}
    inputs |= {"attention_mask": np.array([[1, 1, 0]])} if mask else {}
    assert runner(prepared).run(inputs, ["embedding"])["embedding"][0].tolist() == pytest.approx(expected)
    assert upload(kit.downloaded(prepared))[0].spec.fingerprint == prepared.spec.fingerprint
    assert "cls (the first token), mean" in refusal(source, normalize=True)
    assert "from tokens [-1, -1, 2]" in refusal(source, embedding_output="other")


def test_a_preprocessor_config_must_fit_the_graph(refusal):
    assert "takes images of 8 x 8" in refusal({"a.onnx": model(MEAN_COLOUR)}, preprocess={"size": 9})
    assert "one RGB image" in refusal({"a.onnx": model(DOUBLE)}, preprocess=EIGHT_PIXELS)


def test_the_fingerprint_follows_results_and_not_names(upload):
    def fingerprint(graph=MEAN_COLOUR, preprocess=EIGHT_PIXELS, **options):
        return upload({"a.onnx": model(graph)}, preprocess=preprocess, **options)[0].spec.fingerprint

    assert fingerprint() == fingerprint(name="other", version=9, max_batch=2, pool="gpu")
    assert fingerprint() != fingerprint(preprocess={**EIGHT_PIXELS, "resample": 3})
    assert fingerprint() != fingerprint(MEAN_COLOUR.replace("Mean", "Max"))


@pytest.mark.parametrize(("dtype", "shards"), [(np.float16, 1), (ml_dtypes.bfloat16, 1), (np.float32, 3)])
def test_checkpoints_of_any_float_type_and_in_shards(upload, tmp_path, dtype, shards):
    (plain,), (other,) = upload(kit.tiny_vit(tmp_path / "a")), upload(kit.tiny_vit(tmp_path / "b", dtype, shards))
    assert other.spec.fingerprint == plain.spec.fingerprint


def test_large_weights_are_written_beside_the_graph(upload, tmp_path, monkeypatch):
    (inline,) = upload(kit.tiny_vit(tmp_path))
    monkeypatch.setattr(weights, "INLINE_BYTES", 30_000)
    (beside,), (reduced,) = upload(tmp_path), upload(tmp_path, precision="int8")
    assert "model.onnx.data" in beside.spec.files
    assert np.array_equal(embedder(beside)(ORANGE), embedder(inline)(ORANGE))
    assert kit.cosine(embedder(reduced)(ORANGE), embedder(inline)(ORANGE)) > 0.99


def test_a_folder_that_cannot_be_built_says_why(refusal, tmp_path):
    assert "lacks" in refusal(kit.write(kit.tiny_vit(tmp_path / "a"), {"config.json": {"model_type": "dinov2"}}))
    assert "whole safetensors" in refusal(kit.write(kit.tiny_vit(tmp_path / "b"), {"model.safetensors": "x"}))
    assert "inferq[export]" in refusal({"config.json": {"model_type": "swin"}, "model.safetensors": ""})
    assert "a.onnx, b.onnx" in refusal({"a.onnx": "", "b.onnx": ""})
    assert "does not exist" in refusal(tmp_path / "nothing", "bad_input")


def test_only_the_needed_files_of_a_folder_are_staged(tmp_path):
    kit.write(kit.tiny_vit(tmp_path), {"pytorch_model.bin": "", "README.md": "", "onnx/model.onnx": ""})
    assert set(localise(tmp_path, tmp_path)) == {"config.json", "preprocessor_config.json", "model.safetensors"}


def test_a_file_in_the_ort_format_is_refused_by_name(refusal, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "mobile.ort")
    options.log_severity_level = 3
    ort.InferenceSession(model(DOUBLE).SerializeToString(), options, providers=["CPUExecutionProvider"])
    assert "ORT format" in refusal(tmp_path / "mobile.ort")
