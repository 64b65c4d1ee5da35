"""Writes small Triton models as text."""

import textwrap

import numpy as np
import pytest

from inferq import JobFailed

_MODEL = """\
import asyncio, json, os, pathlib, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

def value(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def answer(y):
    return pb.InferenceResponse([pb.Tensor("y", np.asarray(y))])

def ask(model, x, **more):
    return pb.InferenceRequest(model_name=model, inputs=[pb.Tensor("x", x)], requested_output_names=["y"], **more)

def result(response):
    if response.has_error():
        raise pb.TritonModelException(response.error().message())
    return pb.get_output_tensor_by_name(response, "y").as_numpy()

class TritonPythonModel:
"""


def tensors(inputs=("x",), outputs=("y",), kinds=("FP32", "FP32"), dims=("1", "1"), batch=8):
    return f"max_batch_size: {batch}\n" + "".join(
        f'{role} {{ name: "{name}" data_type: TYPE_{kind} dims: [{shape}] }}\n'
        for role, names, kind, shape in zip(("input", "output"), (inputs, outputs), kinds, dims, strict=True)
        for name in names
    )


def python(name, methods, more="", version=1, **signature):
    """A model with the input x and the output y, unless `signature` says otherwise."""
    return {
        f"{name}/config.pbtxt": f'backend: "python"\n{tensors(**signature)}{more}',
        f"{name}/{version}/model.py": _MODEL + textwrap.indent(textwrap.dedent(methods), "    "),
    }


def each(name, expression, more="", version=1, **signature):
    """A model that answers each request `r`, whose input is `x`, with the expression."""
    methods = f"""
    def execute(self, requests):
        return [answer({expression}) for r in requests for x in [value(r, r.inputs()[0].name())]]
    """
    return python(name, methods, more, version, **signature)


def ensemble(name, *steps, **signature):
    """Each step is its model, its input_map and its output_map."""

    def entries(kind, mapping):
        return " ".join(f'{kind}_map {{ key: "{key}" value: "{value}" }}' for key, value in mapping.items())

    listed = "\n".join(
        f'step {{ model_name: "{model}" model_version: -1 {entries("input", inputs)} {entries("output", outputs)} }}'
        for model, inputs, outputs in steps
    )
    return {f"{name}/config.pbtxt": f'platform: "ensemble"\n{tensors(**signature)}ensemble_scheduling {{ {listed} }}'}


def link(model, source="x", target="y"):
    return model, {"x": source}, {"y": target}


def row(number):
    return {"x": np.array([[number]], np.float32)}


def number(job):
    return job.result(60)["y"].item()


def failure(job, code="model_failed"):
    with pytest.raises(JobFailed) as caught:
        job.result(60)
    assert caught.value.code == code, caught.value
    return caught.value.message
