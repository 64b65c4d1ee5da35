"""Works through one shard of a bulk run and writes its part, or closes the run."""

import asyncio
import contextlib
import functools

from inferq.errors import InferqError, WorkerFault
from inferq.jobstore.runs import RunState
from inferq.messages import ShardRequest, Target
from inferq.runs import temporary
from inferq.runs.output import failures, generations, part_content, part_files, parts, repeats
from inferq.runs.output.folder import UPDATE, S3Folder, Staging, check_writable, locate
from inferq.runs.output.parts import Checkpoint, Embedded, ShardInput
from inferq.runs.output.state import Effort, Failure, Marker
from inferq.runs.packs import Packs
from inferq_worker.context import Context
from inferq_worker.jobs.bulk_row import BulkRows
from inferq_worker.jobs.shard_rows import ShardRows
from inferq_worker.work.delivery import Delivery


async def run(context: Context, delivery: Delivery, request: ShardRequest) -> None:
    try:
        await _run(context, delivery, request)
    except temporary.TemporaryFileError as error:
        raise WorkerFault(f"Worker {context.name}: {error}") from None


async def _run(context: Context, delivery: Delivery, request: ShardRequest) -> None:
    staging, targets = Staging(context.layout, request.run), request.each_target(delivery.ref)
    homes = [_home(context, delivery, staging, each) for each in targets]
    if request.part is None:
        context.backlog.set_unsaved(delivery.load, 0)
        return await _close(context, request, homes, staging)
    part = request.part
    checkpoint = staging.checkpoint(part, parts.digest([request.digest, targets]))
    staged, saved = await asyncio.gather(
        context.storage.get(staging.rows(request.attempt, part)),
        context.storage.get(checkpoint),
    )
    if staged is None:
        raise _gone(part)
    shard = ShardInput.decode(staged)
    del staged  # The shard holds a copy of its cells.
    earlier = Checkpoint.decode(saved, shard, request.attempt)
    each_row = BulkRows(context, targets, shard)
    rows = ShardRows(context, delivery, request, each_row, shard, checkpoint)
    packs, size = Packs(context, request.run), shard.pack_bytes
    with await packs.receive(request.attempt, part, size) if size else contextlib.nullcontext() as pack:
        outcomes = await rows.embed(earlier, pack.fileno() if pack else -1)
    async with rows.saved_if_stopped():
        for index, (home, target) in enumerate(zip(homes, targets, strict=True)):
            results = {row: each[index] for row, each in outcomes.results.items()}
            marker = _marker(request, target, shard, results, outcomes.failures, each_row, rows.effort(target))
            files = await asyncio.to_thread(
                part_content.encode, part, shard, results, target.per_image, target.prompt is not None
            )
            in_transit = bool(request.targets) and home.where.startswith(staging.root)  # Format 1 has no journals.
            await part_files.write(home.sub(UPDATE) if target.update else home, marker, files, in_transit=in_transit)
        counts = {"embedded": marker.embedded, "failed": len(marker.failures)}
        counts |= {"truncated": marker.truncated or 0, "stale": len(marker.stale)}
        done = await context.runs.step(
            "done", request.run, request.attempt, lease=delivery.lease, part=part, counts=counts
        )
    context.backlog.set_unsaved(delivery.load, 0)
    if done:
        used = [staging.rows(request.attempt, part)]
        used += [rows.checkpoint] * bool(saved or rows.has_saved)
        await asyncio.gather(*map(context.storage.delete, used))
        if size:
            await packs.delete(request.attempt, part)
    return None


def _home(context: Context, delivery: Delivery, staging: Staging, target: Target) -> S3Folder:
    if not (target.out.startswith(staging.out_of("")) and locate(target.out) == target.out):
        check_writable(target.out, context.layout, context.settings.output_allow)
    put, check = functools.partial(delivery.put, work=delivery.part), functools.partial(delivery.check, delivery.part)
    return S3Folder(context.storage, target.out, put, check)


def _gone(part: int) -> InferqError:
    return InferqError("unavailable", f"The input of part {part} is gone from S3. Repeat the call to resume.")


async def _close(context: Context, request: ShardRequest, homes: list[S3Folder], staging: Staging) -> None:
    """Only the client sees all parts of a local output, so it writes the closing files of that."""
    state: RunState = "succeeded"
    for home in homes:
        if not home.where.startswith(staging.root):
            closed = (await generations.close(home, request.run, "succeeded")).state
            state = state if closed == "succeeded" else closed
    await context.runs.stop(request.run, request.attempt, state)


def _marker(
    request: ShardRequest,
    target: Target,
    shard: ShardInput,
    results: dict[int, Embedded],
    faults: dict[int, Failure],
    rows: BulkRows,
    effort: Effort,
) -> Marker:
    first, listed = shard.first, [failures.without_passwords(faults[row]) for row in sorted(faults)]
    failed = faults.keys() - results.keys()
    return Marker(
        part=request.part or 0,
        first=first,
        rows=len(shard.tasks),
        digest=request.digest,
        sizes=parts.files_digest(first, [task.size for task in shard.tasks], failed),
        stamps=parts.files_digest(first, shard.stamps, failed) if shard.stamps else None,
        failures=tuple(each for each in listed if each.row in failed),
        stale=tuple(each for each in listed if each.row not in failed),
        dropped=tuple(
            row for row in sorted(failed) if any(each and each.same_key for each in rows.previous(row - first))
        ),
        effort=effort,
        computed=rows.computed[target],
        truncated=sum(each.truncated for each in results.values()) or None,
        generation=target.generation,
        changed=sum(each.generation == target.generation for each in results.values()),
        contents=repeats.encode((shard.tasks[row - first].location, each.sha256) for row, each in results.items()),
    )
