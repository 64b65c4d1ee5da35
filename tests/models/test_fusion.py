"""The graph that CUDA runs, checked on the CPU against the one that is stored."""

import pytest

from inferq_models.formats import onnxfile
from inferq_models.runtime import fusion
from tests.models import kit
from tests.models.kit import fused


@pytest.mark.parametrize(
    ("stored", "convert", "least"), [("fp32", False, 0.9999999), ("fp32", True, 0.9999), ("fp16", False, 0.9999)]
)
@pytest.mark.parametrize(("activation", "operator"), [("gelu", "BiasGelu"), ("gelu_new", "FastGelu"), ("relu", "Relu")])
def test_a_fused_transformer_gives_the_same(upload, tmp_path, stored, convert, least, activation, operator):
    source = kit.tiny_vit(tmp_path / "source")
    settings = {"model_type": "vit", "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_act": activation}
    (prepared,) = upload(kit.write(source, {"config.json": settings}), precision=stored)
    operators, lowest = fused(prepared, tmp_path / "fused", convert=convert)
    assert lowest > least
    assert (operators["Split"], operators["LayerNormalization"], operators["SkipLayerNormalization"]) == (0, 1, 4)
    # What is left adds the positions and each query's bias.
    assert (operators[operator], operators["Add"]) == (2, 5 if activation == "relu" else 3)


def test_a_graph_from_elsewhere_is_left_alone(upload, tmp_path):
    (prepared,) = upload(kit.tiny_vit(tmp_path))
    model = onnxfile.load(prepared.folder / "model.onnx")
    model.producer_name = "pytorch"
    assert not fusion.applies(model)


@pytest.mark.slow
def test_published_models_give_the_same_when_fused(from_hub, tmp_path):
    assert fused(from_hub("facebook/dinov2-small")[0], tmp_path / "dinov2")[1] > 0.999999
