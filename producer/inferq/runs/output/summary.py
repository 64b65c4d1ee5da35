"""Sums up a run from its markers, and writes its closing files."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence

from inferq.display import redact
from inferq.jobstore.runs import RunState
from inferq.runs.output import failures, part_files, removed
from inferq.runs.output.folder import EMBEDDINGS, METADATA, STALE_FILE, Folder, part_of, row_of
from inferq.runs.output.repeats import Repeats
from inferq.runs.output.state import (
    Cause,
    ChangeCounts,
    Effort,
    Failure,
    Marker,
    RunFile,
    Stages,
    markers,
    read_run,
    write_run,
)

_CAUSES_SHOWN, _NOTES_SHOWN = 10, 5
_CAUSES_COUNTED = 2000
_ADDRESS = re.compile(r"(?:[a-z0-9]+://|(?<!\S)/)\S*[^\s.,:;)]", re.IGNORECASE)
_NUMBER = re.compile(r"\b(?![1-5]\d\d\b)\d[\d,.x×]*")


class Tally:
    """The changes are those of the parts that were written in `generation`."""

    def __init__(self, generation: int = 1) -> None:
        self.generation, self.has_new_parts = generation, False
        self.changed = self.computed = self.stale = 0
        self.dropped: list[str] = []
        self.stale_parts: list[int] = []
        self.repeats = Repeats()
        self.embedded = self.truncated = 0
        self.failed_rows: set[int] = set()
        self.filled_parts: set[int] = set()
        self._efforts: list[Effort] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], Failure] = {}

    def add(self, marker: Marker) -> None:
        self.embedded += marker.embedded
        self.truncated += marker.truncated or 0
        self.failed_rows.update(each.row for each in marker.failures)
        self.repeats.add(marker)
        if marker.stale:
            self.stale += len(marker.stale)
            self.stale_parts.append(marker.part)
        if marker.generation == self.generation:
            self.has_new_parts, dropped = True, set(marker.dropped)
            self.changed += marker.changed
            self.computed += marker.computed
            self.dropped += [failures.key_of(each) for each in marker.failures if each.row in dropped]
        if marker.effort.worker:
            self._efforts.append(marker.effort)
        if marker.embedded:
            self.filled_parts.add(marker.part)
        for failure in map(failures.without_passwords, marker.failures):
            # Failures have one cause if their messages differ only in addresses, and in numbers other than a status.
            message = _ADDRESS.sub("", failure.message.replace(redact(failure.source), ""))
            key = failure.code, " ".join(_NUMBER.sub("", message).split())
            if key not in self._counts and len(self._counts) >= _CAUSES_COUNTED:
                key = failure.code, ""
            self._counts[key] += 1
            self._examples.setdefault(key, failure)

    def applied_to(self, run: RunFile) -> RunFile:
        common = [(self._examples[key], count) for key, count in self._counts.most_common(_CAUSES_SHOWN)]
        return run.but(
            counts=run.counts.but(embedded=self.embedded, failed=len(self.failed_rows), truncated=self.truncated),
            causes=tuple(
                Cause(code=each.code, message=each.message, count=count, example=redact(each.source))
                for each, count in common
            ),
            stages=stages(self._efforts),
            precisions=tuple(sorted({name for each in self._efforts for name in each.precisions})),
            notes=tuple(sorted({note for each in self._efforts for note in each.notes}))[:_NOTES_SHOWN],
        )


def stages(efforts: Sequence[Effort]) -> Stages | None:
    rows = sum(each.rows for each in efforts)
    if not rows:
        return None
    by_worker = defaultdict(list)
    for each in efforts:
        by_worker[each.worker].append(each)
    spans = [(own[0], _covered(own)) for own in by_worker.values()]
    fetch, decode, model = (sum(getattr(each, stage) for each in efforts) for stage in ("fetch", "decode", "model"))

    def share(seconds: float, lanes: str) -> float:
        return min(1.0, seconds / max(1e-9, sum(getattr(worker, lanes) * span for worker, span in spans)))

    return Stages(
        seconds=_covered(efforts),
        rows=rows,
        workers=len(by_worker),
        model_busy=share(model, "model_threads"),
        decode_busy=share(decode, "decode_threads"),
        decode_cores_busy=share(decode, "cores"),
        fetch_seconds=fetch / rows,
        decode_seconds=decode / rows,
        model_seconds=model / rows,
    )


def _covered(efforts: Iterable[Effort]) -> float:
    """The seconds in which at least one of these was under way."""
    total = reached = 0.0
    for started, finished in sorted((each.started, each.finished) for each in efforts):
        total += max(0.0, finished - max(started, reached))
        reached = max(reached, finished)
    return total


async def summarise(folder: Folder) -> RunFile:
    """The run with its figures as they stand now."""
    run = await read_run(folder)
    if run.state == "succeeded":
        return run
    tally = Tally(run.generation + 1)
    async for marker in markers(folder):
        tally.add(marker)
    return tally.applied_to(run)


async def close(folder: Folder, state: RunState) -> RunFile:
    """Writes failures.csv, then run.json. A run that lacks any row is `interrupted` rather than `succeeded`."""
    run = await read_run(folder)
    tally = Tally(run.generation + 1)

    async def counted() -> AsyncIterator[Sequence[Failure]]:
        async for marker in markers(folder):
            await asyncio.to_thread(tally.add, marker) if marker.failures else tally.add(marker)
            yield marker.failures

    await failures.write(folder, counted())
    if state == "succeeded" and tally.embedded + len(tally.failed_rows) != run.counts.rows:
        state = "interrupted"
    await part_files.apply_journals(folder, discard_unused=state == "succeeded")
    if state == "succeeded":
        await _remove_strays(folder, tally, run.per_image)
        run = await _next_generation(folder, run, tally) if tally.has_new_parts else run
    run = tally.applied_to(run).but(state=state)
    await write_run(folder, run)
    return run


async def _next_generation(folder: Folder, run: RunFile, tally: Tally) -> RunFile:
    update, gone = run.update, len(tally.dropped)
    if update and not update.allow_shrink:
        removed.check_shrink(gone + update.absent - update.moved, update.keys)
    await removed.write(folder, tally.generation, "failed", tally.dropped)
    if tally.stale:
        await failures.write(folder, (each.stale async for each in markers(folder, tally.stale_parts)), STALE_FILE)
    elif run.changes and run.changes.stale:
        await folder.delete(STALE_FILE)
    gone += update.absent if update else 0
    return run.but(
        generation=tally.generation,
        update=None,
        changes=ChangeCounts(changed=tally.changed, computed=tally.computed, removed=gone, stale=tally.stale),
        repeats=await tally.repeats.commonest(folder, tally.embedded),
    )


async def _remove_strays(folder: Folder, tally: Tally, per_image: bool) -> None:
    """Removes what was written for rows that have failed since, which other tools would read.

    Every row must have its marker by now, or the files of a part that had only lost its marker would go too.
    """
    for subfolder in (EMBEDDINGS, METADATA):
        for name in map(f"{subfolder}/".__add__, await folder.names(subfolder)):
            part = part_of(name)
            if (part is not None and part not in tally.filled_parts) or (
                per_image and row_of(name) in tally.failed_rows
            ):
                await folder.delete(name)
