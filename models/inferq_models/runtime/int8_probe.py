"""Finds out whether this CPU's products with int8 weights overflow, as on x86 without VNNI."""

import mmap
from functools import cache
from pathlib import Path

import numpy as np

from inferq_models.runtime.ort import small_session

_QUANTISED = (b"Integer", b"QLinear", b"Quantize", b"QGemm", b"QAttention", b"NBits")  # parts of operators' names
_PRODUCT = """<ir_version: 9, opset_import: ["": 19]>
    probe (uint8[8,64] a, int8[64,8] b) => (int32[8,8] y) { y = MatMulInteger(a, b) }"""


def would_overflow(graph: Path) -> bool:
    """The probe needs onnx, which a CPU worker starts sooner without, so it runs only for a graph that may be int8."""
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(name) >= 0 for name in _QUANTISED) and _overflows()


@cache
def _overflows() -> bool:
    import onnx

    session = small_session(onnx.parser.parse_model(_PRODUCT))
    (product,) = session.run(None, {"a": np.full((8, 64), 255, np.uint8), "b": np.full((64, 8), 127, np.int8)})
    return bool((product != 64 * 255 * 127).any())
