"""What every benchmark stands on: a local stack, its models, the photos and their origin."""

import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import psutil
from PIL import Image

from inferq import Client
from inferq.specs import DEFAULT_SOURCES
from inferq_ops.stack import LocalStack
from inferq_ops.stack.services import answers, free_port
from inferq_worker.host import assignments
from inferq_worker.host.die_with_parent import tied

HERE = Path(__file__).resolve().parent
INFERQ = str(Path(sys.executable).with_name("inferq"))
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "1"}
QUIET |= {"DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0", "SCARF_NO_ANALYTICS": "true"}
PREPROCESS = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 256},
    "crop_size": {"height": 224, "width": 224},
    "resample": 3,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}
GRAPHS = {
    "light": """g (float[N,3,224,224] pixel_values) => (float[N,384] embedding) {
        pooled = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (pixel_values)
        flat = Flatten(pooled)
        embedding = MatMul(flat, weights) }""",
    "tiny": """g (float[N,16] a, float[N,16] b) => (float[N,16] sum, float[N,16] gap) {
        sum = Add(a, b)
        gap = Sub(a, b) }""",
}


def row(work, ours, unit, peer=None, theirs=None, target=None):
    """One line of the results. For a time or a size, a ratio under 1 is the better."""
    return {"work": work, "ours": ours, "unit": unit, "peer": peer, "theirs": theirs, "target": target}


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


class Rig(contextlib.ExitStack):
    def __init__(self, photos, peers, rounds):
        super().__init__()
        os.environ.update(QUIET, HF_HUB_ETAG_TIMEOUT="600")
        self.peers, self.rounds = peers, rounds
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="inferq-bench-")))
        self._numbers = itertools.count(1)
        self._copy_photos(photos)
        port = free_port()
        self.spawn(sys.executable, HERE / "origin.py", port, self.folder / "photos", self.folder / "large")
        self.origin = f"http://127.0.0.1:{port}"
        while not answers(port, "/count"):
            time.sleep(0.05)
        allowed = ["127.0.0.1", self.folder.as_uri()]
        self.stack = self.enter_context(
            LocalStack(home=self.folder / "home", workers=0, fetch_allow=allowed, allow_python_models=True)
        )
        self.workers = None
        self.hire()
        self.q = self.enter_context(Client(self.stack.settings))
        self.env = self.stack.settings.environment()

    def _copy_photos(self, photos):
        """The JPEGs as they are, and the first few enlarged to 12 megapixels with a camera's grain."""
        found = [path for path in sorted(photos.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")][:1000]
        if not found:
            sys.exit(f"{photos} has no JPEG photos.")
        self.heic = next((path.read_bytes() for path in sorted(photos.rglob("*.[hH][eE][iI][cC]"))), None)
        for name in ("photos", "large"):
            (self.folder / name).mkdir()
        for index, path in enumerate(found):
            (self.folder / "photos" / f"{index:04}.jpg").write_bytes(path.read_bytes())
        grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
        for index, path in enumerate(found[:8]):
            pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000))) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                self.folder / "large" / f"{index}.jpg", quality=92
            )

    def spawn(self, *command, **options):
        process = subprocess.Popen(tied(*command), **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def hire(self, cpu=True, count=None):
        """Replaces the workers with fresh ones, as `inferq worker` would start them."""
        self.dismiss()
        self.workers = self.stack.start_workers(
            assignments.plan(count, ["default"], choice=assignments.Choice(cpu=cpu))
        )
        self.workers.wait_until_ready()

    def dismiss(self):
        if self.workers:
            self.workers.stop()

    def worker_processes(self):
        return [psutil.Process(worker.pid) for worker in self.q.workers()]

    @functools.cache  # noqa: B019
    def model(self, name):
        """Adds a model, and answers its ONNX file."""
        if name in GRAPHS:
            graph = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 19]>' + GRAPHS[name])
            options = {"max_batch": 256}
            if name == "light":
                weights = np.random.default_rng(0).standard_normal((588, 384), np.float32)
                graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
                options = {"preprocess": self.folder / "preprocessor_config.json"}
                options["preprocess"].write_text(json.dumps(PREPROCESS))
            onnx.save(graph, self.folder / f"{name}.onnx")
            self.q.models.upload(name, self.folder / f"{name}.onnx", **options).result()
        else:
            base = next(each for each in DEFAULT_SOURCES if name.startswith(each))
            precision = name.removeprefix(base).strip("-") or None
            self.q.models.upload(name, DEFAULT_SOURCES[base], precision=precision).result()
        return self.q.models.download(name, self.folder / "models", extract=True) / "1" / "model.onnx"

    def urls(self, count, kind="photos"):
        """URLs whose bytes no earlier call has served."""
        first = next(self._numbers) * 30_000_000
        return [f"{self.origin}/{kind}/{number}" for number in range(first, first + count)]

    def listed(self, lines):
        path = self.folder / f"list-{next(self._numbers)}.txt"
        path.write_text("\n".join(lines))
        return path

    def files(self, count, kind="photos"):
        folder, photos = self.folder / f"{kind}-{count}", sorted((self.folder / kind).iterdir())
        if not folder.exists():
            folder.mkdir()
            for index, photo in zip(range(count), itertools.cycle(photos)):
                (folder / f"{index:06}.jpg").hardlink_to(photo)
        return folder

    def out(self, local=False):
        name = f"out-{next(self._numbers)}"
        return str(self.folder / name) if local else f"s3://inferq/runs/{name}"

    def served(self):
        with urllib.request.urlopen(f"{self.origin}/count") as answer:
            return int(answer.read())

    def embed(self, source, model, out=None, options=()):
        """Runs `inferq embed`. Answers rows a second, from the run's start to its end."""
        self.model(model)
        command = [INFERQ, "embed", source, "-m", model, "-o", out or self.out(), "--json", *options]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode in (0, 3), done.stderr
        self.last_run = run = json.loads(done.stdout)
        assert run["embedded"] >= 0.9 * run["rows"], run
        return run["embedded"] / (run["finished_at"] - run["started_at"])

    def peer(self, name, *arguments, **env):
        command = [self.peers, HERE / f"peer_{name}.py", *map(str, arguments)]
        done = subprocess.run(command, env=self.env | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        figures = list(map(float, done.stdout.splitlines()[-1].split()))
        return figures if figures[1:] else figures[0]

    def medians(self, **contenders):
        """Runs the contenders in turn, round after round."""
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(self.rounds)]
        return {name: np.median([each[name] for each in rounds], axis=0).tolist() for name in contenders}

    @staticmethod
    def percentile(values, share):
        return statistics.quantiles(values, n=100)[share - 1]
