"""Upgrades: what the last release left is carried on, and what a later one writes is left for it."""

import base64
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import msgpack
import pytest

from inferq import Client, InferqError, Settings, load_run
from inferq.specs import check_format
from inferq_ops.stack import LocalStack
from tests.support import graphs
from tests.support.checks import assert_right, assert_run_right
from tests.support.pictures import cosine, picture
from tests.support.processes import Command, until
from tests.support.stacks import redis_of, s3_of

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "2ffa756"

OLD_APP = """
import json, sys, inferq
assert "released" in inferq.__file__
base, step = sys.argv[1:]
with inferq.Client() as q:
    if step == "store":
        q.models.upload("light", "light0.onnx", preprocess="preprocessor_config.json").result(60)
        q.models.upload("add-sub", "add_sub.onnx", max_batch=64).result(60)
        q.models.alias("search", "light:1")
        jobs = [q.embed(f"{base}/free/1.png", "light", key="sku 1/é", idempotency_key="first")]
        jobs.append(q.embed(f"{base}/late.png", "light"))
        [job.wait(60) for job in jobs]
        q.embeddings.put("light", "put", [2] * 24)
    else:
        jobs = q.embed_many([f"{base}/free/{n}.png" for n in range(40)], "search", keys=[f"k{n}" for n in range(40)])
        jobs.append(q.embed(open("large.png", "rb").read(), "light"))
        jobs.append(q.infer("add-sub", {"a": [[3] * 16], "b": [[2] * 16]}))
        jobs.append(q.models.upload("add-sub", "add_sub.onnx", max_batch=32))
        jobs.append(q.bulk([f"{base}/free/5.png", "large.png"], "queued", "light"))
print(json.dumps([job.id for job in jobs]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder in which the release's wheel is unpacked."""
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with the commit {RELEASE}")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=source, check=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(installed)
    return installed


