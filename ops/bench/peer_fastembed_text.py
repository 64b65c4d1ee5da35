"""fastembed on texts. Arguments: the model's folder, a JSON Lines file, the batch size, processes. Prints texts/s."""

import json
import sys
import time
from pathlib import Path

from fastembed import TextEmbedding

if __name__ == "__main__":
    folder, batch, processes = sys.argv[1], int(sys.argv[3]), int(sys.argv[4])
    texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).read_text().splitlines()]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, folder, specific_model_path=folder, lazy_load=True, local_files_only=True)
    times = [time.perf_counter() for _ in model.embed(texts, batch, parallel=processes if processes > 1 else None)]
    # Each process's first batch includes its start, so the clock starts after those.
    skipped = processes * batch
    print((len(times) - skipped) / (times[-1] - times[skipped - 1]))
