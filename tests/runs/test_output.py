"""What an output holds and leaves alone, and how it reads once copied or damaged."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inferq
from inferq import InferqError
from inferq.runs import passwords
from tests.runs.test_runs import snapshot
from tests.support.pictures import picture


def visible_copy(out, to):
    return shutil.copytree(out, to, ignore=shutil.ignore_patterns(".*"))


@pytest.fixture
def finished(q, origin, out):
    """URLs and seeds of a finished run. Rows fail at its ends, at the edges of parts and in all of a part."""
    seeds = [None if row in (0, 63, 64, 299) or 100 <= row < 230 else row % 9 for row in range(300)]
    urls = [f"{origin.base}/gone" if seed is None else origin.add(f"/{seed}.png", picture(seed)) for seed in seeds]
    q.bulk(urls, out, model="light").wait(30)
    return urls, seeds


def test_a_copy_without_hidden_files_is_whole(q, cli, origin, finished, tmp_path, out, check):
    urls, seeds = finished
    copy = visible_copy(out, tmp_path / "copy")
    rows = len(check(copy, seeds))
    assert sum(len(vectors) for vectors, _ in inferq.iter_run(copy)) == rows
    assert f"Embedded {rows} of 300" in cli("runs", "show", copy).stdout
    cli("runs", "report", copy)
    assert f"among all {rows}" in (copy / "report.html").read_text()

    with pytest.raises(InferqError, match="other input"):
        q.bulk(urls[::-1], copy)
    origin.routes.clear()
    q.bulk(urls, copy).wait(30)
    check(copy, seeds)
    assert (copy / "failures.csv").read_bytes() == (out / "failures.csv").read_bytes()


def test_the_first_release_s_output_is_whole_without_hidden_files(tmp_path):
    copy = visible_copy(Path(__file__).parents[1] / "formats/format-1/run", tmp_path / "copy")
    assert inferq.load_run(copy)[1]["row"].to_pylist() == [0, 2]


@pytest.mark.parametrize("form", ["as written", "first release", "no hidden files"])
def test_a_cut_or_missing_file_is_named_and_restored(q, finished, out, check, as_first_release, form):
    urls, seeds = finished
    for name in ("embeddings/part-000001.npy", "metadata/part-000000.parquet"):
        for cut in (True, False):
            if form == "first release":
                as_first_release(out)
            elif form == "no hidden files":
                shutil.rmtree(out / ".parts")
            (out / name).write_bytes((out / name).read_bytes()[:-9]) if cut else (out / name).unlink()
            with pytest.raises(InferqError, match=f"is incomplete: (files in )?{name.partition('/')[0]}/"):
                inferq.load_run(out)
            q.bulk(urls, out).wait(30)
            check(out, seeds)


def test_a_cut_file_of_one_image_is_the_only_one_fetched_again(q, cli, origin, out, check):
    urls = [origin.url(1), origin.url(2)]
    q.bulk(urls, out, model="light", per_image=True).wait(30)
    (out / "embeddings/000000001-2.npy").write_bytes(b"")
    assert "000000001-2.npy is cut short" in cli("runs", "show", out, status=1).stderr
    q.bulk(urls, out, per_image=True).wait(30)
    check(out, [1, 2])
    assert origin.requests[2:] == ["/pictures/2.png"]


def test_missing_markers_are_named(finished, out, check, caplog):
    caplog.set_level("WARNING")  # Celery's test worker leaves the root logger at ERROR.
    (out / ".parts/000001.json").unlink()
    check(out, finished[1])
    assert "marker of part 1 is missing" in caplog.text

    run = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(run | {"state": "interrupted"}))
    with pytest.raises(InferqError, match=r"markers in \.parts/ are missing"):
        inferq.load_run(out)
    shutil.rmtree(out / ".parts")
    (out / "run.json").write_text(json.dumps(run | {"state": "running", "counts": {}}))
    with pytest.raises(InferqError, match=r"markers in \.parts/ are missing"):
        inferq.load_run(out)


def test_a_user_s_files_are_never_replaced(q, cli, origin, out, check):
    out.mkdir()
    mine, text = out / "failures.csv", f"url\n{origin.url(1)}\n"
    mine.write_text(text)
    assert "did not write" in cli("embed", mine, "-o", out, "-m", "light", status=1).stderr
    assert mine.read_text() == text

    mine.unlink()
    urls = [origin.url(1), f"{origin.base}/gone"]
    origin.open.clear()
    run = q.bulk(urls, out, model="light")
    mine.write_text(text)
    origin.open.set()
    with pytest.raises(InferqError, match="did not write"):
        run.wait(30)
    assert mine.read_text() == text

    mine.unlink()
    q.bulk(urls, out).wait(30)
    written = mine.read_bytes()
    mine.write_bytes(written + b"asked the supplier\n")
    before = snapshot(out)
    with pytest.raises(InferqError, match="did not write"):
        q.bulk(urls, out)
    assert snapshot(out) == before
    mine.write_bytes(written[:-9])
    q.bulk(urls, out).wait(30)
    check(out, [1, None])

    (out / "report.html").write_text("mine")
    assert "not a report" in cli("runs", "report", out, status=1).stderr
    assert (out / "report.html").read_text() == "mine"


def test_no_password_reaches_the_output(cli, stack, origin, listed, out, check):
    def private(request):
        request.reply(picture(1), 200 if request.headers["Authorization"] else 401)

    def login(url, password="hunter2"):
        return url.replace("://", f"://ann:{password}@")

    good = origin.add("/private.png", private)
    urls = [login(good), login(f"{origin.base}/gone"), login(good, "hunter2#x"), login("ftp://127.0.0.1/a.png")]
    rows = [{"url": url, "page": f"see {login(origin.base)}", "more": [login(good)]} for url in urls]
    done = cli("embed", listed(map(json.dumps, rows), "list.jsonl"), "-o", out, "-m", "light", status=3)
    cli("runs", "report", out)
    assert check(out, [1, None, None, None]).drop_columns(["content_sha256", "fetched_from"]).to_pylist() == [
        {"source": good, "row": 0, "page": f"see {origin.base}", "more": [good]}
    ]
    written = [*snapshot(out).values(), *snapshot(stack.settings.home / "logs").values()]
    assert not any(b"hunter2" in data for data in [*written, (done.stdout + done.stderr).encode()])


def test_a_rerun_takes_the_first_release_s_passwords_out(q, origin, out, check, as_first_release):
    url = origin.url(1).replace("://", "://ann:hunter2@")
    q.bulk(url, out, model="light").wait(30)
    pq.write_table(pa.table({"source": [url], "row": [0]}), out / "metadata/part-000000.parquet")
    as_first_release(out)
    assert q.bulk(url, out).wait(30).resumed == 1
    assert check(out, [1])["source"].to_pylist() == [origin.url(1)]
    assert len(origin.requests) == 1


@pytest.mark.parametrize(
    "text",
    ["https://a.example:8080/x@2x.png", "https://a.example?to=b:c@d", "ssh://git@a.example", "http://a.example b:c@d"],
)
def test_what_is_no_password_stays(text):
    assert passwords.from_text(text) == text
