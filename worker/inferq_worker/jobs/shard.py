"""Works through one shard of a bulk run and writes its part, or closes the run."""

import asyncio
import contextlib
import functools
import tempfile
from contextlib import AbstractContextManager
from typing import IO

from inferq.errors import InferqError, WorkerFault
from inferq.messages import ShardRequest
from inferq.runs import temporary
from inferq.runs.output import failures, part_files, parts, summary
from inferq.runs.output.folder import S3Folder, Staging, check_writable
from inferq.runs.output.parts import Checkpoint, ShardInput
from inferq.runs.output.state import Marker
from inferq_worker.context import Context
from inferq_worker.jobs.shard_rows import ShardRows
from inferq_worker.work.delivery import Delivery


async def run(context: Context, delivery: Delivery, request: ShardRequest) -> None:
    try:
        await _run(context, delivery, request)
    except temporary.TemporaryFileError as error:
        raise WorkerFault(f"Worker {context.name}: {error}") from None


async def _run(context: Context, delivery: Delivery, request: ShardRequest) -> None:
    staging = Staging(context.layout, request.run)
    if request.out != staging.out:
        check_writable(request.out, context.layout, context.settings.output_allow)
    out = S3Folder(context.storage, request.out, functools.partial(delivery.put, work=delivery.part))
    if request.part is None:
        context.backlog.set_unsaved(delivery.load, 0)
        return await _close(context, request, out, staging)
    part = request.part
    staged, saved = await asyncio.gather(
        context.storage.get(staging.rows(request.attempt, part)),
        context.storage.get(staging.checkpoint(part, request.digest)),
    )
    if staged is None:
        raise _gone(part)
    shard = ShardInput.decode(staged)
    del staged  # The shard holds a copy of its cells.
    earlier = Checkpoint.decode(saved, shard, request.attempt)
    if not earlier.vectors.keys() >= set(shard.kept):
        raise _gone(part)
    rows = ShardRows(context, delivery, request, shard, staging.checkpoint(part, request.digest))
    with await _download(context, staging.pack(request.attempt, part), shard) as pack:
        outcomes = await rows.embed(earlier, pack.fileno() if pack else -1)
    async with rows.saved_if_stopped():
        marker = await _write(out, request, part, shard, outcomes, rows)
        counts = {"embedded": marker.embedded, "failed": len(marker.failures), "truncated": marker.truncated or 0}
        done = await context.runs.step("done", request.run, request.attempt, lease=delivery.lease, part=part, **counts)
    context.backlog.set_unsaved(delivery.load, 0)
    if done:
        used = [staging.rows(request.attempt, part)]
        used += [staging.pack(request.attempt, part)] * bool(shard.pack_bytes)
        used += [rows.checkpoint] * bool(saved or rows.has_saved)
        await asyncio.gather(*map(context.storage.delete, used))
    return None


def _gone(part: int) -> InferqError:
    return InferqError("unavailable", f"The input of part {part} is gone from S3. Repeat the call to resume.")


async def _download(context: Context, uri: str, shard: ShardInput) -> AbstractContextManager[IO[bytes] | None]:
    """The shard's pack, if it has one."""
    if not shard.pack_bytes:
        return contextlib.nullcontext()
    with temporary.writing("A pack of images"), contextlib.ExitStack() as unless_whole:
        pack = unless_whole.enter_context(tempfile.TemporaryFile())
        await context.storage.download(uri, pack)
        if pack.tell() != shard.pack_bytes:
            raise InferqError("unavailable", f"The pack {uri} is cut short. Repeat the call to resume.")
        unless_whole.pop_all()
    return pack


async def _close(context: Context, request: ShardRequest, out: S3Folder, staging: Staging) -> None:
    if request.out == staging.out:
        # Only the client sees all parts of a local output, so it writes the closing files.
        await context.runs.stop(request.run, request.attempt, "succeeded")
        return
    state = (await summary.close(out, "succeeded")).state
    await context.runs.stop(request.run, request.attempt, state)


async def _write(
    out: S3Folder, request: ShardRequest, part: int, shard: ShardInput, outcomes: Checkpoint, rows: ShardRows
) -> Marker:
    failed = outcomes.failures
    marker = Marker(
        part=part,
        first=shard.first,
        rows=len(shard.tasks),
        digest=request.digest,
        sizes=parts.files_digest(shard.first, [task.size for task in shard.tasks], failed),
        stamps=parts.files_digest(shard.first, shard.stamps, failed) if shard.stamps else None,
        failures=tuple(failures.without_passwords(failed[row]) for row in sorted(failed)),
        effort=rows.effort(),
        truncated=await rows.count_truncated(outcomes) or None,
    )
    files = await asyncio.to_thread(part_files.encode, part, shard, outcomes.vectors, request.per_image)
    await part_files.write(out, marker, files)
    return marker
