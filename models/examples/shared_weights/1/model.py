"""Adds the results of full.onnx and increment.onnx, which multiply by the one matrix in weights.bin."""

import triton_python_backend_utils as pb_utils


def run(graph, request):
    rows = pb_utils.get_input_tensor_by_name(request, graph).as_numpy()
    call = pb_utils.InferenceRequest(
        model_name=graph, inputs=[pb_utils.Tensor("rows", rows)], requested_output_names=["sums"]
    )
    response = call.exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return response.output_tensors()[0].as_numpy()


class TritonPythonModel:
    def execute(self, requests):
        totals = [run("full", request) + run("increment", request) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("total", total)]) for total in totals]
