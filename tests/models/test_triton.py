"""Triton folders, repositories and archives, and configs."""

import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferq.uploads import ModelConfig, TensorConfig
from tests.models import kit
from tests.models.kit import DOUBLE, EIGHT_PIXELS, MEAN_COLOUR, downloaded, model, runner, tar

GRAPH = model(DOUBLE).SerializeToString()
CONFIG = """
# A comment.
name: "theirs"  platform: "onnxruntime_onnx"  max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }]
output [{ name: "y" data_type: TYPE_FP32 dims: 4 label_filename: "labels.txt" }]
dynamic_batching { preferred_batch_size: [4] max_queue_delay_microseconds: 1500 }
instance_group [{ count: 2 kind: KIND_GPU }]
parameters { key: "intra_op_thread_count" value { string_value: "2" } }
"""
FOLDER = {"config.pbtxt": CONFIG, "labels.txt": "\ufeffcat \r\n\r\ncafé\r\ndog\r\n  \r\n", "2/model.onnx": GRAPH}


def assert_uploads_again_unchanged(upload, first):
    (again,) = upload(downloaded(first), name=first.spec.name)
    assert again.spec.but(trial_seconds=0) == first.spec.but(trial_seconds=0)


def test_a_model_folder(upload, tmp_path):
    (prepared,) = upload(kit.write(tmp_path, FOLDER))
    spec = prepared.spec
    assert (spec.name, prepared.version, spec.max_batch, spec.queue_delay) == ("m", 2, 8, 0.0015)
    assert (prepared.folder / spec.outputs[0].labels).read_bytes().decode() == "cat\n\ncafé\ndog\n"
    assert runner(prepared).run({"x": np.ones((3, 2, 2), "f")}, ["y"])["y"].tolist() == [[2] * 4] * 3
    assert_uploads_again_unchanged(upload, prepared)
    assert upload(FOLDER, version=7)[0].version == 7


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [10, 2]),
        ("version_policy { all {} }", [10, 2, 1]),
        ("version_policy { specific { versions: [1] } }", [1]),
    ],
)
def test_the_version_policy_picks_versions(upload, policy, versions):
    source = {"config.pbtxt": policy, **{f"{number}/model.onnx": GRAPH for number in (1, 2, 10)}}
    assert [each.version for each in upload(source)] == versions


def test_a_repository_keeps_its_names(upload, tmp_path):
    files = {"a/1/model.onnx": GRAPH, "b/config.pbtxt": 'default_model_filename: "net.bin"', "b/5/net.bin": GRAPH}
    found = upload(kit.write(tmp_path, {**files, "README.md": ""}), name="b", max_batch=4)
    assert [(each.spec.name, each.version, each.spec.max_batch) for each in found] == [("b", 5, 4), ("a", 1, 0)]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("max_batch: 8", 'no field named "max_batch"'),
        ("sequence_batching {}", "sequence_batching"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch on x"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('platform: "tensorrt_plan"', "tensorrt_plan"),
        ("version_policy { specific { versions: [4] } }", "version_policy"),
        ('default_model_filename: "../model.onnx"', "not inside"),
        ('default_model_filename: "net.onnx"', "has no net.onnx"),
        ('input { name: "z" }', "needs the input x"),
        ('output { name: "z" }', "whose outputs are y"),
        ('input { name: "x" data_type: TYPE_INT32 }', "INT32, and the graph's is FP32"),
        ('input { name: "x" dims: [4] }', "[4], and the graph's has [-1, 4]"),
        ('max_batch_size: 2 input { name: "x" dims: [5] }', "[-1, 5]"),
        ('max_batch_size: 2 input { name: "x" dims: [5] reshape { shape: [4] } }', "same number of elements"),
        ('input { name: "x" optional: true }', "cannot do without"),
        ('output { name: "y" label_filename: "gone.txt" }', "no such file"),
        ('output { name: "y" label_filename: "../../labels.txt" }', "not inside"),
        ('parameters { key: "inferq.pooling" value { string_value: "max" } }', "inferq.pooling"),
        ('parameters { key: "inferq.poling" value { string_value: "cls" } }', "inferq.poling"),
    ],
)
def test_a_wrong_config_is_refused_by_name(refusal, config, words):
    assert words in refusal({"config.pbtxt": config, "1/model.onnx": GRAPH})


