"""Updates beside first runs, two models beside one, and search beside NumPy."""

import asyncio
import itertools
import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from rig import INFERQ, row, timed

from inferq import load_run
from inferq.runs.output import part_content, part_files
from inferq.runs.output.folder import LocalFolder
from inferq.runs.output.parts import Embedded, ShardInput, StagedRow
from inferq.runs.output.state import Counts, read_run, write_run

PART = 500


def manifest(rig, numbers, changed=0.0):
    """A shop's export. With `changed`, it is in another order, and that share of its rows has a new picture."""
    path, chance = rig.folder / f"products-{time.monotonic_ns()}.csv", np.random.default_rng(0)
    with path.open("w") as file:
        file.write("sku,title,image\n")
        for some in np.array_split(chance.permutation(numbers) if changed else numbers, 100):
            pictures = some + 15_000_000 * (chance.random(len(some)) < changed)
            file.writelines(f"{n},Product {n},{rig.origin}/photos/{p}\n" for n, p in zip(some, pictures, strict=True))
    return path


def fresh_numbers(rig, count):
    return np.arange(count) + int(rig.urls(1)[0].rpartition("/")[2])


def command(rig, *arguments):
    """Its seconds, from start to exit, its peak megabytes and its summary."""
    rig.model("light")
    started, peak = time.perf_counter(), 0
    with (log := rig.folder / "command.log").open("w") as errors:
        process = psutil.Popen(
            [INFERQ, "embed", *arguments, "--json"], env=rig.env, stdout=subprocess.PIPE, stderr=errors
        )
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
        time.sleep(0.1)
    assert process.returncode == 0, log.read_text()[-2000:]
    return time.perf_counter() - started, peak / 1000, json.load(process.stdout)


def update(rig):
    numbers, out = fresh_numbers(rig, rig.update_rows), rig.out(local=True)
    first, _, _ = command(rig, manifest(rig, numbers), "-m", "light", "-o", out, "--key", "sku")
    today, copy = manifest(rig, numbers, 0.02), shutil.copytree(out, rig.out(local=True))
    for place, options, target in ((out, ["--trust-urls"], "≤ 0.1"), (copy, [], "≤ 0.33")):
        seconds, _, run = command(rig, today, "-o", place, "--update", *options)
        assert 0.01 < run["changes"]["computed"] / len(numbers) < 0.03, run
        how = "`--trust-urls`" if options else "conditional requests"
        yield row(f"Update of {len(numbers):,} rows with {how}", seconds, "s", "the first run", first, target)
        shutil.rmtree(place)


def written(rig, numbers):
    """A finished run of these rows with random vectors, written directly since a real one would take hours."""
    out = rig.out(local=True)
    command(rig, manifest(rig, numbers[:1]), "-m", "light", "-o", out, "--key", "sku")
    folder, chance = LocalFolder(out), np.random.default_rng(0)
    run, (marker, _) = asyncio.run(read_run(folder)), asyncio.run(part_files.read_files(folder, 0))
    for part, first in enumerate(range(0, len(numbers), PART)):
        some = numbers[first : first + PART].tolist()
        columns = pa.table({"sku": list(map(str, some)), "title": [f"Product {n}" for n in some]})
        shard = ShardInput(first, [StagedRow(f"{rig.origin}/photos/{n}", 0) for n in some], columns)
        vectors = chance.random((len(some), 384), np.float32) - np.float32(0.5)
        results = {
            at: Embedded((384,), each.tobytes(), 1, chance.bytes(32).hex()) for at, each in enumerate(vectors, first)
        }
        files = part_content.encode(part, shard, results, per_image=False)
        own = marker.but(part=part, first=first, rows=len(some), stored_bytes=sum(map(len, files.values())))
        for name, data in (files | {f".parts/{part:06}.json": own.model_dump_json().encode()}).items():
            Path(out, name).write_bytes(data)
    asyncio.run(write_run(folder, run.but(counts=Counts(rows=len(numbers), embedded=len(numbers)))))
    return out


def update_scale(rig):
    def measured(count):
        out = written(rig, numbers := fresh_numbers(rig, count))
        seconds, peak, _ = command(rig, today := manifest(rig, numbers, 0.02), "-o", out, "--update", "--trust-urls")
        shutil.rmtree(out), today.unlink()
        return seconds / count * 1e6, peak

    small, large = rig.update_rows, 10 * rig.update_rows
    (micros, peak), beside = measured(small), f"{small:,} rows"
    yield row(f"The command's memory in an update of {small:,} rows", peak, "MB", target="< 500 MB")
    more_micros, more_peak = measured(large)
    yield row(f"Time per row in an update of {large:,} rows", more_micros, "µs", beside, micros, "≤ 1.5")
    yield row("The command's memory then", more_peak, "MB", beside, peak, "≤ 1.5")


def two_models(rig):
    rig.q.models.upload("light-too", rig.model("light").parents[1]).result()
    served = [rig.served()]
    for models in (("-m", "light"), ("-m", "light", "-m", "light-too")):
        command(rig, rig.listed(rig.urls(2000)), *models, "-o", rig.out(local=True))
        served.append(rig.served())
    one, two = (after - before for before, after in itertools.pairwise(served))
    yield row("Downloads for 2,000 rows and two models", two, "downloads", "one model", one, "1")


def search(rig):
    out, photo = written(rig, fresh_numbers(rig, rig.update_rows)), rig.folder / "photos/0000.jpg"
    vectors, query = load_run(out)[0], rig.q.embed(photo, "light").result()

    def plain():
        cosines = vectors @ query / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        best = np.argpartition(-cosines, 10)[:10]
        return best[np.argsort(-cosines[best])].tolist()

    def reading():
        for path in Path(out, "embeddings").iterdir():
            np.load(path)

    assert [each.row for each in rig.q.search(out, photo)] == plain()
    arguments = [INFERQ, "search", out, photo]
    seconds = rig.medians(
        ours=lambda: timed(lambda: rig.q.search(out, photo)),
        command=lambda: timed(lambda: subprocess.run(arguments, env=rig.env, check=True, capture_output=True)),
        plain=lambda: timed(plain),
        reading=lambda: timed(reading),
    )
    theirs = seconds["plain"] + seconds["reading"]
    yield row(
        f"`q.search` in {len(vectors):,} vectors", seconds["ours"], "s", "NumPy, with reading the files", theirs, "≤ 2"
    )
    yield row("`inferq search`, with its start", seconds["command"], "s")
    shutil.rmtree(out)
