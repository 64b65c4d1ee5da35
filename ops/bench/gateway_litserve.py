"""Add/sub in LitServe. Arguments: port, batch size, milliseconds to wait for a batch, and 1 for its ZeroMQ queue."""

import sys

import litserve
import numpy as np


class AddSub(litserve.LitAPI):
    def setup(self, device):
        pass

    def batch(self, inputs):
        return inputs

    def predict(self, requests):
        a, b = (np.array([each[name] for each in requests], np.float32) for name in "ab")
        return [{"sum": x, "difference": y} for x, y in zip((a + b).tolist(), (a - b).tolist(), strict=True)]


if __name__ == "__main__":
    port, size, wait, fast = map(int, sys.argv[1:])
    api = AddSub(max_batch_size=size, batch_timeout=wait / 1000, api_path="/inference")
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=bool(fast))
    server.run(host="127.0.0.1", port=port, log_level="error", generate_client_file=False)
