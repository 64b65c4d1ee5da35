"""Converts PyTorch models to ONNX on the caller's side. It needs the `export` extra, which a worker never does."""
