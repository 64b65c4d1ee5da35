"""Pooling for models that take tensors, such as text encoders. It becomes an output of the graph itself."""

from dataclasses import replace
from pathlib import Path

import onnx

from inferq.specs import EmbeddingSpec, TensorSpec
from inferq.tensors import show_shape
from inferq_models.formats import onnxfile, signature
from inferq_models.formats.declared import ENTRY, Candidate, Parameters
from inferq_models.formats.files import place, refuse
from inferq_models.runtime import pooling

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
    settings = EmbeddingSpec(pooling=parameters.pooling or "none", normalize=parameters.normalize)
    mask = next((each.name for each in inputs if each.name == _MASK), None)
    pooling.append(model.graph, source.name, (source.shape or ())[1:], settings, OUTPUT, mask)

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
