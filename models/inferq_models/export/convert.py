"""Exports a torch model to ONNX, and accepts the result only if it gives what torch gives."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from inferq.errors import InferqError
from inferq.tensors import Array, Tensors, show_shape
from inferq_models.faults import raise_if_disk
from inferq_models.formats.files import refuse
from inferq_models.formats.graph_index import rename
from inferq_models.runtime.ort import ort

_TOLERANCE = 2e-3


@contextmanager
def converting(what: str) -> Iterator[None]:
    """Silences the exporters' pages of progress and advice, and turns whatever they raise into one sentence."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except InferqError:
        raise
    except Exception as error:
        raise_if_disk(error)
        cause = error.__cause__ or error
        lines = str(cause).strip().splitlines() or [type(cause).__name__]
        reason = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
        raise refuse(f"{what} does not convert to ONNX: {reason[:400]} Export it yourself and add that file.") from None
    finally:
        logging.disable(previous)


def first_that_works(attempts: Sequence[Callable[[], None]]) -> None:
    """Tries the most general export first. The last attempt's error is the one that is raised."""
    for attempt in attempts[:-1]:
        try:
            return attempt()
        except Exception as error:
            raise_if_disk(error)
    return attempts[-1]()


def export(model: Any, arguments: tuple[Any, ...], graph: Path, outputs: Sequence[str], **options: Any) -> None:
    """The exporter names inner values after their operators, such as `embedding`, even if an output has that name."""
    unique = [f"inferq.output.{name}" for name in outputs]
    torch.onnx.export(model, arguments, graph, output_names=unique, verbose=False, **options)
    exported = onnx.ModelProto.FromString(graph.read_bytes())
    inputs = {each.name for each in exported.graph.input}
    for name, temporary in zip(outputs, unique, strict=True):
        if name not in inputs:
            rename(exported.graph, name, f"inferq.inner.{name}")
        rename(exported.graph, temporary, f"{name}_output" if name in inputs else name)
    graph.write_bytes(exported.SerializeToString())


def as_torch(inputs: Mapping[str, Array]) -> tuple[Any, ...]:
    return tuple(torch.from_numpy(np.array(each)) for each in inputs.values())


def output_names(result: Any) -> list[str]:
    count = len(_tensors(result))
    names = list(result) if isinstance(result, Mapping) else getattr(result, "_fields", ())
    if len(names) == count:
        return [str(name) for name in names]
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def check(what: str, graph: Path, model: Callable[..., Any], samples: Sequence[Tensors]) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
    for sample in samples:
        with torch.no_grad():
            expected = [each.detach().numpy() for each in _tensors(model(*as_torch(sample)))]
        actual = session.run(None, {each.name: sample[each.name] for each in session.get_inputs()})
        for output, want, got in zip(session.get_outputs(), expected, actual, strict=True):
            if difference := _difference(want, got):
                raise refuse(
                    f"{what} converts to ONNX, but output {output.name} then {difference}. "
                    "Check that the model is in eval mode and draws no random numbers."
                )


def _tensors(result: Any) -> list[Any]:
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]


def _difference(want: Array, got: Array) -> str | None:
    if want.shape != got.shape:
        return f"has {show_shape(got.shape)}, and torch's has {show_shape(want.shape)}"
    if want.dtype.kind != "f":
        return None if np.array_equal(want, got) else "differs from torch's"
    scale = float(np.abs(want).max(initial=0, where=np.isfinite(want)))
    tolerance = _TOLERANCE * (10 if want.dtype == np.float16 else 1) * scale + 1e-6
    if np.allclose(want, got, rtol=0, atol=tolerance, equal_nan=True):
        return None
    return f"differs from torch's by up to {np.abs(want - got).max():.3g}"
