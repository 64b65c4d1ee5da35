"""Pooling for models that take tensors, such as text encoders. It becomes an output of the graph itself."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from inferq.specs import TensorSpec
from inferq.tensors import show_shape
from inferq_models.formats import onnxfile, signature
from inferq_models.formats.declared import ENTRY, Candidate, Parameters
from inferq_models.formats.files import place, refuse

OUTPUT = "embedding"
_MASK = "attention_mask"


def add_output(candidate: Candidate, folder: Path) -> Candidate:
    """The candidate with a further output, `embedding`, if it takes no images and its settings ask for one."""
    declared, parameters = candidate.declared, candidate.declared.parameters
    if candidate.processor is not None or not (
        parameters.embedding_output or parameters.pooling or parameters.normalize
    ):
        return candidate
    files = onnxfile.with_external_data(candidate.graph)
    model = onnx.ModelProto.FromString(files.pop(candidate.graph.name).read_bytes())
    if any(OUTPUT in node.output for node in model.graph.node):
        raise refuse(f"{candidate.name} has a value called {OUTPUT} already. Add it without the embedding options.")
    inputs, outputs = signature.read(model, declared)
    source = _choose(candidate.name, outputs, parameters)
    _append(model.graph, source, parameters, masked=any(each.name == _MASK for each in inputs))

    for name, path in files.items():
        place(path, folder / name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ENTRY).write_bytes(model.SerializeToString(deterministic=True))
    declared = declared.but(
        outputs=declared.outputs and (*declared.outputs, TensorSpec(name=OUTPUT, datatype="FP32", shape=None)),
        parameters=parameters.but(embedding_output=None, pooling=None, normalize=False),
    )
    return replace(candidate, graph=folder / ENTRY, declared=declared)


def _choose(model: str, outputs: signature.Specs, parameters: Parameters) -> TensorSpec:
    usable = [
        each for each in outputs if each.datatype == "FP32" and len(each.shape or ()) in (2, 3) and not each.reshape
    ]
    if not usable:
        raise refuse(f"{model} has no float32 output of shape [N, tokens, D] or [N, D] to make an embedding from.")
    chosen = [each for each in usable if parameters.embedding_output in (None, each.name)]
    if len(chosen) != 1:
        choices = ", ".join(f"{each.name} {show_shape(each.shape)}" for each in usable)
        raise refuse(f"Which output of {model} is the embedding? Choose --embedding-output from {choices}.")
    (source,) = chosen
    if len(source.shape or ()) == 3 and parameters.pooling is None:
        raise refuse(
            f"Output {source.name} of {model} has {show_shape(source.shape)}: one vector per token. "
            "Choose --pooling cls (the first token), mean (their average) or none (all of them)."
        )
    return source


def _append(graph: onnx.GraphProto, source: TensorSpec, parameters: Parameters, *, masked: bool) -> None:
    """Uses only operators that are the same in every opset."""

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{OUTPUT}.{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def integers(shape: list[int], *values: int) -> str:
        return node("Constant", value=helper.make_tensor("", onnx.TensorProto.INT64, shape, values))

    x, shape = source.name, source.shape or ()
    if len(shape) == 3 and parameters.pooling != "none":
        shape = shape[::2]
        if parameters.pooling == "cls":
            x = node("Gather", x, integers([], 0), axis=1)
        elif masked:
            shares = node("LpNormalization", node("Cast", _MASK, to=onnx.TensorProto.FLOAT), p=1, axis=1)
            x = node("Flatten", node("MatMul", node("Reshape", shares, integers([3], 0, 1, -1)), x))
        else:
            x = node("Flatten", node("GlobalAveragePool", node("Transpose", x, perm=[0, 2, 1])))
    if parameters.normalize:
        x = node("LpNormalization", x, p=2, axis=len(shape) - 1)
    graph.node.append(helper.make_node("Identity", [x], [OUTPUT]))
    lengths = [None if each < 0 else each for each in shape]
    graph.output.append(helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, lengths))
