"""Greedy generation. full.onnx reads the prompt once; step.onnx reads one token, with the keys and values so far."""

import numpy as np
import triton_python_backend_utils as pb_utils


def run(graph, inputs):
    tensors = [pb_utils.Tensor(name, array) for name, array in inputs.items()]
    response = pb_utils.InferenceRequest(model_name=graph, inputs=tensors, requested_output_names=[]).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}


def generate(prompt, count, use_cache=True):
    # The cache is a local variable, so it belongs to this job and this try alone.
    tokens, cache = list(prompt), {}
    for _ in range(count.item()):
        if cache and use_cache:
            outputs = run("step", {"tokens": np.array(tokens[-1:]), "positions": np.array([len(tokens) - 1]), **cache})
        else:
            outputs = run("full", {"tokens": np.array(tokens), "positions": np.arange(len(tokens))})
        tokens.append(outputs.pop("logits").argmax())
        cache = {f"past_{name}": array for name, array in outputs.items()}
    return np.array(tokens[len(prompt) :], np.int64)


class TritonPythonModel:
    def execute(self, requests):
        answers = [generate(**{each.name(): each.as_numpy() for each in request.inputs()}) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("tokens", tokens)]) for tokens in answers]
