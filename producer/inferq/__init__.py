"""A durable queue in front of ONNX Runtime."""
