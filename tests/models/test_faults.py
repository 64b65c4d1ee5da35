"""The check of an upload, and the loading of a model, on a machine that is short of disk or memory."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.models import kit
from tests.support.disks import small_disk
from tests.support.processes import file_limit

WEIGHTS = np.random.default_rng(0).random((512, 512), np.float32)
PRODUCT = kit.model("(float[N,512] x) => (float[N,512] y) { y = MatMul(x, w) }", w=WEIGHTS)
WRITER = """import tempfile
class TritonPythonModel:
    def initialize(self, arguments):
        with tempfile.TemporaryFile() as file:
            file.write(bytes(10**6))
    def execute(self, requests): ...
"""
WRITER_CONFIG = """backend: "python"
input [ { name: "x" data_type: TYPE_FP32 dims: [ 1 ] } ] output [ { name: "y" data_type: TYPE_FP32 dims: [ 1 ] } ]"""


def check(folder, *, largest_file=None, prefix=(), env=None, **job):
    """The exit status of the check of what is staged in `folder`."""
    job = {"name": "m", "staging": str(folder), "out": str(folder / "out"), "allow_python": True} | job
    (folder / "job.json").write_text(json.dumps(job))
    command = [*prefix, sys.executable, "-B", "-m", "inferq_models.upload", folder / "job.json"]
    done = subprocess.run([*file_limit(largest_file), *command], env=os.environ | (env or {}), capture_output=True)
    assert done.returncode >= 0, done.stderr
    return done.returncode


def error_in(out):
    return json.loads((out / "result.json").read_text())["error"]


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"m.tar.gz": kit.tar({"model.onnx": PRODUCT.SerializeToString()})}, {}),
        ({"model.onnx": PRODUCT}, {"precision": "fp16"}),
        ({"model.onnx": PRODUCT}, {"precision": "int8"}),
        ({"m/config.pbtxt": WRITER_CONFIG, "m/1/model.py": WRITER}, {}),
    ],
    ids=["archive", "fp16", "int8", "python"],
)
def test_a_write_that_is_cut_short_is_not_the_models_fault(tmp_path, files, options):
    kit.write(tmp_path / "source", files)
    assert check(tmp_path, largest_file=100_000, options=options) == 0
    error = error_in(tmp_path / "out")
    assert error["code"] == "unavailable"
    assert "File too large" in error["message"]


def test_a_result_that_cannot_be_written_is_told_by_the_exit_status(tmp_path):
    kit.write(tmp_path / "source", {"model.onnx": PRODUCT})
    assert check(tmp_path, largest_file=20) == os.EX_TEMPFAIL
    assert not (tmp_path / "out/result.json").exists()


def test_a_full_disk_and_a_read_only_one(tmp_path):
    kit.write(tmp_path / "source", {"model.onnx": PRODUCT})
    with small_disk(tmp_path / "read-only", "ro") as disk:
        assert check(tmp_path, prefix=disk.prefix, out=str(disk.path)) == os.EX_TEMPFAIL
    kit.write(tmp_path / "packed/source", {"m.tgz": kit.tar({"model.onnx": PRODUCT.SerializeToString()})})
    with small_disk(tmp_path / "small", "size=256k") as disk:
        assert check(tmp_path / "packed", prefix=disk.prefix, out=str(disk.path)) == 0
        assert "No space left" in error_in(disk.outside)["message"]
        assert error_in(disk.outside)["code"] == "unavailable"


class Hub(BaseHTTPRequestHandler):
    """A hub with one repository, which holds one graph."""

    def do_HEAD(self):
        graph = PRODUCT.SerializeToString()
        listing = json.dumps([{"type": "file", "path": "model.onnx", "size": len(graph), "oid": "1"}]).encode()
        self.body = listing if self.path.startswith("/api/") else graph
        self.send_response(200)
        for name, value in {"Content-Length": len(self.body), "ETag": '"1"', "X-Repo-Commit": "a" * 40}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


def test_a_download_that_is_cut_short_is_not_kept_and_an_absent_hub_is_no_fault_of_the_worker(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0"}
        check(tmp_path, hub="org/m", env=env, largest_file=100_000)
        assert error_in(tmp_path / "out")["code"] == "unavailable"
        check(tmp_path, hub="org/m", env=env)
        assert (tmp_path / "out/0/model.onnx").read_bytes() == PRODUCT.SerializeToString()
        hub.shutdown()
    check(tmp_path, hub="org/other", env=env | {"HF_HUB_OFFLINE": "1"})
    assert error_in(tmp_path / "out")["code"] == "fetch_failed"


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_model_that_does_not_fit_in_memory_is_a_fault_of_the_worker(tmp_path):
    text = "(float[N,4096] x) => (float[N,4096] y) { y = MatMul(x, w) }"
    kit.write(tmp_path, {"model.onnx": kit.model(text, w=np.ones((4096, 4096), np.float32))})
    script = """import pathlib, psutil, resource, sys
from inferq.specs import ModelSpec
from inferq_models.runtime.backend import Device
from inferq_models.runtime.runner import OnnxRunner
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 20 * 10**6,) * 2)
OnnxRunner(ModelSpec(name="m", version=1, inputs=(), outputs=()), pathlib.Path(sys.argv[1]), Device())"""
    said = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True).stderr
    assert "WorkerFault: m:1 does not load on cpu for lack of memory" in said
