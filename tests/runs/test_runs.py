import asyncio
import contextlib
import csv
import gzip
import json

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inferq
from inferq import AsyncClient, InferqError, JobFailed
from tests.runs.test_sources import write_tar
from tests.support import graphs
from tests.support.pictures import picture
from tests.support.processes import until
from tests.support.stacks import bucket_keys, read_object, s3_of


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_row_has_one_outcome_and_other_tools_read_them(q, stack, origin, listed, out, check):
    from embedding_reader import EmbeddingReader

    cells = [origin.url(row) for row in range(600)]
    bad = {3: "", 4: "=cmd()", 300: f"{origin.base}/gone?key=secret", 599: origin.add("/page", b"<html>")}
    rows = [f"{row:05};{bad.get(row, cell)}" for row, cell in enumerate(cells)]
    run = q.bulk(listed(["Catalogue", "SKU;Image URL", *rows], "list.csv"), out, model="light")
    progress = run.wait(60)

    assert (progress.state, progress.rows, progress.embedded, progress.failed) == ("succeeded", 600, 596, 4)
    table = check(out, [None if row in bad else row for row in range(600)])
    assert table["SKU"].to_pylist() == [f"{row:05}" for row in range(600) if row not in bad]
    failures = list(csv.DictReader((out / "failures.csv").read_text().splitlines()))
    assert [each["code"] for each in failures] == ["bad_input", "bad_input", "fetch_failed", "bad_image"]
    assert failures[1]["source"] == "'=cmd()"
    assert "secret" not in failures[2]["message"] + (out / "run.json").read_text()
    assert json.loads((out / "run.json").read_text())["state"] == "succeeded"
    assert not bucket_keys(stack, f"staging/{run.id}/")
    assert sum(len(vectors) for vectors, _ in inferq.iter_run(out)) == 596

    assert duckdb.sql(f"SELECT count(*), min(SKU) FROM '{out}/metadata/*.parquet'").fetchall() == [(596, "00000")]
    assert duckdb.sql(f"SELECT sum(row) FROM '{out}/failures.csv'").fetchall() == [(sum(bad),)]
    reader = EmbeddingReader(
        f"{out}/embeddings", file_format="parquet_npy", metadata_folder=f"{out}/metadata", meta_columns=["row"]
    )
    ((vectors, metadata),) = reader(batch_size=1000, show_progress=False)
    assert np.array_equal(vectors, inferq.load_run(out)[0])
    assert list(metadata["row"]) == table["row"].to_pylist()


def test_local_files_and_tars_reach_workers_that_may_not_read_them(q, tmp_path, out, check):
    (tmp_path / "in").mkdir()
    for name, data in {"a.png": picture(1), "b.png": b"", "c": picture(2), "Thumbs.db": b"x"}.items():
        (tmp_path / "in" / name).write_bytes(data)
    tar = write_tar(tmp_path / "x.tar", {"0.png": picture(3), "0.txt": b"three", "1.png": picture(4)})
    q.bulk([tmp_path / "in", tar], out, model="light").wait(30)
    assert check(out, [1, None, 2, 3, 4])["txt"].to_pylist() == [None, None, "three", None]
    assert json.loads((out / "run.json").read_text())["counts"] == {
        "rows": 5,
        "embedded": 4,
        "failed": 1,
        "skipped": 1,
        "truncated": 0,
    }


def test_manifests_in_s3_and_an_output_there(q, stack, origin, tmp_path, s3_out, check):
    times = pa.array([1, 2], pa.timestamp("ns"))
    pq.write_table(pa.table({"url": [origin.url(1), origin.url(2)], "at": times}), tmp_path / "a.parquet")
    s3_of(stack).upload_file(str(tmp_path / "a.parquet"), "inferq", "lists/a.parquet")
    s3_of(stack).put_object(
        Bucket="inferq", Key="lists/b.txt.gz", Body=gzip.compress(f"{origin.url(3)}\nx.png".encode())
    )
    run = q.bulk(["s3://inferq/lists/a.parquet", "s3://inferq/lists/b.txt.gz"], s3_out, model="light")
    assert q.run(run.id).wait(30).failed == 1
    assert check(s3_out, [1, 2, 3, None])["at"].type == times.type
    assert b"fetch_denied" in read_object(stack, f"{s3_out}/failures.csv")


