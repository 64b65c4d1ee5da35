"""Runs with little memory, and with no room on the disk."""

import contextlib
import json
import resource
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inferq
from tests.runs.test_sources import write_tar
from tests.support.pictures import picture
from tests.support.processes import file_limit, until, workers_of

ROWS, CELL = 1200, 100_000
PLAN = """
import re, sys
from pathlib import Path
from inferq.runs.sharding import Sharder
from inferq.runs.output.state import RunFile
from tests.runs.reading import sources

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

import pyarrow as pa, pyarrow.parquet
pa.array([""])
before, run = peak(), RunFile.model_construct(first_part_rows=256, max_part_rows=500)
shards = Sharder(sources(sys.argv[1]).chunks(), run, {})
print(max(shard.columns.nbytes for shard in iter(shards.next, None)), shards.rows, peak() - before)
"""


def write_long_cells(path):
    rows = [(f"https://shop.example/{row}.jpg", f"{row % 3}" * CELL) for row in range(3)] * (ROWS // 3)
    if path.suffix == ".tar":
        members = ({f"{row}.jpg": b"x", f"{row}.txt": text.encode()} for row, (_, text) in enumerate(rows))
        write_tar(path, {name: data for each in members for name, data in each.items()})
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(list(zip(*rows, strict=True)), names=["url", "text"]), path)
    else:
        with path.open("w") as file:
            for url, text in rows:
                print(f"{url},{text}" if path.suffix == ".csv" else json.dumps({"url": url, "text": text}), file=file)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".tar"])
def test_long_cells_are_not_all_in_memory_at_once(tmp_path, request, suffix):
    path = tmp_path / f"long{suffix}"
    write_long_cells(path)
    printed = subprocess.check_output([sys.executable, "-c", PLAN, path], cwd=request.config.rootpath)
    path.unlink()
    largest, rows, growth = map(int, printed.split())
    assert rows == ROWS
    assert largest < 5 << 20
    assert growth < ROWS * CELL


@pytest.mark.parametrize("what", ["A pack of images", "A copy of the piped manifest", "failures.csv", "The folder"])
def test_a_full_disk_is_named_and_the_same_command_resumes(cli, origin, tmp_path, out, check, what):
    (tmp_path / "temp").mkdir()
    (tmp_path / "a.bmp").write_bytes(picture(1, kind="BMP"))
    lines, seeds = {
        "A pack of images": (["a.bmp"], [1]),
        "A copy of the piped manifest": ([origin.url(1) + "?" + "x" * 3000] * 2, [1, 1]),
        "failures.csv": ([origin.url(1), *["x"] * 150], [1, *[None] * 150]),
        "The folder": ([origin.url(1)] * 60, [1] * 60),
    }[what]
    text = "\n".join(lines)
    (tmp_path / "list.txt").write_text(text)
    call = "embed", "-" if "piped" in what else "list.txt", "-o", out, "-m", "light"
    options = {"cwd": tmp_path, "input": text, "env": {"TMPDIR": str(tmp_path / "temp")}}

    said = cli(*call, **options, prefix=file_limit(8000 if what == "failures.csv" else 4000), status=1).stderr
    assert what in said
    assert str(out if what == "The folder" else tmp_path / "temp") in said
    assert "Make room there" in said
    assert not (out / "run.json").exists() or json.loads((out / "run.json").read_text())["state"] != "succeeded"
    assert not list((tmp_path / "temp").iterdir())

    cli(*call, **options, status=3 if None in seeds else 0)
    check(out, seeds)
    assert not list(out.rglob(".writing-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="changes another process's limit")
def test_a_worker_with_no_room_for_a_pack_fails_no_row(fragile, tmp_path, out):
    (tmp_path / "a.bmp").write_bytes(picture(1, (1000, 1000), "BMP"))
    home = fragile.settings.home
    (worker,) = until(lambda: workers_of(home))
    usual = worker.rlimit(resource.RLIMIT_FSIZE)
    with inferq.Client(fragile.settings, home=tmp_path / "elsewhere") as q:
        worker.rlimit(resource.RLIMIT_FSIZE, (2 << 20, usual[1]))
        try:
            with contextlib.suppress(inferq.JobFailed):
                q.bulk(tmp_path / "a.bmp", out, model="light")
            until(lambda: "A pack of images cannot be written in /" in (home / "logs/worker.log").read_text())
        finally:
            worker.rlimit(resource.RLIMIT_FSIZE, usual)
        assert q.bulk(tmp_path / "a.bmp", out, model="light").wait(30).embedded == 1
