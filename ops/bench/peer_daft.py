"""Daft: URLs to Parquet in MinIO. Arguments: the ONNX file, a file of URLs, the batch size. Prints images/s."""

import os
import sys
import time
import uuid
from pathlib import Path

import daft
from peer_model import CORES, Model

path, urls, batch = sys.argv[1], Path(sys.argv[2]).read_text().split(), int(sys.argv[3])


# Threads were faster than processes on sixteen cores.
@daft.cls(max_concurrency=CORES, use_process=False)
class Embedder:
    def __init__(self):
        self.model = Model(path)

    @daft.method.batch(return_dtype=daft.DataType.embedding(daft.DataType.float32(), 384), batch_size=batch)
    def embed(self, files):
        return self.model.embed(files.to_pylist())


s3 = daft.io.S3Config(
    endpoint_url=os.environ["INFERQ_S3_ENDPOINT"],
    key_id=os.environ["AWS_ACCESS_KEY_ID"],
    access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    region_name="us-east-1",
    use_ssl=False,
)
config, embedder = daft.io.IOConfig(s3=s3), Embedder()


def rate(some):
    started = time.perf_counter()
    frame = daft.from_pydict({"url": some}).into_batches(batch)
    frame = frame.with_column("embedding", embedder.embed(daft.functions.download(frame["url"], io_config=config)))
    frame.write_parquet(f"s3://inferq/peers/{uuid.uuid4()}", io_config=config)
    return len(some) / (time.perf_counter() - started)


rate(urls[: CORES * batch])
print(rate(urls))