def test_an_empty_label_file_is_refused(refusal):
    assert "labels.txt is empty" in refusal({**FOLDER, "labels.txt": ""})


def test_optional_inputs(upload):
    graph = model("(float[N] x, float[1] bias) => (float[N] y) { y = Add(x, bias) }", bias=np.ones(1, "f"))
    config = 'input [{ name: "x" dims: [-1] }, { name: "bias" dims: [1] optional: true }]'
    for source in ({"a.onnx": graph}, {"config.pbtxt": config, "1/model.onnx": graph}):
        (prepared,) = upload(source)
        assert [each.optional for each in prepared.spec.inputs] == [False, True]
        x, loaded = np.zeros(1, "f"), runner(prepared)
        assert (loaded.run({"x": x}, ["y"])["y"], loaded.run({"x": x, "bias": x + 5}, ["y"])["y"]) == (1, 5)
        assert_uploads_again_unchanged(upload, prepared)


def test_a_config_built_in_python(upload):
    config = ModelConfig(
        inputs=[TensorConfig(name="x", datatype="FP32", dims=[1], reshape=[])],
        outputs=[TensorConfig(name="y", datatype="FP32", dims=[1], reshape=[], labels=["only"])],
        max_batch_size=4,
    )
    (prepared,) = upload({"a.onnx": model(DOUBLE.replace("N,4", "N"))}, config=config)
    assert runner(prepared).run({"x": np.ones((2, 1), "f")}, ["y"])["y"].tolist() == [[2], [2]]
    assert (prepared.folder / prepared.spec.outputs[0].labels).read_text() == "only\n"
    assert_uploads_again_unchanged(upload, prepared)


@settings(max_examples=30)
@given(
    kind=st.sampled_from(["bool", "int8", "uint16", "int64", "uint64", "float16", "double", "string"]),
    dims=st.lists(st.sampled_from(["0", "1", "3", "L"]), max_size=3),
    max_batch=st.sampled_from([0, 1, 5]),
)
def test_any_signature_survives_a_download(upload, kind, dims, max_batch):
    shape = ["N"] * bool(max_batch) + dims
    tensor = f"{kind}[{','.join(shape)}]" if shape else kind
    (prepared,) = upload({"a.onnx": model(f"({tensor} x) => ({tensor} y) {{ y = Identity(x) }}")}, max_batch=max_batch)
    assert prepared.spec.inputs[0].shape == tuple(int(each) if each.isdigit() else -1 for each in shape)
    assert_uploads_again_unchanged(upload, prepared)


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"precision": "fp16", "normalize": True, "pool": "a"}])
def test_a_built_model_survives_a_download(upload, tmp_path, options):
    assert_uploads_again_unchanged(upload, upload(kit.tiny_vit(tmp_path), **options)[0])


def test_an_image_model_that_is_not_batched_survives_a_download(upload):
    (prepared,) = upload({"a.onnx": model(MEAN_COLOUR)}, preprocess=EIGHT_PIXELS, max_batch=0)
    assert_uploads_again_unchanged(upload, prepared)


def test_an_archive_made_on_a_mac(upload):
    files = {"./repo/a/1/model.onnx": GRAPH, "./repo/a/1/._model.onnx": b"x", "__MACOSX/a/config.pbtxt": b"x"}
    (prepared,) = upload({"a.tgz": tar({**files, "./.DS_Store": b"x"})})
    assert (prepared.spec.name, set(prepared.spec.files)) == ("m", {"config.pbtxt", "model.onnx"})


def test_an_archive_stays_in_its_folder_and_under_the_limit(refusal, tmp_path):
    link = tarfile.TarInfo("a/1")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    assert "link" in refusal({"a.tar.gz": tar({"": link, "a/1/model.onnx": GRAPH})})
    for name in ("../escaped", str(tmp_path / "escaped")):
        assert "not inside" in refusal({"a.tar.gz": tar({name: b"x"})})
    assert not list(tmp_path.iterdir())
    refusal({"a.tar.gz": tar({"a/1/model.onnx": bytes(10**6)})}, "too_large", max_bytes=10**5)
    whole = tar({"a/1/model.onnx": np.random.default_rng(0).bytes(10**5)})
    for broken in (whole[:5000], b"<html>"):
        assert "does not unpack" in refusal({"a.tar.gz": broken})
