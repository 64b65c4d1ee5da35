"""The models and scripts in models/examples."""

import io
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image, ImageDraw

from inferq import Client, InferqError
from inferq.specs import ModelSpec
from inferq_models.pipelines.graphs import Graphs
from inferq_models.runtime.backend import Device
from inferq_ops.stack import LocalStack
from tests.pipelines.conftest import OPTIONS
from tests.pipelines.kit import failure
from tests.support.processes import Command, until

EXAMPLES = Path(__file__).resolve().parents[2] / "models" / "examples"
SENTENCES = {
    # Every 48th value of sentence-transformers/all-MiniLM-L6-v2's embedding, as transformers 5.27 computes it.
    "This is an example sentence": [0.06766, 0.04831, -0.04827, -0.06436, -0.03155, 0.12402, 0.11468, 0.02944],
    "Größere Warteschlangen verlieren nichts, even when a worker dies in the middle of a rather long batch of jobs.": (
        [-0.07188, -0.06799, 0.03506, 0.04117, 0.0944, 0.08166, 0.04133, 0.02796]
    ),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("examples") / "examples")
    subprocess.run([sys.executable, folder / "make_graphs.py", "--no-download"], check=True)
    return folder


@pytest.fixture(scope="module")
def make_graphs():
    return runpy.run_path(str(EXAMPLES / "make_graphs.py"))


@pytest.fixture
def command(python_stack):
    return Command(INFERQ_HOME=python_stack.settings.home, **python_stack.variables)


def test_add_sub_through_the_command(command, repository, tmp_path):
    a, b = np.random.default_rng(0).random((2, 3, 16), np.float32)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    command("models", "add", "add_sub", repository / "add_sub")
    command("infer", "add_sub", "a=a.npy", "b=b.npy", "-o", "out.npz", cwd=tmp_path)
    with np.load(tmp_path / "out.npz") as out:
        assert np.array_equal(out["sum"], a + b) and np.array_equal(out["difference"], a - b)


def test_shared_weights_on_two_workers(repository, tmp_path):
    inputs = {"full": np.ones((128, 96), np.float32), "increment": np.ones((8, 96), np.float32)}
    with LocalStack(workers=2, home=tmp_path, **OPTIONS) as stack, Client(stack.settings) as q:
        q.models.upload("shared_weights", repository / "shared_weights").result(60)

        def both_workers_answer():
            jobs = [q.infer("shared_weights", inputs) for _ in range(20)]
            assert all(job.result(60)["total"].tolist() == [6528] * 16 for job in jobs)
            return len({job.status().worker for job in jobs}) == 2

        until(both_workers_answer)


def test_shared_weights_are_in_memory_once(make_graphs, tmp_path):
    side, process = 4096, psutil.Process()
    size = side * side * 4
    text = f"(float[N, {side}] x) => (float[N, {side}] y) {{ y = MatMul(x, matrix) }}"
    make_graphs["save"](tmp_path, dict.fromkeys("abc", text), {"matrix": np.ones((side, side), np.float32)})
    graphs = Graphs(ModelSpec(name="m", version=1, inputs=(), outputs=()), tmp_path, Device())
    before = process.memory_info().rss
    for name in "abc":
        assert (graphs.run(graphs.find(name), {"x": np.ones((2, side), np.float32)}, ())["y"] == side).all()
    assert process.memory_info().rss - before < 1.5 * size


def test_text_to_embedding(client, repository, make_graphs):
    try:
        make_graphs["text_embedding"](repository)
    except LocalEntryNotFoundError:
        pytest.skip("needs the Hugging Face hub")
    assert "text_embedding:1" in client.models.upload("text_embedding", repository).result(120).models
    assert client.models.get("text_embedding").image is None
    together = client.infer("text_embedding", {"text": [[text] for text in SENTENCES]})
    alone = client.infer_many("text_embedding", [{"text": [[text]]} for text in SENTENCES])
    for jobs in ([together], alone):
        vectors = np.concatenate([job.result(60)["embedding"] for job in jobs])
        np.testing.assert_allclose(vectors[:, ::48], list(SENTENCES.values()), atol=2e-5)


def test_generation_keeps_each_jobs_cache_to_itself(client, repository):
    client.models.upload("writer", repository / "generator").result(60)
    random = np.random.default_rng(0)
    requests = [{"prompt": random.integers(0, 256, length), "count": [12]} for length in (1, 5, 5, 20, 20, 64)]
    rerun = [client.infer("writer", {**each, "use_cache": [False]}).result(60)["tokens"].tolist() for each in requests]
    cached = client.infer_many("writer", requests * 3)
    assert [job.result(60)["tokens"].tolist() for job in cached] == rerun * 3
    assert len(set(map(tuple, rerun))) == len(requests)
    message = failure(client.infer("writer", {"prompt": [999], "count": [1]}))
    assert "model.py, line" in message and "full.onnx of writer:1" in message


def run_script(command, client, name, source, script, *arguments):
    try:
        client.models.upload(name, source).result(280)
    except InferqError as error:
        if error.code != "fetch_failed":
            raise
        pytest.skip(f"needs the Hugging Face hub: {error}")
    line = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    return subprocess.run(line, env=command.env, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_a_click_gives_a_picture_of_its_mask(command, client, origin, tmp_path):
    picture, file = Image.new("RGB", (320, 200), "white"), io.BytesIO()
    ImageDraw.Draw(picture).circle((230, 110), 60, "darkgreen")
    ImageDraw.Draw(picture).rectangle((20, 30, 110, 150), "orange")
    picture.save(file, "PNG")
    url, out = origin.add("/shapes.png", file.getvalue()), tmp_path / "mask.png"
    run_script(command, client, "sam", "hf:facebook/sam-vit-base", "segment.py", url, 230, 110, out)
    tinted = (np.asarray(Image.open(out)) != np.asarray(picture)).any(axis=2)
    disc = np.asarray(picture)[..., 0] == 0
    assert (tinted & disc).sum() / (tinted | disc).sum() > 0.9


@pytest.mark.export
def test_the_detector_draws_labelled_boxes(command, client, origin, shared, tmp_path):
    pytest.importorskip("torch", reason="needs the export extra")
    photo, out = shared / "photos" / "n02391049_zebra.JPEG", tmp_path / "boxes.png"
    url = origin.add("/zebra.jpg", photo.read_bytes())
    printed = run_script(command, client, "detr", "hf:facebook/detr-resnet-50", "detect.py", url, out)
    assert {line.split()[0] for line in printed.splitlines()} == {"zebra"}
    assert (np.asarray(Image.open(out)) == (255, 0, 0)).all(axis=2).sum() > 500
