"""Ordinary and awkward inputs through every interface, in milliseconds for one call. There is no peer."""

import asyncio
import contextlib
import io
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
import urllib.request

import numpy as np
import onnx
import redis
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from rig import INFERQ, row, timed
from tensors import PAIR

from inferq import AsyncClient
from inferq_ops.stack.services import answers, free_port

TENSORS = {
    "17 MB in and out": ("float[1,3,1200,1200]", "FP32", np.ones((1, 3, 1200, 1200), np.float32)),
    "10,000 strings": ("string[N]", "BYTES", np.array([f"naïve word {n}" for n in range(10_000)], object)),
    "16 floats": ("float[1,16]", "FP32", np.ones((1, 16), np.float32)),
}


def median_ms(call, times=5):
    call()
    return statistics.median(timed(call) for _ in range(times)) * 1000


def cells(work, **calls):
    return {
        "work": work,
        "cells": {name: median_ms(call, 3 if name == "command" else 7) for name, call in calls.items()},
    }


@contextlib.contextmanager
def fronts(rig):
    """Functions that reach the stack by AsyncClient, the command and plain HTTP, and the gateway's addresses."""
    port, grpc_port, token = free_port(), free_port(), secrets.token_hex(8)
    command = [sys.executable, "-m", "inferq_gateway", "--port", port, "--grpc-port", grpc_port]
    gateway = rig.spawn(*command, env=rig.env | {"INFERQ_TOKEN": token}, stderr=subprocess.DEVNULL)
    while not answers(port, "/healthz"):
        time.sleep(0.1)
    headers = {"authorization": f"Bearer {token}"}

    def http(path, data=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers | {"content-type": "image/*"})
        with urllib.request.urlopen(request) as answer:
            return answer.read()

    def run(*arguments):
        subprocess.run([INFERQ, *arguments], env=rig.env, cwd=rig.folder, check=True, capture_output=True)

    with asyncio.Runner() as runner:
        client = AsyncClient(rig.stack.settings)

        def awaited(call):
            async def outcome():
                value = await call(client)
                return await value.result() if hasattr(value, "result") else value

            return runner.run(outcome())

        yield awaited, run, http, headers, {tritonclient.http: port, tritonclient.grpc: grpc_port}
        runner.run(client.close())
    gateway.terminate()


def upload(rig, name, text, **options):
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 19]>' + text), path := rig.folder / "m.onnx")
    rig.q.models.upload(name, path, **options).result()


