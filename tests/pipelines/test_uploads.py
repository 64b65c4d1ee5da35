"""What an upload makes of a Python model, and the API that its code sees."""

import io
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq.tensors import DTYPES
from inferq_models.pipelines import api
from tests.models.kit import DOUBLE, model
from tests.pipelines.kit import each, python

COMPLETING = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [2]})
    config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [-1]})
    config.set_max_batch_size(16)
    config.set_dynamic_batching()
    return config

def initialize(self, args):
    config = json.loads(args["model_config"])
    assert pb.triton_string_to_numpy(pb.get_output_config_by_name(config, "y")["data_type"]) is np.int32
    assert pb.get_input_config_by_name(config, "y") is None and "dynamic_batching" in config
    assert not pb.using_decoupled_model_transaction_policy(config)

def execute(self, requests):
    return [answer(value(r)) for r in requests]
"""


def sample(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return {"one.npz": file.getvalue()}


ONE = sample(x=np.ones((1, 1), np.float32))


def test_the_code_can_stand_in_for_the_config(check):
    (spec,) = check({"m/1/model.py": python("m", COMPLETING)["m/1/model.py"]})
    assert (spec.platform, spec.max_batch) == ("python", 16)
    assert [(each.datatype, each.shape) for each in (*spec.inputs, *spec.outputs)] == [
        ("INT32", (-1, 2)),
        ("INT32", (-1, -1)),
    ]


def test_nothing_is_imported_unless_the_operator_allows_it(refusal, tmp_path):
    files = each("m", "x") | {"m/1/model.py": f"open({str(tmp_path / 'imported')!r}, 'w')"}
    assert "INFERQ_ALLOW_PYTHON_MODELS" in refusal(files, "forbidden", allow_python=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"m/1/model.py": "\nimport no_such_library"}, "imports no_such_library in its import, at model.py, line 2"),
        (each("m", "__import__('no_such_library')"), "imports no_such_library in execute"),
        ({"m/1/model.py": "import helper", "m/1/helper.py": "\n\ndef ("}, "helper.py, line 3"),
        ({"m/1/model.py": "class Other: pass"}, "no class TritonPythonModel"),
        (python("m", "def initialize(self, args): 1 / 0\nexecute = None"), "in initialize, at model.py, line 20"),
        (python("m", "def initialize(self, args): pb.load_model\nexecute = None"), "utils.load_model"),
        (python("m", COMPLETING), "config.pbtxt gives the input x the data_type TYPE_FP32"),
        (each("m", "x", "model_transaction_policy { decoupled: true }"), "decoupled"),
        (each("m", "x", "sequence_batching {}"), "sequence_batching"),
        (each("m", "x", 'parameters { key: "EXECUTION_ENV_PATH" value {} }'), "EXECUTION_ENV_PATH"),
        (each("m", "x", outputs=()), "has no outputs"),
        ({"m/1/broken.onnx": "not a graph"}, "broken.onnx is not an ONNX model"),
    ],
)
def test_a_model_that_cannot_start_is_refused(refusal, files, words):
    assert words in refusal(each("m", "x") | files)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (each("m", "r.get_response_sender()"), "does not support InferenceRequest.get_response_sender"),
        (each("m", "ask('m', x).exec(decoupled=True)"), "does not support exec(decoupled=True)"),
        (each("m", "['text']"), "y is BYTES, not FP32"),
        (each("m", "x / 2", kinds=("FP32", "INT32")), "values that INT32 cannot hold"),
        (each("m", "x", outputs="yz"), "gave no output z"),
        (python("m", "def execute(self, requests): pass"), "answered 1 request(s) with NoneType"),
        (each("m", "result(ask('own', x).exec())") | {"m/1/own.onnx": model(DOUBLE)}, "expects FP32 [-1, 4]"),
    ],
)
def test_execute_has_to_pass_on_samples_but_not_on_made_up_inputs(check, refusal, files, words):
    assert words in refusal(files, samples=ONE)
    assert check(files)


def test_a_trial_calls_the_uploads_models_and_excuses_the_others(check, refusal):
    assert check(each("m", "result(ask('stored', x).exec())"), samples=ONE)
    files = each("m", "result(ask('wide', x).exec())") | {"wide/1/model.onnx": model(DOUBLE)}
    assert "expects FP32 [-1, 4]" in refusal(files, samples=ONE)


def test_reshape_applies_on_both_sides(check):
    config = """backend: "python" max_batch_size: 4
    input { name: "x" data_type: TYPE_FP32 dims: 1 reshape {} }
    output { name: "y" data_type: TYPE_FP32 dims: 1 reshape {} }"""
    assert check(each("m", "x + 0 // (x.ndim == 1)") | {"m/config.pbtxt": config}, samples=ONE)


def test_a_closed_model_leaves_no_modules(check):
    finders = list(sys.meta_path)
    check(each("m", "__import__('helper').N") | {"m/1/helper.py": "N = [[1]]"}, samples=ONE)
    assert not [name for name in sys.modules if name == "helper" or name.startswith("_inferq_model_")]
    assert sys.meta_path == finders


@pytest.mark.parametrize("dtype", [each for each in DTYPES.values() if each.kind != "O"])
def test_dlpack_and_type_numbers_go_both_ways(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = api.Tensor("t", array)
    for source in (tensor.to_dlpack(), tensor, array):
        other = api.Tensor.from_dlpack("u", source)
        assert np.shares_memory(other.as_numpy(), array) and other.shape() == [2, 3]
    assert api.triton_to_numpy_type(tensor.triton_dtype()) == dtype
    assert api.numpy_to_triton_type(dtype.type) == tensor.triton_dtype()


@given(st.lists(st.binary(max_size=9), max_size=5))
def test_byte_tensors_survive_serialising(values):
    assert api.deserialize_bytes_tensor(api.serialize_byte_tensor(np.array(values, object))).tolist() == values


def test_the_logger_writes_at_each_level(caplog):
    caplog.set_level("DEBUG", "inferq_models")
    for write in (api.Logger.log_verbose, api.Logger.log_info, api.Logger.log_warn, api.Logger.log_error):
        write("100%")
    api.Logger.log("100%", api.Logger.WARNING)
    assert [(each.levelno, each.message) for each in caplog.records] == [(n, "100%") for n in (10, 20, 30, 40, 30)]
