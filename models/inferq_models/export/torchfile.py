"""PyTorch files: torch.export programs, TorchScript, and whole models pickled by torch.save."""

import inspect
import io
import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from inferq.errors import InferqError
from inferq.tensors import Array, Tensors
from inferq_models.export.convert import as_torch, check, converting, export, first_that_works, output_names
from inferq_models.formats.declared import ENTRY
from inferq_models.formats.files import refuse


def convert(path: Path, folder: Path, trust_pickle: bool, example_inputs: Mapping[str, Array] | None) -> Path:
    """Writes the ONNX model into `folder`, and returns that."""
    folder.mkdir(parents=True, exist_ok=True)
    examples = {name: np.asarray(array) for name, array in (example_inputs or {}).items()}
    kind = _kind(path)
    if kind == "pickle" and not trust_pickle:
        raise refuse(
            f"{path} is a pickle, and loading one runs whatever code it holds. If you trust it, pass --trust-pickle; "
            "otherwise save the model with torch.export.save."
        )
    with converting(str(path)):
        if kind == "program":
            _from_program(path, examples, folder / ENTRY, trust_pickle)
        elif kind == "script":
            from torch.jit._serialization import load  # torch.jit has dropped the public name.

            _from_module(path, load(path, map_location="cpu"), examples, folder / ENTRY)
        else:
            _from_module(path, torch.load(path, map_location="cpu", weights_only=False), examples, folder / ENTRY)
    return folder


def _kind(path: Path) -> Literal["program", "script", "pickle"]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
        if "archive_format" in names:
            return "program"
        if "data.pkl" in names:
            return "script" if "constants.pkl" in names else "pickle"
    with path.open("rb") as file:
        if file.read(1) == b"\x80":
            return "pickle"
    raise refuse(f"{path} is not a whole PyTorch file. Save the model again with torch.export.save.")


def _from_program(path: Path, examples: Tensors, graph: Path, trust_pickle: bool) -> None:
    if not trust_pickle:
        _refuse_pickles_inside(path)
    program = torch.export.load(path)
    names = [name for name in program.graph_signature.user_inputs if isinstance(name, str)]
    stored, layout = torch.utils._pytree.tree_flatten(program.example_inputs)
    if not examples and not program.example_inputs:
        raise _needs_examples(path, names)
    is_tensor = [isinstance(each, torch.Tensor) for each in stored]
    own = (each.detach().numpy() for each in stored if isinstance(each, torch.Tensor))
    sample = _in_order(path, examples, names) if examples else dict(zip(names, own, strict=True))
    module = program.module()

    def call(*tensors: Any) -> Any:
        if not program.example_inputs:
            return module(*tensors)
        given = iter(tensors)
        leaves = [next(given) if tensor else each for each, tensor in zip(stored, is_tensor, strict=True)]
        arguments, keywords = torch.utils._pytree.tree_unflatten(leaves, layout)
        return module(*arguments, **keywords)

    outputs = output_names(call(*as_torch(sample)))
    export(program, (), graph, outputs, dynamo=True)
    check(str(path), graph, call, [sample])


def _refuse_pickles_inside(path: Path) -> None:
    """torch.export.load unpickles the parts of an archive that are not plain tensors, and loads compiled code."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not _is_plain(archive, name):
                raise refuse(
                    f"{path} holds {name}, which would run code as it loads. If you trust it, pass --trust-pickle."
                )


def _is_plain(archive: zipfile.ZipFile, name: str) -> bool:
    if name.endswith("_config.json"):
        return not any(each.get("use_pickle") for each in json.loads(archive.read(name))["config"].values())
    if name.endswith(".pt") and archive.getinfo(name).file_size:
        try:
            torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            return False
    return not any(mark in name for mark in ("/aotinductor/", "/custom_obj_", "/opaque_obj_"))


def _from_module(path: Path, module: Any, examples: Tensors, graph: Path) -> None:
    if not isinstance(module, torch.nn.Module):
        raise refuse(
            f"{path} holds a {type(module).__name__}, such as weights alone, and not a model. "
            "Load them into the model, and save that with torch.export.save."
        )
    scripted = isinstance(module, torch.jit.ScriptModule)
    if scripted:
        names = [each.name for each in module.forward.schema.arguments[1:]]
    else:
        names = list(inspect.signature(module.forward).parameters)
    if not examples:
        raise _needs_examples(path, names)
    module.eval()
    sample = _in_order(path, examples, names)
    with torch.no_grad():
        outputs = output_names(module(*as_torch(sample)))

    def attempt(samples: Sequence[Tensors]) -> None:
        """With a second sample, of twice the rows, the first axis is left free."""
        free = len(samples) > 1
        options: dict[str, Any] = {"input_names": list(sample), "dynamo": not scripted}
        if free and scripted:
            options["dynamic_axes"] = {name: {0: "batch"} for name in sample}
        elif free:
            options["dynamic_shapes"] = tuple({0: "batch"} for _ in sample)
        export(module, as_torch(samples[-1]), graph, outputs, **options)
        check(str(path), graph, module, samples)

    attempts = [partial(attempt, [sample])]
    if all(each.ndim for each in sample.values()):
        doubled = {name: np.concatenate([each, each]) for name, each in sample.items()}
        attempts.insert(0, partial(attempt, [sample, doubled]))
    first_that_works(attempts)


def _in_order(path: Path, examples: Tensors, names: Sequence[str]) -> Tensors:
    """Examples that bear the names of the model's arguments go by name, and others by position."""
    if not examples.keys() <= set(names):
        return examples
    if missing := [name for name in names[: len(examples)] if name not in examples]:
        raise _needs_examples(path, missing)
    return {name: examples[name] for name in names[: len(examples)]}


def _needs_examples(path: Path, names: Sequence[str]) -> InferqError:
    options = " ".join(f"--example-input {name}=FILE.npy" for name in names)
    return refuse(f"{path} does not record the shapes of its inputs. Give an example of each: {options}.")
