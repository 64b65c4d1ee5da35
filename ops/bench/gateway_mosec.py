"""Add/sub in mosec. Arguments: port, batch size, and milliseconds to wait for a batch."""

import sys

import mosec
import numpy as np


class AddSub(mosec.Worker):
    def forward(self, requests):
        a, b = (np.array([each[name] for each in requests], np.float32) for name in "ab")
        return [{"sum": x, "difference": y} for x, y in zip((a + b).tolist(), (a - b).tolist(), strict=True)]


if __name__ == "__main__":
    port, size, wait = sys.argv[1:]
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", port, "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(AddSub, max_batch_size=int(size), max_wait_time=int(wait))
    server.run()
