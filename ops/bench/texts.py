"""Texts a second with all-MiniLM-L6-v2, beside fastembed and Infinity."""

import ast
import contextlib
import functools
import json
import os
import random
import secrets
import shutil
import statistics
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
from gateway import Contender, our_gateway, start, until
from gateway_load import Http, measure, once
from huggingface_hub import hf_hub_download, snapshot_download
from rig import row, timed

from inferq.host.limits import usable_cores
from inferq.specs import DEFAULT_TEXT_MODEL
from inferq_ops.stack.services import free_port

MODEL, EXACT = DEFAULT_TEXT_MODEL, f"{DEFAULT_TEXT_MODEL}-fp32"
COUNT = 1500 * usable_cores()


@functools.cache
def corpus():
    """Distinct paragraphs of NumPy's docstrings, shuffled: from a few words to more than the model takes."""
    kinds, found = (ast.Module, ast.ClassDef, ast.FunctionDef), {}
    for path in sorted(Path(np.__file__).parent.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            text = isinstance(node, kinds) and ast.get_docstring(node)
            found |= {" ".join(each.split()): None for each in (text or "").split("\n\n") if len(each.split()) > 2}
    return random.Random(0).sample(list(found), len(found))


@functools.cache
def peers_model(rig):
    """The repository with its ONNX export, cutting texts where inferq does, and padding no further than it must."""
    patterns = ["*.json", "vocab.txt", "model.safetensors"]
    source = snapshot_download(f"sentence-transformers/{MODEL}", allow_patterns=patterns)
    folder = Path(shutil.copytree(source, rig.folder / "minilm"))
    shutil.copy(hf_hub_download(f"Xenova/{MODEL}", "onnx/model.onnx"), folder)
    changes = {
        "tokenizer.json": {"padding": None},
        "tokenizer_config.json": {"model_max_length": 256, "max_length": 256},
    }
    for name, fields in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    return folder


def text_bulk(rig):
    def listed(count):
        return rig.listed(json.dumps({"text": text}) for text in corpus()[:count])

    def ours(model, count=COUNT):
        return rig.embed(listed(count), model, options=("--text-column", "text"))

    def fastembed(setting, count=COUNT):
        return rig.peer("fastembed_text", peers_model(rig), listed(count), *setting)

    for model in (EXACT, MODEL):
        ours(model, 1000)
    default = " and ".join(rig.last_run["precisions"])
    settings = [(batch, processes) for batch in (1, 2, 8) for processes in (1, usable_cores())]
    best = max(settings, key=lambda each: fastembed(each, 400))
    rates = rig.medians(exact=lambda: ours(EXACT), default=lambda: ours(MODEL), peer=lambda: fastembed(best))
    peer = "fastembed, batches of {} in {} processes".format(*best)
    yield row("Bulk, MiniLM fp32", rates["exact"], "texts/s", peer, rates["peer"], "≥ 1.05")
    yield row(f"Bulk, MiniLM by default ({default})", rates["default"], "texts/s", peer, rates["peer"], "≥ 1.8")


class Texts(Http):
    """Each call has the next text."""

    def requests(self):
        model = json.loads(self.body)["model"]
        return [
            replace(self, body=json.dumps({"model": model, "input": [each]}).encode()).request() for each in corpus()
        ]


def call(port, model, token):
    return Texts(port, "/v1/embeddings", json.dumps({"model": model}).encode(), token)


def infinity(exits, rig, engine, batch):
    port = free_port()
    command = [rig.infinity, "-c", "from infinity_emb.cli import cli; cli()", "v2", "--model-id", "."]
    command += [
        "--served-model-name",
        "m",
        "--pooling-method",
        "mean",
        "--engine",
        engine,
        "--batch-size",
        batch,
        "--no-bettertransformer",
    ]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--url-prefix",
        "/v1",
        "--log-level",
        "error",
        "--no-model-warmup",
    ]
    env = dict(os.environ, HF_HUB_OFFLINE="1", INFINITY_HOME=str(rig.folder), HF_HUB_CACHE=str(rig.folder / "hub"))
    # Its optimum engine finds a local ONNX file only in the current folder.
    process = start(exits, command, env, cwd=peers_model(rig), stderr=subprocess.DEVNULL)
    contender = Contender("Infinity", "http", f"{engine}, batches of {batch}", call(port, "m", "unused"), process)
    with contender.awake():
        until(lambda: once(contender.target))
    return contender


def first_vector(contender):
    with contender.awake():
        return np.array(json.loads(once(contender.target))["data"][0]["embedding"])


def text_calls(rig):
    settings = rig.stack.settings.model_copy(update={"token": secrets.token_hex(16)})
    for model in (MODEL, EXACT):
        rig.model(model)
    with contextlib.ExitStack() as exits:
        gateway = our_gateway(exits, settings)[0]
        ours, exact = (
            replace(gateway, target=call(gateway.target.port, each, settings.token)) for each in (MODEL, EXACT)
        )
        peers = [
            infinity(exits, rig, *each) for each in (("torch", 8), ("optimum", 32), ("optimum", 4), ("optimum", 1))
        ]
        cosines = [first_vector(each) @ first_vector(exact) for each in (ours, *peers)]
        assert min(cosines) > 0.999, cosines
        peer = max(peers, key=lambda each: each.turn(32, 4)["per_second"])
        for each in (ours, exact):  # as the peers have just been warmed
            each.turn(32, 4)
        field = {"ours": ours, "exact": exact, "peer": peer}
        rates = rig.medians(**{name: lambda c=c: c.turn(32, 6)["per_second"] for name, c in field.items()})
        tiny = Http(gateway.target.port, "/v1/embeddings", json.dumps({"input": "red socks"}).encode(), settings.token)
        over_http = measure(tiny, 1, 2).p50_ms
    for name, precision, target in (("ours", "by default", "≥ 2"), ("exact", "fp32", None)):
        work = f"`/v1/embeddings`, 32 clients, MiniLM {precision}"
        yield row(work, rates[name], "texts/s", f"Infinity, {peer.tuning}", rates["peer"], target)

    jobs = []
    seconds = [timed(lambda: jobs.append(rig.q.embed_text("red socks", store=False).wait())) for _ in range(300)]
    model = statistics.median(each.timings["model"] for each in jobs) * 1000
    for how, ms in (
        ("`embed_text` with `store=False`", statistics.median(seconds) * 1000),
        ("`/v1/embeddings`", over_http),
    ):
        yield row(f"Two words by {how}, round trip", ms, "ms", "the model's own time", model, "within 3 ms")
