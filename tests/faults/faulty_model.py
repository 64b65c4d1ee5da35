"""A Triton Python model that misbehaves when its input's bytes tell it to, and notes each such run in a file."""

import ctypes
import os
import re
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


def misbehave(order, batch_size):
    action, _, journal = order.partition(" ")
    with Path(journal).open("a") as file:
        file.write(f"{batch_size}\n")
    if action == "crash":
        os.kill(os.getpid(), 11)
    elif action == "hang":
        time.sleep(10_000)
    elif action == "spin":
        re.match(r"(a+)+$", "a" * 80 + "b")
    elif action == "freeze":
        ctypes.PyDLL(None).sleep(10_000)
    elif action == "nap":
        time.sleep(0.5)
    elif action == "long":
        time.sleep(7)
    elif action == "grip":
        # Native code that computes for seconds with the interpreter's lock in hand.
        started = time.monotonic()
        sum(range(3_000_000))
        sum(range(int(3_000_000 * 7 / (time.monotonic() - started))))
    elif action == "greedy" and batch_size > 2:
        raise MemoryError("out of device memory")


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            data = pb_utils.get_input_tensor_by_name(request, "file").as_numpy().ravel()[0]
            if data.startswith(b"!"):
                misbehave(data[1:].decode(), len(requests))
            length = np.array([[len(data), 1]], np.float32)
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("length", length)]))
        return responses
