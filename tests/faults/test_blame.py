"""Faults that leave a worker alive: each is put down to the item, the model, the worker or a service."""

import io
import subprocess

import numpy as np
import pytest
from PIL import Image

from inferq import Client, JobFailed
from tests.support import graphs
from tests.support.checks import assert_right, assert_run_right
from tests.support.pictures import cosine, picture
from tests.support.processes import limit_files, until
from tests.support.stacks import redis_of, s3_of

pytestmark = pytest.mark.slow


def report_of(q, supervisor):
    return next(worker for worker in q.workers() if f"-{supervisor.pid}-" in worker.name)


def note_of(job):
    return until(lambda: job.status().note)


def test_a_worker_that_cannot_write_its_cache_hands_back_all_its_work(q, hire, cli, origin, listed, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/cache").touch()
    broken = hire(home=tmp_path / "broken")
    jobs = q.embed_many(map(origin.url, range(300)), "light", reuse=False)
    run = q.bulk(listed(map(origin.url, range(600))), tmp_path / "out", "light")
    upload = q.models.upload("through-a-broken-worker", graphs.add_sub(tmp_path))
    until(lambda: report_of(q, broken).health == "unhealthy")
    assert "broken/cache" in report_of(q, broken).problem
    assert "broken/cache" in note_of(jobs[0])
    assert "is unhealthy" in cli("status", "--check", status=1).stdout
    hire()
    assert_right(jobs, range(300))
    assert run.wait(60).failed == 0
    assert_run_right(tmp_path / "out", list(range(600)))
    assert upload.result(60).version == 1
    assert {job.status().attempts for job in jobs} == {1}


def test_a_mended_worker_goes_on_and_is_healthy_again(q, hire, cli, tmp_path):
    (tmp_path / "cache").touch()
    worker = hire(home=tmp_path)
    job = q.embed(picture(1), "light", reuse=False)
    until(lambda: report_of(q, worker).health == "unhealthy")
    (tmp_path / "cache").unlink()
    assert_right([job], [1])
    until(lambda: report_of(q, worker).health == "ok")
    cli("status", "--check")


def two_pages(seed):
    """A TIFF that still decodes, wrongly, if bytes are dropped from its middle."""
    pages = [Image.open(io.BytesIO(picture(each, (800, 700)))) for each in (seed, seed + 1000)]
    pages[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:])
    return file.getvalue()


def test_a_full_temporary_disk_cuts_no_download(q, hire, origin):
    worker = hire(stderr=subprocess.DEVNULL)
    assert_right([q.embed(picture(1), "light", reuse=False)], [1])
    files = [two_pages(seed) for seed in range(6)]
    # The last write of each download is the one that is cut short, so no later one gives the fault away.
    limit_files(report_of(q, worker).pid, len(files[0]) - 10)
    jobs = q.embed_many([*(origin.add(f"/{n}.tif", each) for n, each in enumerate(files)), files[0]], "light")
    assert all("cannot keep a download" in note_of(job) for job in jobs)
    assert_right([q.embed(origin.url(2), "light", reuse=False)], [2])
    assert not any(job.status().done for job in jobs)
    limit_files(report_of(q, worker).pid, None)
    for job, data in zip(jobs, [*files, files[0]], strict=True):
        assert cosine(job.result(60), graphs.light_embedding(data)) > 0.999


def test_a_worker_with_wrong_credentials_fails_nothing(q, hire):
    wrong = hire(env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    job = q.embed(picture(1), "light", reuse=False)
    assert "SignatureDoesNotMatch" in note_of(job)
    until(lambda: report_of(q, wrong).health == "unhealthy")
    hire()
    assert_right([job], [1])


def test_an_unexpected_error_in_a_load_fails_the_jobs_and_stops_the_run(q, hire, stack, origin, listed, tmp_path):
    spec = q.models.get("light")
    odd = spec.but(name="odd", outputs=(spec.outputs[0].but(labels="no file has \0 in its name"),))
    for name in spec.files:
        s3_of(stack).copy_object(
            Bucket="inferq", Key=f"models/odd/1/{name}", CopySource=f"inferq/models/light/1/{name}"
        )
    s3_of(stack).put_object(Bucket="inferq", Key="models/odd/1/inferq.json", Body=odd.model_dump_json())
    with (tmp_path / "log").open("w") as log:
        worker = hire(stderr=log)
    jobs = [q.embed(origin.url(seed), "odd") for seed in range(100)]
    assert {job.wait(30).error.code for job in jobs} == {"model_failed"}
    with pytest.raises(JobFailed, match="The worker met"):
        q.bulk(listed(map(origin.url, range(300))), tmp_path / "out", "odd").wait(60)
    assert (tmp_path / "log").read_text().count("Traceback") < 20
    assert report_of(q, worker).health == "ok"
    assert_right([q.embed(picture(1), "light")], [1])


def test_a_model_that_fails_on_every_picture_stops_its_run(q, hire, stack, origin, listed, tmp_path):
    hire()
    # The root of a negative number: the trial's pictures pass, and dark ones do not.
    text = """root (float[N,3,32,32] pixels) => (float[N,1] embedding) {
        flat = Flatten(pixels)
        mean = ReduceMean(flat, axes)
        lifted = Add(mean, lift)
        embedding = Sqrt(lifted) }"""
    model = graphs.save(tmp_path / "root.onnx", text, axes=np.array([1]), lift=np.float32(0.99))
    q.models.upload("root", model, preprocess=graphs.light(tmp_path)[1]).result(60)
    Image.new("RGB", (40, 40)).save(black := io.BytesIO(), "PNG")
    dark = origin.add("/black.png", black.getvalue())
    assert q.bulk(listed([dark, *map(origin.url, range(40))]), tmp_path / "one", "root").wait(60).failed == 1
    with pytest.raises(JobFailed, match=r"failed on .* rows.*NaN"):
        q.bulk(listed([dark] * 100), tmp_path / "all", "root").wait(60)


def test_a_slow_model_does_not_shrink_what_is_taken_of_a_quick_one(q, hire, stack, order):
    hire()
    pair = {"a": [[1] * 16], "b": [[2] * 16]}
    q.infer("add-sub", pair).result(60)
    q.embed(order("nap"), "faulty").result(60)
    server = redis_of(stack)
    with Client(stack.settings, pool="aside") as aside:
        jobs = [aside.infer("add-sub", pair) for _ in range(64)]
    server.rename("inferq.aside", "inferq.default")
    taken_at = {q.job(job.id).wait(60).started_at for job in jobs}
    assert len(taken_at) <= 8


def test_a_command_whose_own_workers_cannot_work_ends_with_the_cause(own_cli, home, tmp_path):
    home.mkdir()
    (home / "cache").touch()
    assert f"cannot work in {home}/cache" in own_cli("models", "add", "m", graphs.add_sub(tmp_path), status=1).stderr
