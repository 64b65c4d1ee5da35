"""Finds out which parts an output holds whole, with or without its hidden files."""

import asyncio
import bisect
import logging
from collections import Counter
from collections.abc import Mapping

from inferq.display import printable
from inferq.runs.output import part_content, part_files
from inferq.runs.output.folder import EMBEDDINGS, MARKERS, METADATA, Folder, LocalFolder, metadata_file, part_of, row_of
from inferq.runs.output.part_files import Incomplete, incomplete
from inferq.runs.output.state import Effort, Failure, Finished, Marker, RunFile, read_finished

log = logging.getLogger(__name__)

_NO_EFFORT = Effort(
    worker="", started=0, finished=0, cores=0, decode_threads=0, model_threads=0, rows=0, fetch=0, decode=0, model=0
)


async def finished(folder: Folder, run: RunFile) -> dict[int, Finished]:
    marked = await read_finished(folder)
    return marked | {marker.part: Finished.of(marker) for marker in await rebuild_markers(folder, run, marked)}


async def readable(folder: Folder, run: RunFile) -> dict[int, Finished]:
    """The parts that have embeddings, in order. Raises if the output has lost any that it had."""
    marked = await read_finished(folder)
    rebuilt = await rebuild_markers(folder, run, marked)
    found = marked | {marker.part: Finished.of(marker) for marker in rebuilt}
    embedded, counts = sum(each.embedded for each in found.values()), run.counts
    if embedded < counts.embedded and sum(each.rows for each in found.values()) < counts.embedded + counts.failed:
        lost = f"files in {METADATA}/" if run.state == "succeeded" else f"markers in {MARKERS}/"
        raise incomplete(folder, f"{lost} are missing or cut short, leaving {embedded:,} of {counts.embedded:,} rows")
    # A local output has its lock there from the start.
    if not found and isinstance(folder, LocalFolder) and not await folder.names(MARKERS) and await filled(folder):
        raise incomplete(folder, f"it is unfinished, and its markers in {MARKERS}/ are missing")
    if marked and rebuilt:
        log.warning(
            "The marker of part %d is missing from %s/%s. The command that made the run restores it.",
            rebuilt[0].part,
            printable(folder.where.rstrip("/"), 300),
            MARKERS,
        )
    return {part: found[part] for part in sorted(found) if found[part].embedded}


async def filled(folder: Folder) -> set[int]:
    return {part for name in await folder.names(METADATA) if (part := part_of(f"{METADATA}/{name}")) is not None}


async def rebuild_markers(folder: Folder, run: RunFile, marked: Mapping[int, Finished]) -> list[Marker]:
    """Markers for the parts of a finished run that have lost theirs. They have no digest, and no causes of failure.

    The unmarked files of an unfinished run are of no use, since they may come from two writers.
    """
    if run.state != "succeeded" or sum(each.rows for each in marked.values()) == run.counts.rows:
        return []
    ends = {-1: 0} | {part: each.first + each.rows for part, each in marked.items()}
    rebuilt = []
    for part in sorted(await filled(folder) - marked.keys()):
        metadata = await asyncio.to_thread(part_content.parse_metadata, await folder.get(metadata_file(part)))
        if metadata is None:
            continue
        embedded = set(metadata["row"].to_pylist())
        # Failed rows between two parts may have belonged to either.
        first = ends.get(part - 1, min(embedded))
        ends[part] = marked[part + 1].first if part + 1 in marked else max(embedded) + 1
        rows, cause = range(first, ends[part]), "The row failed, and the record of the cause is lost."
        failures = tuple(Failure("", row, "unavailable", cause) for row in rows if row not in embedded)
        rebuilt.append(
            Marker(part=part, first=first, rows=len(rows), digest="", sizes="", failures=failures, effort=_NO_EFFORT)
        )
    return rebuilt


async def damaged(folder: Folder, finished: Mapping[int, Finished]) -> dict[int, Incomplete]:
    """The parts with a file that is missing or cut. Only those whose size is not the recorded one are read."""
    if not finished:
        return {}
    numbers = sorted(finished)
    firsts = [finished[part].first for part in numbers]
    stored: Counter[int | None] = Counter()
    for subfolder in (EMBEDDINGS, METADATA):
        async for name, size in folder.sizes(subfolder):
            row = row_of(name)
            stored[part_of(name) if row is None else numbers[bisect.bisect(firsts, row) - 1]] += size
    found = {}
    for part in numbers:
        if finished[part].embedded and stored[part] != finished[part].stored_bytes:
            try:
                await part_files.read(folder, part)
            except Incomplete as error:
                found[part] = error
    return found


async def check(folder: Folder, run: RunFile) -> dict[int, Finished]:
    """Like `readable`, and raises as well if a file of those parts is missing or cut."""
    found = await readable(folder, run)
    for error in (await damaged(folder, found)).values():
        raise error
    return found
