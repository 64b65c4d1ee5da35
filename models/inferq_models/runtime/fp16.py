"""Converts a graph to fp16. Its inputs and outputs keep their types."""

import onnx

from inferq_models.formats import onnxfile
from inferq_models.formats.files import refuse


def convert(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    if not any(each.data_type == onnx.TensorProto.FLOAT for each in onnxfile.tensors(model)):
        raise refuse(f"{name} has no float32 weights to convert. Add it without --precision.")
    # Shape inference copies the model into one protobuf message, which cannot pass 2 GB.
    large = sum(len(each.raw_data) for each in model.graph.initializer) > 2**30
    try:
        converted: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=large)
        OnnxModel.graph_topological_sort(converted.graph, is_deterministic=True)
    except (ValueError, RuntimeError) as error:
        raise refuse(f"{name} does not convert to fp16 ({error}). Keep fp32.") from None
    return converted