def test_an_output_outside_the_allowed_prefixes_is_refused(q, stack, origin, monkeypatch):
    for out, code in (("s3://inferq/models/x", "forbidden"), ("s3://inferq/runs/../models/x", "bad_input")):
        with pytest.raises(InferqError) as raised:
            q.bulk(origin.url(1), out, model="light")
        assert raised.value.code == code
    assert not bucket_keys(stack, "models/x")

    monkeypatch.setattr("inferq.runs.attempt.check_writable", lambda *_: None)
    with pytest.raises(JobFailed, match="Workers may not write"):
        q.bulk(origin.url(1), "s3://inferq/elsewhere", model="light").wait(30)
    assert not bucket_keys(stack, "elsewhere/embeddings")


def test_one_file_per_image(q, origin, out, check):
    urls = [origin.url(1), f"{origin.base}/late.png", origin.url(1) + "?again"]
    q.bulk(urls, out, model="light", per_image=True).wait(30)
    origin.add("/late.png", picture(2))
    q.bulk(urls, out, model="light", per_image=True, retry_failed=True).wait(30)
    files = check(out, [1, 2, 1])["embedding_file"].to_pylist()
    assert files == ["embeddings/000000000-1.npy", "embeddings/000000001-late.npy", "embeddings/000000002-1.npy"]
    assert np.load(out / files[1]).shape == (24,)


def test_retrying_redoes_only_the_failures(q, origin, tmp_path, listed, out, check):
    (tmp_path / "mended.png").write_bytes(b"broken")
    manifest = listed([*map(origin.url, range(300)), f"{origin.base}/late.png", "mended.png", f"{origin.base}/never"])
    q.bulk(manifest, out, model="light").wait(30)
    origin.add("/late.png", picture(300))
    (tmp_path / "mended.png").write_bytes(picture(301))
    origin.requests.clear()

    again = q.bulk(manifest, out, model="light").wait(30)
    assert (again.resumed, again.failed, origin.requests) == (303, 3, [])
    assert q.bulk(manifest, out, model="light", retry_failed=True).wait(30).failed == 1
    assert sorted(origin.requests) == ["/late.png", "/never"]
    check(out, [*range(302), None])


def test_a_removed_part_is_made_again(q, origin, out, check):
    urls = [origin.url(row) for row in range(300)]
    q.bulk(urls, out, model="light").wait(30)
    (out / "embeddings/part-000000.npy").unlink()
    with pytest.raises(InferqError, match="is missing"):
        inferq.load_run(out)
    assert 0 < q.bulk(urls, out, model="light").wait(30).resumed < 300
    check(out, range(300))


def test_other_input_or_another_model_is_refused_and_the_version_stays(q, origin, tmp_path, listed, out, check):
    def upload(seed):
        model, preprocess = graphs.light(tmp_path, seed)
        q.models.upload("versioned", model, preprocess=preprocess).result(60)

    upload(0)
    (tmp_path / "local.png").write_bytes(picture(2))
    rows = ["url,tag", f"{origin.url(1)},a", "local.png,b", f"{origin.base}/late.png,c"]
    q.bulk(listed(rows, "list.csv"), out, model="versioned").wait(30)
    upload(1)
    before = snapshot(out)

    def refused(lines=rows, model="versioned", **options):
        with pytest.raises(InferqError) as raised:
            q.bulk(listed(lines, "list.csv"), out, model=model, **options)
        assert (raised.value.code, snapshot(out)) == ("conflict", before)
        return raised.value.message

    assert "other input" in refused(rows[:-1])
    assert "other input" in refused([*rows, f"{origin.url(9)},d"])
    assert "other input" in refused([*rows[:-1], f"{origin.base}/late.png,changed"])
    assert "not of light:1" in refused(model="light")
    assert "not of versioned:2" in refused(model="versioned:2")
    assert "--per-image" in refused(per_image=True)
    (tmp_path / "local.png").write_bytes(picture(2, (50, 50)))
    assert "other input" in refused()

    (tmp_path / "local.png").write_bytes(picture(2))
    origin.add("/late.png", picture(3))
    assert q.bulk(listed(rows, "list.csv"), out, model="versioned", retry_failed=True).wait(30).model == "versioned:1"
    check(out, [1, 2, 3])


def test_a_damaged_marker_and_stray_files_do_no_harm(q, origin, out, check):
    urls = [origin.add("/brief.png", picture(1))]
    q.bulk(urls, out, model="light").wait(30)
    (out / ".parts/000000.json").write_text("{")
    origin.routes.clear()
    assert q.bulk(urls, out, model="light").wait(30).failed == 0
    check(out, [1])

    (out / "embeddings/part-000000.npy").unlink()
    assert q.bulk(urls, out, model="light").wait(30).failed == 1
    check(out, [None])
    assert not list(out.glob("*/part-*"))


