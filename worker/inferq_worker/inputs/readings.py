"""What is read from a model's outputs for one picture: its embedding, its labels and boxes, or the outputs as such."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from inferq import tensors
from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors, fits, show_shape
from inferq_models.images.geometry import Region
from inferq_models.runtime import pooling
from inferq_worker.inputs.tensors import ranked
from inferq_worker.serving.base import LoadedModel


class Reading(Protocol):
    def outputs(self, spec: ModelSpec) -> Sequence[str]:
        """Those to compute. Raises if the model does not have them."""

    def read(self, model: LoadedModel, outputs: Tensors, region: Region | None) -> Any:
        """`region` is the part of the picture that the model saw, if inferq decoded it on the CPU."""


class Embedding(NamedTuple):
    """`output` is the one that the caller chose, if any."""

    output: str | None

    def outputs(self, spec: ModelSpec) -> Sequence[str]:
        return (spec.image_output(self.output),)

    def read(self, model: LoadedModel, outputs: Tensors, region: Region | None) -> Array:
        spec, output = model.spec, model.spec.embedding_output(self.output)
        vector = pooling.extract(spec, output, outputs[output])
        # Nothing else holds Python code to its config, and a run's rows have to fit one array.
        if spec.platform != "onnx" and not fits(vector.shape, shape := spec.embedding_shape(output)):
            raise InferqError(
                "model_failed",
                f"{spec.ref} gave an embedding of {show_shape(vector.shape)}, not {show_shape(shape)}. "
                f"Correct the model, or the dims of {output} in its config.",
            )
        return vector


class Outputs(NamedTuple):
    """As an `infer` job gives them."""

    names: Sequence[str]
    top_k: int

    def outputs(self, spec: ModelSpec) -> Sequence[str]:
        spec.check_takes_images()
        return self.names or [each.name for each in spec.outputs]

    def read(self, model: LoadedModel, outputs: Tensors, region: Region | None) -> Tensors:
        own = {name: outputs[name] for name in self.outputs(model.spec)}
        return ranked(model, own, self.top_k) if self.top_k else own


class Answers(NamedTuple):
    """A bulk row's vector, which is empty without an `embedding`, and the cells of its predictions."""

    embedding: Embedding | None
    top_k: int | None
    detect: float | None

    def outputs(self, spec: ModelSpec) -> Sequence[str]:
        names = [*self.embedding.outputs(spec)] if self.embedding else []
        names += [spec.classes_output or "logits"] if self.top_k else []
        return [*dict.fromkeys(names if self.detect is None else [*names, "logits", "pred_boxes"])]

    def read(self, model: LoadedModel, outputs: Tensors, region: Region | None) -> tuple[Array, dict[str, Any] | None]:
        vector = self.embedding.read(model, outputs, region) if self.embedding else np.empty(0, np.float32)
        if self.top_k:
            return vector, _classes(model, outputs, self.top_k)
        return vector, None if self.detect is None else _detections(model, outputs, self.detect, region)


def _finite(model: LoadedModel, outputs: Tensors, name: str) -> Array:
    if not np.isfinite(array := outputs[name].astype(np.float32)).all():
        raise InferqError("model_failed", f"Output {name} of {model.spec.ref} holds NaN or infinity.")
    return array


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _labels(model: LoadedModel, output: str, indices: Array) -> list[str]:
    known = model.labels.get(output, ())
    return [known[index] if index < len(known) else str(index) for index in indices.tolist()]


def _classes(model: LoadedModel, outputs: Tensors, count: int) -> dict[str, Any]:
    name = model.spec.classes_output or "logits"
    scores = _finite(model, outputs, name).ravel()
    if name == "logits":
        scores = _softmax(scores) if len(scores) > 1 else tensors.sigmoid(scores)
    best = tensors.ranking(scores, count)
    return {"top_labels": _labels(model, name, best), "top_scores": scores[best].tolist()}


def _detections(model: LoadedModel, outputs: Tensors, least: float, region: Region | None) -> dict[str, Any]:
    """DETR has a last class for "no object". Its successors lack that, and score each class by itself."""
    if region is None:
        raise InferqError("model_failed", f"{model.spec.ref} decodes pictures itself, so its boxes cannot be placed.")
    logits, boxes = _finite(model, outputs, "logits"), _finite(model, outputs, "pred_boxes").reshape(-1, 4)
    logits = logits.reshape(len(boxes), -1)
    if len(model.labels.get("logits", ())) == logits.shape[1]:
        scores = tensors.sigmoid(logits)
    else:
        scores = _softmax(logits)[:, :-1]
        scores = np.where(scores == scores.max(1, keepdims=True), scores, -1)
    queries, classes = np.nonzero(scores >= least)
    order = np.argsort(-scores[queries, classes], kind="stable")
    queries, classes = queries[order], classes[order]
    centres, sizes = boxes[queries, :2], boxes[queries, 2:]
    start, end = np.tile(region[:2], 2), np.tile(region[2:], 2)
    corners = start + np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1) * (end - start)
    return {
        "detected_labels": _labels(model, "logits", classes),
        "detected_scores": scores[queries, classes].tolist(),
        "detected_boxes": corners.tolist(),
    }
