"""How bulk runs behave: on long lists, on a slow network, beside other work, and after a kill."""

import contextlib
import subprocess
import time

import psutil
from images import peak_memory
from rig import INFERQ, row, timed


def start(rig, source, model, out):
    rig.model(model)
    command = (INFERQ, "embed", source, "-m", model, "-o", out)
    return rig.spawn(*command, env=rig.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def progress_of(rig, out):
    from inferq.concurrency import portal

    async def latest():
        return await rig.q._aio.deployment.runs.latest(10)

    while not (found := [run for run in portal.call(latest()) if run.out.rstrip("/") == out]):
        time.sleep(0.05)
    return found[0]


def long_lists(rig):
    """The command is measured until all is queued and for five seconds more, and then the run is cancelled."""
    peaks, firsts = {}, []
    for count in (100_000, 1_000_000):
        source, out, before = rig.listed(rig.urls(count)), rig.out(), rig.served()
        rig.model("light")
        started, command = time.perf_counter(), start(rig, source, "light", out)
        while rig.served() == before:
            time.sleep(0.02)
        firsts.append(time.perf_counter() - started)
        while not progress_of(rig, out).planned:
            time.sleep(0.5)
        time.sleep(5)
        peaks[count] = peak_memory(psutil.Process(command.pid)) / 1e6
        rig.q.run(progress_of(rig, out).id).cancel()
        command.wait()
        time.sleep(2)
    yield row("The command's memory at 1,000,000 rows", peaks[1_000_000], "MB", "100,000 rows", peaks[100_000], "≤ 1.2")
    yield row("From the command's start to the first download, 1,000,000 rows", firsts[-1], "s", target="< 5 s")


def slow_network(rig):
    def slow():
        urls = rig.urls(12_000, "slow/photos")
        return rig.listed(url.replace("photos", "dead") if index % 20 == 7 else url for index, url in enumerate(urls))

    rates = rig.medians(
        slow=lambda: rig.embed(slow(), "light"), quick=lambda: rig.embed(rig.listed(rig.urls(11_400)), "light")
    )
    yield row("100 ms per download and 5% dead links", rates["slow"], "images/s", "neither", rates["quick"], "≥ 0.85")


def sharing(rig):
    def p95(model):
        waits = []
        for url in rig.urls(60):
            waits.append(timed(lambda url=url: rig.q.embed(url, model).result()))
            time.sleep(0.02)
        return rig.percentile(waits, 95) * 1000

    for model, count in (("light", 60_000), ("dinov2-small", 3000)):
        rig.model(model)
        rig.q.embed(rig.urls(1)[0], model).result()
        idle, outs = p95(model), [rig.out(), rig.out()]
        commands = [start(rig, rig.listed(rig.urls(count)), model, out) for out in outs]
        while not all(each.planned and each.embedded for each in (progress_of(rig, out) for out in outs)):
            time.sleep(0.2)
        before = [progress_of(rig, out).embedded for out in outs]
        busy = p95(model)
        time.sleep(8)
        done = sorted(progress_of(rig, out).embedded - earlier for out, earlier in zip(outs, before, strict=True))
        for out, command in zip(outs, commands, strict=True):
            rig.q.run(progress_of(rig, out).id).cancel()
            command.wait()
        time.sleep(2)
        yield row(f"p95 of one `embed` during two runs, {model}", busy, "ms", "idle", idle, "≤ 3, plus a batch")
        yield row(f"Rows done by the slower of two runs, {model}", done[0], "rows", "the faster", done[1], "about 1")


def resume(rig):
    count, out, before = 20_000, rig.out(), rig.served()
    source = rig.listed(rig.urls(count))
    command = start(rig, source, "light", out)
    while progress_of(rig, out).embedded < count / 2:
        time.sleep(0.02)
    for process in (*rig.worker_processes(), command):
        with contextlib.suppress(psutil.Error):
            process.kill()
    rig.embed(source, "light", out)
    yield row(
        "Downloads repeated after a kill of command and workers at 50%",
        rig.served() - before - count,
        "rows",
        target="≤ 2,000",
    )
