"""Pooling for models that take text or tensors. It becomes an output of the graph itself."""

from dataclasses import replace
from pathlib import Path

import onnx

from inferq.specs import TensorSpec
from inferq.tensors import show_shape
from inferq_models.formats import onnxfile, signature
from inferq_models.formats.declared import ENTRY, PRODUCER, Candidate, Head, Parameters
from inferq_models.formats.files import place, refuse
from inferq_models.formats.graph_index import rename
from inferq_models.runtime import pooling
from inferq_models.text.tokens import MASK, POOLED

OUTPUT = "embedding"


def add_output(candidate: Candidate, folder: Path) -> Candidate:
    """The candidate with the output `embedding`, if it takes no images and its repository or options ask for one."""
    declared, parameters, head = candidate.declared, candidate.declared.parameters, candidate.head
    asked = parameters.embedding_output or parameters.pooling or parameters.normalize
    if candidate.processor is not None or not (head or asked):
        return candidate
    if parameters.text and parameters.text.reranks:
        raise refuse(f"{candidate.name} is a cross-encoder, which has no embedding. Add it without those options.")
    head = head or Head()
    head = head._replace(pooling=parameters.pooling or head.pooling, normalize=parameters.normalize or head.normalize)
    files = onnxfile.with_external_data(candidate.graph)
    model = onnx.ModelProto.FromString(files.pop(candidate.graph.name).read_bytes())
    inputs, outputs = signature.read(model, declared)
    if any(each.name == OUTPUT for each in inputs):
        raise refuse(f"{candidate.name} has an input called {OUTPUT}. Add it without the embedding options.")
    source = _choose(candidate.name, outputs, parameters, head)
    _append(model, source, head, next((each.name for each in inputs if each.name == MASK), None))

    for name, path in files.items():
        place(path, folder / name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ENTRY).write_bytes(model.SerializeToString(deterministic=True))
    others = [each for each in declared.outputs if each.name != OUTPUT]
    declared = declared.but(
        outputs=declared.outputs and (*others, TensorSpec(name=OUTPUT, datatype="FP32", shape=None)),
        parameters=parameters.but(embedding_output=None, pooling=None, normalize=False),
    )
    return replace(candidate, graph=folder / ENTRY, declared=declared, head=None)


def _append(model: onnx.ModelProto, source: TensorSpec, head: Head, mask: str | None) -> None:
    graph = model.graph
    # The tokens of a graph that inferq built were an output only for this.
    kept = [each for each in graph.output if each.name != OUTPUT and model.producer_name != PRODUCER]
    del graph.output[:]
    graph.output.extend(kept)
    rename(graph, OUTPUT, earlier := f"{OUTPUT}.before{len(graph.node)}")
    if mask and not head.pools_prompt:
        graph.input.append(onnx.helper.make_tensor_value_info(mask := POOLED, onnx.TensorProto.INT64, [None, None]))
    x = earlier if source.name == OUTPUT else source.name
    pooling.append(graph, x, (source.shape or ())[1:], head, OUTPUT, mask)


def _choose(model: str, outputs: signature.Specs, parameters: Parameters, head: Head) -> TensorSpec:
    usable = [
        each for each in outputs if each.datatype == "FP32" and len(each.shape or ()) in (2, 3) and not each.reshape
    ]
    if not usable:
        raise refuse(f"{model} has no float32 output of shape [N, tokens, D] or [N, D] to make an embedding from.")
    chosen = [each for each in usable if parameters.embedding_output in (None, each.name)]
    if len(chosen) > 1 and head.pooling and parameters.text:
        chosen = [each for each in chosen if len(each.shape or ()) == 3]
    if len(chosen) != 1:
        choices = ", ".join(f"{each.name} {show_shape(each.shape)}" for each in usable)
        raise refuse(f"Which output of {model} is the embedding? Choose --embedding-output from {choices}.")
    (source,) = chosen
    if len(source.shape or ()) == 3 and head.pooling is None:
        raise refuse(
            f"Output {source.name} of {model} has {show_shape(source.shape)}: one vector per token. "
            "Choose --pooling cls (the first token), mean (their average) or none (all of them)."
        )
    return source
