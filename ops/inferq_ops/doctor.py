"""Checks a deployment and this machine, and gives a remedy for each fault."""

import asyncio
import io
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Literal

import numpy as np
from PIL import Image

from inferq.aio import AsyncClient
from inferq.display import size
from inferq.errors import InferqError
from inferq.host.limits import has_bf16
from inferq.storage.failures import Superseded
from inferq.storage.s3 import ABSENT
from inferq.tensors import DTYPES
from inferq_worker.host import gpus

_SKEW_SECONDS = 60
_JOB_SECONDS = 120


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "note", "failed"]
    detail: str
    remedy: str | None = None


def _judged(check: str, good: object, detail: str, remedy: str) -> Finding:
    return Finding(check, "ok", detail) if good else Finding(check, "failed", detail, remedy)


async def _redis(q: AsyncClient) -> AsyncIterator[Finding]:
    redis = q.deployment.redis
    info = await redis.do("INFO")
    version, used, limit = str(info["redis_version"]), info["used_memory"], info.get("maxmemory", 0)
    yield _judged("Redis version", int(version.split(".")[0]) >= 7, version, "Use Redis 7 or later, or Valkey.")
    await q.deployment.leases.wake("doctor")  # The first script checks the user's rights.
    policy = info.get("maxmemory_policy")
    yield _judged(
        "Redis eviction", policy == "noeviction", f"maxmemory-policy {policy}", "Set maxmemory-policy noeviction."
    )
    persistent = info.get("aof_enabled")
    replicas = sum(isinstance(each, dict) and each.get("state") == "online" for each in info.values())
    if replicas and not persistent:
        detail = f"no append-only file, but {replicas} replica(s), for one of which each submit waits"
        remedy = "Keep automatic failover on. Jobs are lost only if the primary and its replicas all go at once."
        yield Finding("Redis persistence", "note", detail, remedy)
    else:
        remedy = (
            "Set appendonly yes. On a managed Redis that has no such setting, add a replica with automatic failover."
        )
        yield _judged("Redis persistence", persistent, f"appendonly {'yes' if persistent else 'no'}", remedy)
    try:
        fsync = (await redis.do("CONFIG GET", "appendfsync"))["appendfsync"]
    except InferqError:  # Hosted services often forbid CONFIG.
        fsync = "unknown"
    if persistent and fsync != "always":
        detail = f"appendfsync is {fsync}, so a crash of Redis can lose the last jobs that it accepted"
        yield Finding("Redis fsync", "note", detail, "Set appendfsync always.")
    if not limit:
        yield Finding("Redis memory", "note", f"{size(used)} used, with no limit", "Set maxmemory, to get queue_full.")
    else:
        remedy = "Run `inferq jobs purge`, raise maxmemory, add workers, or lower INFERQ_RECORD_SECONDS."
        yield _judged(
            "Redis memory", used < q.settings.max_redis_share * limit, f"{size(used)} of {size(limit)}", remedy
        )
    yield _clock("Redis", await q.deployment.jobs.stamp() / 1e6)


def _clock(name: str, theirs: float) -> Finding:
    skew = abs(theirs - time.time())
    return _judged(f"{name} clock", skew < _SKEW_SECONDS, f"{skew:.0f} s from this machine's", "Set both by NTP.")


async def _s3(q: AsyncClient) -> AsyncIterator[Finding]:
    storage = q.deployment.storage
    yield _clock("S3", await storage.check_bucket())
    folder = q.deployment.layout.staging(f"doctor-{os.urandom(8).hex()}")
    await storage.put(folder + "probe", b"first")
    try:
        whole = await storage.get(folder + "probe") == b"first" and await storage.children(folder) == ["probe"]
        stored = await storage.head(folder + "probe")
        accepted = []
        # The right ETag goes first, since that shows how this store wants one to be written.
        for expect in (stored.etag if stored else '"1"', ABSENT, '"0"'):
            try:
                await storage.put(folder + "probe", b"second", expect=expect)
                accepted.append(True)
            except Superseded:
                accepted.append(False)
    finally:
        await storage.delete(folder + "probe")
    detail = f"write, read, list and delete in {q.settings.bucket}"
    yield _judged("S3 permissions", whole, detail, "The store did not give back what was written. Use another.")
    remedy = "Use a store that honours If-Match and If-None-Match, on which overwriting a key depends."
    detail = "ignored" if any(accepted[1:]) else "honoured" if accepted[0] else "refused, even with the right ETag"
    yield _judged("S3 conditional writes", detail == "honoured", detail, remedy)


