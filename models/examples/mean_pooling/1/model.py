"""The direction of the mean of a text's tokens, without its padding."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        tokens, mask = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("tokens", "mask"))
        total = tokens.sum(axis=1, where=mask[..., None] > 0)
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