@pytest.mark.slow
def test_all_that_the_release_stored_is_carried_on(released, origin, home, tmp_path):
    graphs.light(tmp_path), graphs.add_sub(tmp_path)
    (tmp_path / "large.png").write_bytes(picture(7) + bytes(300_000))
    urls = [origin.add(f"/free/{n}.png", picture(n)) if n < 300 else origin.url(n) for n in range(600)]
    (tmp_path / "urls.txt").write_text("\n".join(urls))
    old = Command(INFERQ_HOME=home, INFERQ_FETCH_ALLOW="127.0.0.1", INFERQ_GRACE_SECONDS=0, PYTHONPATH=released)

    def old_python(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=old.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_old(*arguments):
        old.started.append(
            subprocess.Popen([sys.executable, "-m", "inferq_ops", *arguments], cwd=tmp_path, env=old.env)
        )
        return old.started[-1]

    try:
        up = start_old("up", "--workers", "0")
        until((home / "up.json").exists, 90)
        worker = start_old("worker", "--workers", "1")
        done, failed = json.loads(old_python("-c", OLD_APP, origin.base, "store"))
        origin.open.clear()
        command = start_old("embed", "urls.txt", "-o", "out", "-m", "light")
        until(lambda: list((tmp_path / "out/.parts").glob("*.json")), 60)
        command.kill()
        worker.terminate()
        worker.wait(30)
        *embeds, staged, tensors, upload, run = json.loads(old_python("-c", OLD_APP, origin.base, "queue"))
        up.terminate()
        up.wait(30)
    finally:
        old.close()
    before = len(load_run(tmp_path / "out")[0])
    assert 0 < before < 600

    origin.open.set()
    origin.add("/late.png", picture(9))
    with LocalStack(home=home, fetch_allow=["127.0.0.1"]) as stack, Client(stack.settings) as q:
        assert_right(map(q.job, [done, *embeds, staged]), [1, *range(40), 7])
        assert q.job(tensors).result(30)["sum"].tolist() == [[5] * 16]
        assert q.job(upload).result(60).ref == "add-sub:2"
        assert_right([q.job(failed).retry()], [9])
        assert q.embed(urls[1], "light", key="sku 1/é", idempotency_key="first").id == done
        for key, seed in {"sku 1/é": 1, "k39": 39}.items():
            assert cosine(q.embeddings.get("search", key), graphs.light_embedding(picture(seed))) > 0.999
        assert q.embeddings.get("light", "put").tolist() == [2] * 24
        assert q.bulk(tmp_path / "urls.txt", tmp_path / "out").wait(90).resumed >= before
        q.run(run).wait(60)
    assert_run_right(tmp_path / "out", list(range(600)))
    assert_run_right(tmp_path / "queued", [5, 7])


def test_the_released_command_runs_on_these_workers(released, cli, origin, tmp_path):
    command = [sys.executable, "-m", "inferq_ops", "embed", origin.url(1), origin.base, "-m", "light", "-o", "out"]
    assert (
        subprocess.run(command, cwd=tmp_path, env=cli.env | {"PYTHONPATH": str(released)}, timeout=100).returncode == 3
    )
    assert_run_right(tmp_path / "out", [1, None])


def with_body(text, change):
    message = json.loads(text)
    body = msgpack.unpackb(base64.b64decode(message["body"]))
    change(body)
    return json.dumps(
        message | {"body": base64.b64encode(msgpack.packb(body)).decode()}, separators=(",", ":")
    ).encode()


def add_field(body):
    body[0][0][0] = msgpack.packb(msgpack.unpackb(body[0][0][0]) | {"colour": "red"})


def test_a_worker_leaves_what_it_does_not_understand_and_says_so(q, stack, cli):
    changes = {
        "has format 2": lambda text: text.replace(b'"inferq_format":1', b'"inferq_format":2'),
        "of a kind": lambda text: text.replace(b"inferq.embed", b"inferq.dream"),
        "the field 'colour'": lambda text: with_body(text, add_field),
        "the option 'rush'": lambda text: with_body(text, lambda body: body[1].update(rush=True)),
    }
    server, jobs, originals = redis_of(stack), [], []
    with Client(stack.settings, pool="later") as later:
        for change in changes.values():
            jobs.append(later.embed(picture(1), "light"))
            originals.append(server.lpop("inferq.later"))
            server.lpush("inferq.default", change(originals[-1]))
    for job, words in zip(jobs, changes, strict=True):
        until(lambda job=job: b"for a newer worker" in server.get(f"celery-task-meta-{job.id}"))
        assert words in json.loads(server.get(f"celery-task-meta-{job.id}"))["note"]
    assert_right([q.embed(picture(2), "light")], [2])
    assert "for a newer worker" in cli("status", "--check", status=1).stdout
    assert "Leaving a message for a newer worker" in (stack.settings.home / "logs/worker.log").read_text()
    server.lpush("inferq.default", *originals)  # As a worker that understands them would see them.
    assert_right([q.job(job.id) for job in jobs], [1] * 4)
    until(lambda: not server.exists("inferq:deferred"), 60)


def test_a_worker_leaves_the_jobs_of_a_model_of_a_later_format(q, stack, tmp_path):
    model, preprocess = graphs.light(tmp_path)
    q.models.upload("from-the-future", model, preprocess=preprocess).result(60)
    where = {"Bucket": "inferq", "Key": "models/from-the-future/1/inferq.json"}
    spec = s3_of(stack).get_object(**where)["Body"].read()
    s3_of(stack).put_object(**where, Body=spec.replace(b'"format":1', b'"format":2'))
    try:
        job = q.embed(picture(1), "from-the-future")
        assert "has format 2" in until(lambda: job.status().note)
    finally:
        s3_of(stack).put_object(**where, Body=spec)
    assert_right([job], [1])


def test_every_format_up_to_the_newest_is_read():
    check_format(1, "It", 2), check_format(2, "It", 2)
    for number, words in ((3, "Upgrade inferq"), (None, "damaged"), (0, "damaged"), ("1", "damaged")):
        with pytest.raises(InferqError, match=words):
            check_format(number, "It", 2)


def test_overrides_on_top_of_settings_are_checked():
    base = Settings(redis_url="redis://127.0.0.1:1/0")
    settings = Client(base, max_image_bytes="2MB", fetch_allow="a.corp,b.corp").settings
    assert (settings.redis_url, settings.max_image_bytes) == (base.redis_url, 2_000_000)
    assert settings.fetch_allow == ("a.corp", "b.corp")
    wrong = {"Did you mean bucket": {"buket": "x"}, "INFERQ_POOL": {"pool": "a b"}, "INFERQ_JOB": {"job_seconds": -1}}
    for words, overrides in wrong.items():
        with pytest.raises(InferqError, match=words):
            Client(base, **overrides)
