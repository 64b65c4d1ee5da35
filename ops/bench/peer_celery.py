"""Textbook Celery: prefork, one task for each image, requests, Pillow and boto3.

Arguments: `embed MODEL URLS` prints images/s; `noop` prints tasks/s and the median round trip in seconds.
"""

import functools
import io
import os
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import boto3
import numpy as np
import requests
from celery import Celery
from peer_model import CORES, Model

url = os.environ["INFERQ_REDIS_URL"].removesuffix("/0") + "/1"
app = Celery("peer_celery", broker=url, backend=url)
app.conf.update(worker_send_task_events=True, result_expires=120)


@functools.cache
def tools(path):
    return Model(path), requests.Session(), boto3.client("s3", endpoint_url=os.environ["INFERQ_S3_ENDPOINT"])


@app.task(name="embed")
def embed(path, image):
    model, web, s3 = tools(path)
    file, key = io.BytesIO(), f"peers/{uuid.uuid4()}.npy"
    np.save(file, model.embed([web.get(image, timeout=60).content])[0])
    s3.put_object(Bucket="inferq", Key=key, Body=file.getvalue())
    return key


@app.task(name="noop")
def noop():
    return None


def rate(task, calls):
    started = time.perf_counter()
    for result in [task.delay(*arguments) for arguments in calls]:
        result.get(300)
    return len(calls) / (time.perf_counter() - started)


if __name__ == "__main__":
    command = [sys.executable, "-m", "celery", "-A", "peer_celery", "worker", "-c", str(CORES), "--without-mingle"]
    worker = subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        if sys.argv[1] == "embed":
            calls = [(sys.argv[2], image) for image in Path(sys.argv[3]).read_text().split()]
            rate(embed, calls[: 4 * CORES])
            print(rate(embed, calls))
        else:
            rate(noop, [()] * 50)
            trips = [1 / rate(noop, [()]) for _ in range(300)]
            print(rate(noop, [()] * 2000), statistics.median(trips))
    finally:
        worker.terminate()
        worker.wait()
