"""A finished part stays readable until its replacement is whole."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import inferq
from inferq.runs.output import part_content, part_files, summary
from inferq.runs.output.folder import open_folder
from inferq.runs.output.load import own_storage
from inferq.runs.output.parts import Embedded, ShardInput, StagedRow
from inferq.runs.output.state import Counts, Failure, Marker, RunFile, write_run
from tests.runs.test_parts import effort
from tests.runs.test_sources import write_tar
from tests.support.pictures import picture
from tests.support.processes import until
from tests.support.stacks import bucket_keys, redis_of, s3_of


def loaded(out):
    vectors, table = inferq.load_run(out)
    return dict(zip(table["row"].to_pylist(), vectors.tolist(), strict=True))


def lose_staging(stack):
    for key in bucket_keys(stack, "staging/"):
        s3_of(stack).delete_object(Bucket="inferq", Key=key)


class Killed(Exception):
    pass


class Dying:
    """A folder whose writer is killed after so many changes."""

    def __init__(self, folder, changes):
        self._folder, self._left, self._turn = folder, changes, asyncio.Lock()

    def __getattr__(self, name):
        async def change(*arguments):
            async with self._turn:
                self._left -= 1
                if self._left < 0:
                    raise Killed
                await getattr(self._folder, name)(*arguments)

        return change if name in ("put", "delete", "upload", "copy", "delete_folder") else getattr(self._folder, name)


@pytest.mark.parametrize(("in_s3", "per_image"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.slow
def test_a_writer_killed_between_any_two_writes_leaves_one_whole_version(tmp_path, s3_out, in_s3, per_image):
    shard = ShardInput(0, [StagedRow(f"{row}.png", 0) for row in range(3)], None)
    old, new, newer = {1: [1.0], 2: [2.0]}, {0: [10.0], 1: [11.0]}, {0: [20.0], 1: [21.0], 2: [22.0]}
    run = RunFile(
        id="x",
        model="m",
        version=1,
        fingerprint="",
        output=None,
        shape=(1,),
        sources="",
        per_image=per_image,
        first_part_rows=3,
        max_part_rows=3,
        created=0,
        counts=Counts(rows=3),
    )

    async def write(folder, vectors):
        failures = [Failure("", row, "timeout", "") for row in range(3) if row not in vectors]
        marker = Marker(part=0, first=0, rows=3, digest="d", sizes="", failures=failures, effort=effort())
        arrays = {row: Embedded((1,), np.float32(each).tobytes(), 1) for row, each in vectors.items()}
        await part_files.write(folder, marker, part_content.encode(0, shard, arrays, per_image))

    with contextlib.closing(own_storage()) as storage:
        for changes in itertools.count():
            out = f"{s3_out}/{changes}/" if in_s3 else str(tmp_path / str(changes))
            folder = open_folder(out, lambda: storage)
            asyncio.run(write_run(folder, run))
            asyncio.run(write(folder, old))
            try:
                asyncio.run(write(Dying(folder, changes), new))
                break
            except Killed:
                left = loaded(out)
            assert left == (old if changes < 2 else new)
            with pytest.raises(Killed):
                asyncio.run(write(Dying(folder, 1), newer))
            assert loaded(out) == left
            asyncio.run(summary.close(folder, "succeeded"))
            assert loaded(out) == left
            assert asyncio.run(folder.names(".parts")) == ["000000.json"]
            assert len(asyncio.run(folder.names("embeddings"))) == (2 if per_image else 1)
    assert changes > 4


@pytest.mark.parametrize(("in_s3", "options"), [(False, ["--per-image"]), (True, [])])
@pytest.mark.slow
def test_ctrl_c_in_a_retry_loses_no_row(
    fragile, fragile_cli, origin, listed, out, check, monkeypatch, tmp_path, in_s3, options
):
    for name, value in fragile.variables.items():
        monkeypatch.setenv(name, value)
    out = f"s3://inferq/runs/{tmp_path.name}" if in_s3 else out
    urls = [f"{origin.base}/{row}.png" for row in range(100)]
    origin.routes.update({f"/{row}.png": picture(row) for row in range(100) if row % 10})
    call = "embed", listed(urls), "-o", out, "-m", "light", *options
    fragile_cli(*call, status=3)
    before = loaded(out)

    origin.routes = {f"/{row}.png": lambda _: origin.closing.wait() for row in range(0, 100, 10)}
    origin.requests.clear()
    retry = fragile_cli.start(*call, "--retry-failed", stderr=subprocess.DEVNULL)
    until(lambda: len(origin.requests) == 10)
    assert loaded(out) == before
    retry.send_signal(signal.SIGINT)
    retry.wait(20)
    redis_of(fragile).flushall()
    lose_staging(fragile)
    assert loaded(out) == before

    origin.routes = {f"/{row}.png": picture(row) for row in range(0, 100, 10)}
    fragile_cli(*call, "--retry-failed")
    check(out, range(100))


KILL_BEFORE_METADATA = """
import os, sys
sys.addaudithook(lambda event, args: event == "os.rename" and str(args[1]).endswith(".parquet") and os._exit(9))
"""


@pytest.mark.slow
def test_a_command_killed_between_embeddings_and_metadata(q, cli, stack, origin, tmp_path, out, check):
    urls = [f"{origin.base}/late.png", origin.add("/brief.png", picture(1))]
    q.bulk(urls, out, model="light").wait(30)
    origin.routes = {"/late.png": picture(0)}
    (tmp_path / "sitecustomize.py").write_text(KILL_BEFORE_METADATA)
    cli("embed", *urls, "-o", out, "--retry-failed", env={"PYTHONPATH": str(tmp_path)}, status=9)
    lose_staging(stack)
    assert list(loaded(out)) == [0, 1]
    origin.routes.clear()
    q.bulk(urls, out, retry_failed=True).wait(30)
    shutil.rmtree(out / ".parts")
    check(out, [0, 1])
    assert not list(out.rglob(".writing-*"))


def test_a_retry_goes_on_when_redis_loses_it(fragile, origin, out, check):
    urls = [origin.url(0), f"{origin.base}/late.png"]
    with inferq.Client(fragile.settings) as q:
        q.bulk(urls, out, model="light").wait(30)
        origin.add("/late.png", lambda _: origin.closing.wait())
        run = q.bulk(urls, out, retry_failed=True)
        until(lambda: origin.requests.count("/late.png") == 2)
        redis_of(fragile).flushall()
        origin.add("/late.png", picture(1))
        assert run.wait(30).failed == 0
    check(out, [0, 1])


def bitmap(seed):
    """All have the same size."""
    return picture(seed, kind="BMP")


@pytest.mark.parametrize("kind", ["files", "tar", "prefix", "first release"])
def test_files_replaced_by_others_of_their_size_are_embedded_again(
    fragile, origin, tmp_path, out, check, as_first_release, kind
):
    folder = tmp_path / "in"
    folder.mkdir()

    def store(*seeds):
        files = {f"{row}.bmp": bitmap(seed) for row, seed in enumerate(seeds)}
        if kind == "tar":
            return write_tar(folder / "x.tar", files)
        for name, data in files.items():
            if kind == "prefix":
                s3_of(fragile).put_object(Bucket="inferq", Key=f"pictures/.replaced/{name}", Body=data)
            (folder / name).write_bytes(data)
            os.utime(folder / name, (1e9, 1e9))
        return "s3://inferq/pictures/.replaced" if kind == "prefix" else folder

    with inferq.Client(fragile.settings) as q:
        sources = [store(1, 2), origin.url(9)]
        q.bulk(sources, out, model="light").wait(30)
        if kind == "first release":
            as_first_release(out)
        assert q.bulk(sources, out).wait(30).resumed == 3
        for _ in ("replaced", "written again with the same bytes"):
            store(1, 3)
            q.bulk(sources, out).wait(30)
            check(out, [1, 3, 9])
    assert len(origin.requests) == 1
    assert json.loads((out / "run.json").read_text())["counts"]["embedded"] == 3
    for key in bucket_keys(fragile, "pictures/.replaced/"):
        s3_of(fragile).delete_object(Bucket="inferq", Key=key)


def test_a_checkpoint_keeps_no_vector_of_a_replaced_file(q, origin, tmp_path, out, check):
    (tmp_path / "a.bmp").write_bytes(bitmap(1))
    sources = [tmp_path / "a.bmp", origin.url(5)]
    origin.open.clear()
    run = q.bulk(sources, out, model="light")
    until(lambda: run.progress().saved == 1)
    run.cancel()
    (tmp_path / "a.bmp").write_bytes(bitmap(2))
    origin.open.set()
    q.bulk(sources, out).wait(30)
    check(out, [2, 5])