def interfaces(rig):
    rig.model("light")
    q, photo = rig.q, Image.open(rig.folder / "large/0.jpg")
    wide = """g (float[N,3,224,224] x) => (float[N,256,64,64] y) { mean = ReduceMean <keepdims = 1> (x, axes)
        shape = Constant <value_ints = [1, 256, 64, 64]> () y = Expand(mean, shape) }"""
    wide = wide.replace("{ mean", "{ axes = Constant <value_ints = [1, 2, 3]> () mean")
    upload(rig, "wide", wide, preprocess=rig.folder / "preprocessor_config.json")
    pictures = {"JPEG, 0.2 megapixels": ((rig.folder / "photos/0000.jpg").read_bytes(), "light")}
    pictures["The same, to a 4 MB embedding like Segment Anything's"] = (*pictures["JPEG, 0.2 megapixels"][:1], "wide")
    for kind, side in (("JPEG", 1), ("PNG", 2), ("WebP", 2), ("AVIF", 2)):
        photo.reduce(side).save(file := io.BytesIO(), kind)
        pictures[f"{kind}, {12 // side**2} megapixels"] = file.getvalue(), "light"
    if rig.heic:
        pictures[f"HEIC, {len(rig.heic) / 1e6:.1f} MB"] = rig.heic, "light"

    with fronts(rig) as (awaited, run, http, headers, ports):
        for work, (data, model) in pictures.items():

            def fresh(data=data):
                """Other bytes each time, or the stored embedding would be reused."""
                return data + b"\0\0\0\x10free" + os.urandom(8)

            def by_command(model=model, fresh=fresh):
                (rig.folder / "picture").write_bytes(fresh())
                run("embed", "picture", "-m", model, "-o", "x.npy")

            def by_http(model=model, fresh=fresh):
                job = json.loads(http(f"/v1/jobs/embed?model={model}", fresh()))["id"]
                http(f"/v1/jobs/{job}?wait=60"), http(f"/v1/jobs/{job}/result")

            yield cells(
                work,
                Client=lambda m=model, f=fresh: q.embed(f(), m).result(),
                AsyncClient=lambda m=model, f=fresh: awaited(lambda client: client.embed(f(), m)),
                command=by_command,
                HTTP=by_http,
            )
        for index, (work, (declared, datatype, array)) in enumerate(TENSORS.items()):
            upload(rig, model := f"echo{index}", f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
            np.save(rig.folder / "x.npy", array.astype(str) if datatype == "BYTES" else array)

            def by_triton(library, model=model, array=array, datatype=datatype):
                client = library.InferenceServerClient(f"127.0.0.1:{ports[library]}")
                given = library.InferInput("x", array.shape, datatype).set_data_from_numpy(array)
                return lambda: client.infer(model, [given], headers=dict(headers)).as_numpy("y")

            yield cells(
                work,
                Client=lambda m=model, x=array: q.infer(m, {"x": x}).result(),
                AsyncClient=lambda m=model, x=array: awaited(lambda client: client.infer(m, {"x": x})),
                command=lambda m=model: run("infer", m, "x=x.npy", "-o", "y.npz"),
                HTTP=by_triton(tritonclient.http),
                gRPC=by_triton(tritonclient.grpc),
            )
        graph = rig.model("tiny").read_bytes()
        for number in range(200):
            (version := rig.folder / f"repository/many{number}/1").mkdir(parents=True)
            (version / "model.onnx").write_bytes(graph)
        q.models.upload("many0", rig.folder / "repository").result()
        index = tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports[tritonclient.grpc]}")
        yield cells(
            "Listing 200 models",
            Client=q.models.list,
            AsyncClient=lambda: awaited(lambda client: client.models.list()),
            command=lambda: run("models", "list"),
            HTTP=lambda: http("/v1/models"),
            gRPC=lambda: index.get_model_repository_index(headers=headers),
        )


def million(rig):
    """A million finished jobs: real records, copied under new ids, since running them would take minutes."""
    rig.model("tiny")
    q, server = rig.q, redis.Redis.from_url(rig.stack.settings.redis_url)
    calls = {
        "one tiny `infer`": lambda: q.infer("tiny", PAIR).result(),
        "`inferq jobs list`": lambda: subprocess.run(
            [INFERQ, "jobs", "list"], env=rig.env, check=True, capture_output=True
        ),
        "`inferq status`": lambda: subprocess.run([INFERQ, "status"], env=rig.env, check=True, capture_output=True),
    }
    before = {name: median_ms(call, 200 if "infer`" in name else 3) for name, call in calls.items()}
    record = server.get(f"celery-task-meta-{q.jobs('succeeded', 1)[0].id}")
    fill = """for n = ARGV[1], ARGV[1] + 19999 do
        redis.call('SET', 'celery-task-meta-copy-' .. n, ARGV[2], 'EX', 3600)
        redis.call('ZADD', 'inferq:ended:succeeded', ARGV[3], 'copy-' .. n) end"""
    for first in range(0, 1_000_000, 20_000):
        server.eval(fill, 0, first, record, time.time() + 3600)
    while server.info("persistence")["aof_rewrite_in_progress"]:
        time.sleep(0.2)
    for name, call in calls.items():
        after = median_ms(call, 200 if "infer`" in name else 3)
        yield row(f"With a million finished jobs in Redis, {name}", after, "ms", "with few", before[name])
    server.flushall()
