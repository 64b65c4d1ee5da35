"""Measures how well a model at a lower precision agrees with fp32."""

from collections.abc import Sequence

import numpy as np

from inferq.errors import InferqError, WorkerFault
from inferq.specs import Agreement, ModelSpec
from inferq.tensors import Array, Tensors
from inferq_models.runtime.backend import Runner
from inferq_models.runtime.pooling import extract

Answers = list[tuple[Tensors, Tensors]]
"""Samples, each with what a caller would get for it."""


def float_outputs(spec: ModelSpec) -> list[str]:
    return [each.name for each in spec.outputs if each.datatype.startswith("FP")]


def reference(spec: ModelSpec, exact: Runner, samples: Sequence[Tensors], outputs: Sequence[str]) -> Answers:
    """Leaves out the samples that the model refuses."""
    answers = []
    for sample in samples:
        try:
            answers.append((sample, _answer(spec, exact, sample, outputs)))
        except WorkerFault:
            raise
        except InferqError:
            continue
    return answers


def measure(spec: ModelSpec, reduced: Runner, expected: Answers) -> Agreement:
    """Each sample counts with its worst output. Raises if `reduced` fails on one."""
    cosines = [
        min(_cosine(wanted[name], got) for name, got in _answer(spec, reduced, sample, list(wanted)).items())
        for sample, wanted in expected
    ]
    return Agreement(mean=float(np.mean(cosines or 0)), lowest=min(cosines, default=0), samples=len(cosines))


def _answer(spec: ModelSpec, runner: Runner, sample: Tensors, outputs: Sequence[str]) -> Tensors:
    results = runner.run(sample, outputs)
    return {name: extract(spec, name, array) for name, array in results.items()} if spec.embedding else results


def _cosine(one: Array, other: Array) -> float:
    if np.array_equal(one, other, equal_nan=one.dtype.kind == "f"):
        return 1.0
    if one.shape != other.shape or one.dtype.kind != "f":
        return 0.0
    # An infinity that both share, such as a masked score, is agreement.
    counted = np.isfinite(one) | (one != other)
    a, b = one[counted].astype(np.float64), other[counted].astype(np.float64)
    with np.errstate(all="ignore"):
        cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
    return min(float(cosine), 1.0) if np.isfinite(cosine) else 0.0
