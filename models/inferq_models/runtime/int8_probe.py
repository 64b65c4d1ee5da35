"""Finds out whether this CPU's products with int8 weights overflow, as on x86 without VNNI."""

from functools import cache

import numpy as np

from inferq_models.runtime.ort import ort

# y = MatMulInteger(a, b), serialised, since a CPU worker starts sooner without importing onnx.
_PRODUCT = bytes.fromhex(
    "08093a640a1a0a01610a0162120179220d4d61744d756c496e74656765723a001201675a150a016112100a0e0802120a0a0312014e0a"
    "0312014b5a150a016212100a0e0803120a0a0312014b0a0312014e62150a017912100a0e0806120a0a0312014e0a0312014e42040a00"
    "1013"
)


@cache
def overflows() -> bool:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(_PRODUCT, options, providers=["CPUExecutionProvider"])
    (product,) = session.run(None, {"a": np.full((8, 64), 255, np.uint8), "b": np.full((64, 8), 127, np.int8)})
    return bool((product != 64 * 255 * 127).any())
