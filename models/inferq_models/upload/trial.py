"""Runs a model before it is accepted, to see that it works and whether its rows are independent."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from inferq.errors import InferqError, WorkerFault
from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors, fits, show_shape
from inferq_models.formats.files import refuse

ROWS = 3
_SLOW = 2.0


Run = Callable[[Tensors, Sequence[str]], Tensors]


@dataclass(frozen=True)
class Trial:
    samples: Sequence[Tensors]
    first: Tensors
    """The outputs for the first sample."""
    seconds: float


def run(spec: ModelSpec, model: Run, candidates: Iterable[Sequence[Tensors]], *, made_up: bool) -> Trial:
    """Runs the first set of samples that the model accepts."""
    failures = []
    for samples in candidates:
        try:
            outputs, seconds = _timed(model, samples[0])
        except WorkerFault:
            raise
        except InferqError as error:
            failures.append(error.message)
            continue
        for tensor in spec.outputs:
            shape = outputs[tensor.name].shape
            if not fits(shape, tensor.shape):
                raise refuse(
                    f"Output {tensor.name} is declared as {show_shape(tensor.shape)}, and the trial run gave "
                    f"{show_shape(shape)}. Correct the config or the graph."
                )
        # Warming up is a negligible part of a slow model's first run.
        if seconds < _SLOW:
            seconds = min(seconds, _timed(model, samples[0])[1])
        return Trial(samples, outputs, seconds / max(_rows(samples[0]) if spec.max_batch else 1, 1))
    remedy = " The inputs were made up; give real ones with --samples." if made_up else ""
    raise refuse(f"The trial run failed. {failures[0]}{remedy}")


def row_mixing(spec: ModelSpec, model: Run, trial: Trial) -> str | None:
    """How the model's answer for a batch differs from its answers for the rows alone, if it does."""
    first = {name: array[:1] for name, array in trial.samples[0].items()}
    rows = [
        row
        for sample in trial.samples
        for index in range(min(_rows(sample), ROWS))
        if _shapes(row := {name: array[index : index + 1] for name, array in sample.items()}) == _shapes(first)
    ][: min(ROWS, spec.max_batch)]
    if len(rows) == 1 and spec.max_batch > 1:
        rows.append({name: _altered(array) for name, array in first.items()})

    known = [trial.first] if _rows(trial.samples[0]) == 1 else []
    alone = known + [_outputs_if_any(model, row) for row in rows[len(known) :]]
    # A made-up row that the model refuses says nothing about batches.
    usable = [(row, result) for row, result in zip(rows, alone, strict=True) if result]
    if len(usable) == 1 and spec.max_batch > 1:
        usable *= 2
    if not usable:
        return "it fails on a single row"
    try:
        batch = {name: np.concatenate([row[name] for row, _ in usable]) for name in first}
        together = model(batch, ()) if len(usable) > 1 else usable[0][1]
    except WorkerFault:
        raise
    except InferqError as error:
        return f"it fails on {len(usable)} rows at once ({error.message})"
    for name, array in together.items():
        if array.shape[:1] != (len(usable),):
            return f"output {name} has {show_shape(array.shape)} for {len(usable)} rows"
        half = spec.precision == "fp16" or array.dtype == np.float16
        for index, (_, result) in enumerate(usable):
            if not _same(array[index : index + 1], result[name], 1e-2 if half else 2e-4):
                return f"rows affect each other in output {name}"
    return None


def _timed(model: Run, inputs: Tensors) -> tuple[Tensors, float]:
    start = time.perf_counter()
    return model(inputs, ()), time.perf_counter() - start


def _outputs_if_any(model: Run, inputs: Tensors) -> Tensors:
    try:
        return model(inputs, ())
    except WorkerFault:
        raise
    except InferqError:
        return {}


def _rows(sample: Tensors) -> int:
    return min((len(array) for array in sample.values()), default=1)


def _shapes(sample: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in sample.items()}


def _altered(row: Array) -> Array:
    """A different row that is likely to be valid too."""
    mirrored = np.flip(row)
    return mirrored / 2 + 0.25 if row.dtype.kind == "f" else mirrored


def _same(one: Array, other: Array, tolerance: float) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = float(np.abs(other).max(initial=0, where=np.isfinite(other)))
    return np.allclose(one, other, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)