def test_large_embeddings_go_in_small_parts(q, origin, tmp_path, out):
    text = """wide (float[N,3,32,32] pixels) => (float[N,255,64,64] embedding) { embedding = Tile(pixels, repeats) }"""
    model = graphs.save(tmp_path / "wide.onnx", text, repeats=np.array([1, 85, 2, 2]))
    q.models.upload("wide", model, preprocess=graphs.light(tmp_path)[1]).result(60)
    q.bulk([origin.url(row) for row in range(18)], out, model="wide").wait(60)
    assert max(path.stat().st_size for path in out.glob("embeddings/*.npy")) <= 64 << 20
    assert np.array_equal(inferq.load_run(out)[0][17], q.embed(origin.url(17), model="wide").result(30))


def test_a_folder_with_other_embeddings_is_left_alone(q, origin, out):
    (out / "embeddings").mkdir(parents=True)
    (out / "embeddings/part-000000.npy").write_bytes(b"mine")
    with pytest.raises(InferqError, match=r"no run\.json"):
        q.bulk(origin.url(1), out, model="light")


def test_a_cancelled_run_keeps_its_rows_and_resumes(q, origin, gated, out, check):
    urls = gated(300, held=290)
    run = q.bulk(urls, out, model="light")
    with pytest.raises(TimeoutError):
        run.wait(0.05)
    until(lambda: (progress := run.progress()).done + progress.saved == 290)
    assert run.cancel()
    assert not run.cancel()
    with pytest.raises(JobFailed) as raised:
        run.wait(10)
    assert raised.value.code == json.loads((out / "run.json").read_text())["state"] == "cancelled"
    assert len(inferq.load_run(out)[0]) > 0

    origin.requests.clear()  # On a busy machine, downloads that timed out have been tried again by now.
    origin.open.set()
    assert q.bulk(urls, out, model="light").wait(30).id == run.id
    check(out, range(300))
    assert not [path for path in origin.requests if path.startswith("/free/")]


@pytest.mark.slow
def test_a_dead_url_holds_up_no_other_part(q, origin, out, check):
    urls = [origin.silent() if row % 200 == 0 else origin.url(row % 50) for row in range(3000)]
    q.bulk(urls, out, model="light").wait(60)
    check(out, [None if row % 200 == 0 else row % 50 for row in range(3000)])
    # Parts that wait for a download stay open while later ones start.
    efforts = [json.loads(path.read_text())["effort"] for path in (out / ".parts").glob("*.json")]
    assert (
        max(sum(other["started"] <= each["started"] < other["finished"] for other in efforts) for each in efforts) > 2
    )


def test_a_manifest_that_breaks_midway_fails_the_run_and_can_be_mended(q, origin, tmp_path, out, check):
    good = "".join(f"{origin.url(row % 20)}\n" for row in range(1600)).encode()
    (tmp_path / "list.txt").write_bytes(good + b"caf\xe9.png\n")
    with pytest.raises(InferqError, match="UTF-8"):
        q.bulk(tmp_path / "list.txt", out, model="light")
    (tmp_path / "list.txt").write_bytes(good)
    q.bulk(tmp_path / "list.txt", out, model="light").wait(60)
    check(out, [row % 20 for row in range(1600)])


def test_the_async_client_runs_two_at_once(stack, origin, tmp_path, check):
    async def both():
        async with AsyncClient(stack.settings) as q:
            runs = [await q.bulk([origin.url(seed)] * 300, tmp_path / str(seed), model="light") for seed in (1, 2)]
            await asyncio.gather(*(run.wait(30) for run in runs))

    asyncio.run(both())
    for seed in (1, 2):
        check(tmp_path / str(seed), [seed] * 300)


def test_a_part_that_is_copied_leaves_only_its_marker_in_the_bucket(q, stack, origin, gated, out, check):
    run = q.bulk(gated(600, held=599), out, model="light")

    def staged_once_copied():
        with contextlib.suppress(inferq.WaitTimeout):
            run.wait(0.5)
        copied = {path.stem for path in out.glob(".parts/*.json")}
        staged = {key.rpartition("/")[2] for key in bucket_keys(stack, f"staging/{run.id}/out/")}
        return len(copied) > 1 and staged == {f"{part}.json" for part in copied}

    until(staged_once_copied)
    origin.open.set()
    assert q.run(run.id).wait(30).embedded == 600
    check(out, range(600))
