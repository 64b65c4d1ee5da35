"""Works through one shard of a bulk run and writes its part, or closes the run."""

import asyncio
import contextlib
import functools
import tempfile

from inferq.errors import InferqError
from inferq.messages import ShardRequest
from inferq.runs import parts, summary
from inferq.runs.folder import S3Folder, Staging, check_writable, marker_file, metadata_file
from inferq.runs.parts import Checkpoint, ShardInput
from inferq.runs.state import Effort, Marker
from inferq_worker.context import Context
from inferq_worker.delivery import Delivery
from inferq_worker.shard_rows import ShardRows


async def run(context: Context, delivery: Delivery, request: ShardRequest) -> None:
    staging = Staging(context.layout, request.run)
    if request.out != staging.out:
        check_writable(request.out, context.layout, context.settings.output_allow)
    out = S3Folder(context.storage, request.out, functools.partial(delivery.put, work=delivery.part))
    if request.part is None:
        delivery.opened()
        return await _close(context, request, out, staging)
    part = request.part
    staged, saved = await asyncio.gather(
        context.storage.get(staging.rows(request.attempt, part)),
        context.storage.get(staging.checkpoint(part, request.digest)),
    )
    if staged is None:
        raise InferqError("unavailable", f"The input of part {part} is gone from S3. Repeat the call to resume.")
    shard = ShardInput.decode(staged)
    with context.backlog.shard(delivery) as load, contextlib.ExitStack() as files:
        rows = ShardRows(context, delivery, request, shard, load, staging.checkpoint(part, request.digest))
        pack = files.enter_context(tempfile.TemporaryFile()) if shard.needs_pack else None
        if pack:
            await context.storage.download(staging.pack(request.attempt, part), pack)
        outcomes = await rows.embed(Checkpoint.decode(saved, shard, request.attempt), pack.fileno() if pack else -1)
        async with rows.saved_if_stopped():
            marker = await _write(out, request, part, shard, outcomes, rows.effort())
            counts = {"embedded": marker.embedded, "failed": len(marker.failures)}
            done = await context.runs.step(
                "done", request.run, request.attempt, lease=delivery.lease, part=part, **counts
            )
    if done:
        used = [staging.rows(request.attempt, part)]
        used += [staging.pack(request.attempt, part)] * shard.needs_pack
        used += [rows.checkpoint] * bool(saved or rows.has_saved)
        await asyncio.gather(*map(context.storage.delete, used))
    return None


async def _close(context: Context, request: ShardRequest, out: S3Folder, staging: Staging) -> None:
    if request.out == staging.out:
        # Only the client sees all parts of a local output, so it writes the closing files.
        await context.runs.stop(request.run, request.attempt, "succeeded")
        return
    state = (await summary.close(out, "succeeded")).state
    await context.runs.stop(request.run, request.attempt, state)


async def _write(
    out: S3Folder, request: ShardRequest, part: int, shard: ShardInput, outcomes: Checkpoint, effort: Effort
) -> Marker:
    """The marker comes last: a part with none is unfinished, whatever else is there."""
    if outcomes.vectors:
        arrays, metadata = await asyncio.to_thread(parts.encode_part, part, shard, outcomes.vectors, request.per_image)
        await asyncio.gather(*(out.put(name, data) for name, data in arrays.items()))
        await out.put(metadata_file(part), metadata)
    marker = Marker(
        part=part,
        first=shard.first,
        rows=len(shard.tasks),
        digest=request.digest,
        sizes=parts.sizes_digest(shard.first, [task.size for task in shard.tasks], outcomes.failures),
        failures=tuple(outcomes.failures[row] for row in sorted(outcomes.failures)),
        effort=effort,
    )
    await out.put(marker_file(part), marker.model_dump_json().encode())
    return marker