async def _runtime(_: AsyncClient) -> AsyncIterator[Finding]:
    names = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    wheels = {name: names[name] for name in ("onnxruntime", "onnxruntime-gpu") if name in names}
    detail = " and ".join(f"{name} {version}" for name, version in wheels.items()) or "not installed"
    remedy = "Exactly one is needed, as they overwrite each other. Uninstall both, then install inferq again."
    yield _judged("ONNX Runtime", len(wheels) == 1, detail, remedy)
    found, driver = gpus.visible(), gpus.driver()
    if not found or not driver:
        yield Finding("GPU", "note", "none here, so this machine's workers use the CPU")
        if has_bf16() and find_spec("openvino"):
            yield Finding("bf16", "ok", "OpenVINO runs models whose precision is auto")
        elif has_bf16():
            detail = "this CPU has it, which about doubles the speed of models whose precision is auto"
            yield Finding("bf16", "note", detail, "Install inferq[openvino].")
        return
    for problem in filter(None, (gpu.problem for gpu in found)):
        yield Finding("GPU", "failed", problem, "Check it with nvidia-smi. Workers go on with the other GPUs.")
    models = ", ".join(f"{gpu.index}: {gpu.name}" for gpu in found)
    yield Finding("GPU", "ok", f"{models}; driver {driver.version}, for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}")
    from inferq_models.runtime.backend import Device

    device = Device("cuda", driver_cuda=driver.cuda)
    device.backend.check(device)
    yield Finding("CUDA", "ok", "a model ran on the GPU")
    # In a process of its own, since one that has opened a decoder may crash as it exits.
    command = [sys.executable, "-P", "-m", "inferq_models.runtime.gpu_decode.check"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    if done.returncode or done.stdout.strip():
        cause = done.stdout.strip() or f"The check ended with status {done.returncode}. Set INFERQ_GPU_DECODE=0."
        yield Finding("GPU decoding", "note", cause)
    else:
        yield Finding("GPU decoding", "ok", "drawn JPEGs gave the same pixels as on the CPU")


async def _job(q: AsyncClient) -> AsyncIterator[Finding]:
    """Runs the quickest stored model, an image model if there is one."""
    workers = await q.workers()
    pools = {pool for worker in workers for pool in worker.pools}
    if not q.settings.pool:
        ill = [each for each in workers if each.health not in ("ok", "stopping")]
        states = (f"; {each.name} is {each.health}" + (f": {each.problem}" if each.problem else "") for each in ill)
        detail = f"{len(workers)} running{''.join(states)}"
        yield _judged("Workers", workers and not ill, detail, "Start one with `inferq worker`, or read their logs.")
        if not workers:
            return
        for note in sorted({note for each in workers for note in each.notes}):
            yield Finding("Workers", "note", note)
    served = [spec for spec in await q.models.list() if q.settings.pool or spec.pool in pools]
    usable = [
        spec for spec in served if spec.image or (spec.platform == "onnx" and all(each.shape for each in spec.inputs))
    ]
    if not usable:
        yield Finding("A real job", "note", "there is no model yet", "Run `inferq embed` once, or `inferq models add`.")
        return
    spec = min(usable, key=lambda each: (not each.image, each.trial_seconds))
    started = time.monotonic()
    if spec.image and spec.embedding:
        picture = io.BytesIO()
        Image.radial_gradient("L").save(picture, "PNG")
        output = spec.embedding.output or next(iter(spec.embedding.shapes))
        job = q.job((await q.embed(picture.getvalue(), spec.ref, output=output, reuse=False)).id)
    else:
        ones = {
            each.name: np.full(
                [abs(n) for n in each.shape or ()], "a" if each.datatype == "BYTES" else 1, DTYPES[each.datatype]
            )
            for each in spec.inputs
        }
        job = q.job((await q.infer(spec.ref, ones)).id)
    try:
        await job.result(_JOB_SECONDS)
    finally:
        await job.cancel()
    device = (await job.status()).device
    await job.forget()
    yield Finding("A real job", "ok", f"{spec.ref} on {device}, in {time.monotonic() - started:.2f} s")


_CHECKS: dict[str, tuple[Callable[[AsyncClient], AsyncIterator[Finding]], str]] = {
    "Redis": (_redis, "Check INFERQ_REDIS_URL, that Redis runs, and its user's rights."),
    "S3": (_s3, "Check INFERQ_S3_ENDPOINT, INFERQ_BUCKET and the AWS_ credentials, and the bucket's policy."),
    "CUDA": (_runtime, "Mend that, or run workers with --cpu."),
    "A real job": (_job, "Look at `inferq status` and the workers' logs."),
}


async def examine(q: AsyncClient) -> AsyncIterator[Finding]:
    unreachable = False
    for name, (check, remedy) in _CHECKS.items():
        if check is _job and unreachable:
            yield Finding(name, "note", "not tried, since it needs both Redis and S3")
            continue
        try:
            async for finding in check(q):
                yield finding
        except InferqError as error:
            unreachable = unreachable or check in (_redis, _s3)
            yield Finding(name, "failed", error.message, remedy)
