"""fastembed on texts. Arguments: the model's folder, a JSON Lines file, the batch size, processes. Prints texts/s.

Its own `parallel` option starts processes inside the call, so these are started, and warmed, beforehand.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from fastembed import TextEmbedding

FOLDER, BATCH, PROCESSES = sys.argv[1], int(sys.argv[3]), int(sys.argv[4])


def load(ready):
    global model
    name, threads = "sentence-transformers/all-MiniLM-L6-v2", len(os.sched_getaffinity(0)) // PROCESSES
    model = TextEmbedding(name, FOLDER, threads, specific_model_path=FOLDER, local_files_only=True)
    embed(["a text to warm it"])
    ready.wait()


def embed(texts):
    return list(model.embed(texts, BATCH))


if __name__ == "__main__":
    texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).read_text().splitlines()]
    ready, step = multiprocessing.Barrier(PROCESSES + 1), max(BATCH, 32)
    with multiprocessing.Pool(PROCESSES, load, (ready,)) as pool:
        ready.wait()
        started = time.perf_counter()
        pool.map(embed, [texts[start : start + step] for start in range(0, len(texts), step)], 1)
        print(len(texts) / (time.perf_counter() - started))
