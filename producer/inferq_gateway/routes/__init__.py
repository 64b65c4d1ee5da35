"""The HTTP routes, but for those of the Open Inference Protocol."""
