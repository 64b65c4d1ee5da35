"""Sums up a run from its markers, and writes its closing files."""

import asyncio
import csv
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from inferq.jobstore.runs import RunState
from inferq.runs.folder import EMBEDDINGS, FAILURES, METADATA, Folder
from inferq.runs.state import Cause, Effort, Failure, Marker, RunFile, Stages, markers, read_run, write_run
from inferq.text import printable, redact

_CAUSES_SHOWN = 10
_CAUSES_COUNTED = 2000
_PART_FILE = re.compile(r"part-(\d+)\.(npy|parquet)")
_ADDRESS = re.compile(r"(?:[a-z0-9]+://|(?<!\S)/)\S*[^\s.,:;)]", re.IGNORECASE)
_NUMBER = re.compile(r"\b(?![1-5]\d\d\b)\d[\d,.x×]*")


class Tally:
    def __init__(self) -> None:
        self.embedded = 0
        self.failed = 0
        self.filled_parts: set[int] = set()
        self._efforts: list[Effort] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], Failure] = {}

    def add(self, marker: Marker) -> None:
        self.embedded += marker.embedded
        self.failed += len(marker.failures)
        self._efforts.append(marker.effort)
        if marker.embedded:
            self.filled_parts.add(marker.part)
        for failure in marker.failures:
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
            counts=run.counts.but(embedded=self.embedded, failed=self.failed),
            causes=tuple(
                Cause(code=each.code, message=each.message, count=count, example=redact(each.source))
                for each, count in common
            ),
            stages=stages(self._efforts),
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
    tally = Tally()
    async for marker in markers(folder):
        tally.add(marker)
    return tally.applied_to(run)


async def close(folder: Folder, state: RunState) -> RunFile:
    """Writes failures.csv, then run.json. A run that lacks any row is `interrupted` rather than `succeeded`."""
    run, tally = await read_run(folder), Tally()
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as file:
        file.write("source,row,code,message\r\n")
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)

        def add(marker: Marker) -> None:
            tally.add(marker)
            writer.writerows((inert(each.source), each.row, each.code, inert(each.message)) for each in marker.failures)

        async for marker in markers(folder):
            await asyncio.to_thread(add, marker) if marker.failures else add(marker)
        file.flush()
        await folder.upload(FAILURES, Path(file.name))
    if state == "succeeded" and tally.embedded + tally.failed != run.counts.rows:
        state = "interrupted"
    if state == "succeeded":
        await _remove_strays(folder, tally.filled_parts)
    run = tally.applied_to(run).but(state=state)
    await write_run(folder, run)
    return run


async def _remove_strays(folder: Folder, filled_parts: set[int]) -> None:
    """A killed worker may have left files of a part in which every row then failed. Other tools would read them."""
    for subfolder in (EMBEDDINGS, METADATA):
        for name in await folder.names(subfolder):
            if (found := _PART_FILE.fullmatch(name)) and int(found[1]) not in filled_parts:
                await folder.delete(f"{subfolder}/{name}")


def inert(text: str) -> str:
    """A cell that a spreadsheet shows as text, and that keeps to one line."""
    text = printable(text, 30_000)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
