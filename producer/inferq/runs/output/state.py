"""A run's lasting state, which lies with its output: run.json, and one marker for each finished part."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, Self

from pydantic import field_serializer

from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore.runs import RunState
from inferq.runs.output.folder import MARKERS, RUN_FILE, Folder, marker_file
from inferq.specs import Frozen, check_format

FORMAT = 2


class Failure(NamedTuple):
    source: str
    row: int
    code: str
    message: str
    key: str | None = None
    """None if the key is the source."""


class Effort(Frozen):
    """What one worker spent on a part. The stages' seconds are summed over the `rows` that it computed."""

    worker: str
    started: float
    finished: float
    cores: int
    decode_threads: int
    model_threads: int
    rows: int
    fetch: float
    decode: float
    model: float
    precisions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Marker(Frozen):
    """Says that a part is finished. `digest` covers its rows, and `sizes` and `stamps` the files that were embedded.

    `stored_bytes` is the size of its own files together. They are in `journal` for as long as that exists.
    """

    part: int
    first: int
    rows: int
    digest: str
    sizes: str
    failures: tuple[Failure, ...]
    effort: Effort
    stamps: str | None = None
    stored_bytes: int | None = None
    journal: str | None = None
    truncated: int | None = None
    generation: int = 1
    changed: int = 0
    """Its rows that were added or changed in this generation."""
    computed: int = 0
    stale: tuple[Failure, ...] = ()
    """The rows that failed in passing, and kept the vector that they had."""
    dropped: tuple[int, ...] = ()
    """The failed rows that had a vector before."""
    contents: str | None = None
    """See `repeats`."""

    @field_serializer("failures")
    def _as_in_format_1(self, failures: tuple[Failure, ...]) -> list[tuple[object, ...]]:
        """Unless they have keys, since a client of that format may be waiting for this part."""
        return [each[:4] if each.key is None else tuple(each) for each in failures]

    @property
    def embedded(self) -> int:
        return self.rows - len(self.failures)


class Finished(NamedTuple):
    """The little of a marker that planning needs, since a run may have tens of thousands."""

    first: int
    rows: int
    digest: str
    sizes: str
    failed: tuple[int, ...]
    stamps: str | None = None
    stored_bytes: int | None = None
    written: float = 0
    truncated: int = 0
    stale: int = 0

    @classmethod
    def of(cls, marker: Marker) -> Self:
        failed, written = tuple(each.row for each in marker.failures), marker.effort.finished
        files = marker.stamps, marker.stored_bytes
        return cls(
            marker.first,
            marker.rows,
            marker.digest,
            marker.sizes,
            failed,
            *files,
            written,
            marker.truncated or 0,
            len(marker.stale),
        )

    @property
    def embedded(self) -> int:
        return self.rows - len(self.failed)


class Counts(Frozen):
    """`rows` is unknown until the input has been read to its end. `skipped` files are not rows. `truncated` texts were
    embedded up to the model's limit.
    """

    rows: int | None = None
    embedded: int = 0
    failed: int = 0
    skipped: int = 0
    truncated: int = 0


class Cause(Frozen):
    code: str
    message: str
    count: int
    example: str


class Stages(Frozen):
    """Over the `seconds` in which any part was in work: how busy the stages were, and their mean seconds per row."""

    seconds: float
    rows: int
    workers: int
    model_busy: float
    decode_busy: float
    decode_cores_busy: float
    fetch_seconds: float
    decode_seconds: float
    model_seconds: float


class Update(Frozen):
    """It replaces the state that was created at `of`. That had so many `keys`, of which the input lacks the `absent`.

    Some of those may only have `moved` to a new key.
    """

    of: float
    trust_urls: bool
    allow_shrink: bool
    keys: int = 0
    absent: int = 0
    moved: int = 0


class ChangeCounts(Frozen):
    """What a generation brought: rows that were added or `changed`, and keys that were `removed`."""

    changed: int
    computed: int
    removed: int
    stale: int


class Repeat(Frozen):
    """A picture that `count` URLs led to."""

    sha256: str
    count: int
    example: str


class RunFile(Frozen):
    """run.json. `counts` and all after it are brought up to date when an attempt ends.

    The columns of JSON Lines and tars are found chunk by chunk, so a run keeps the `chunk_bytes` that it began with.
    """

    format: int = FORMAT
    id: str
    state: RunState = "running"
    generation: int = 0
    """That of the last finished state."""
    model: str
    version: int
    fingerprint: str
    output: str | None
    per_image: bool
    prompt: str | None = None
    """What went before each text. None in a run of images."""
    top_k: int | None = None
    detect: float | None = None
    shape: tuple[int, ...] | None
    column: str | None = None
    text_column: str | None = None
    key: str | None = None
    """As the caller named it. In the metadata it is `key_column`."""
    key_column: str | None = None
    box_column: str | None = None
    update: Update | None = None
    sources: str
    manifest_folders: tuple[str, ...] = ()
    input_digest: str | None = None
    first_part_rows: int
    max_part_rows: int
    chunk_bytes: int | None = None
    created: float
    counts: Counts = Counts()
    causes: tuple[Cause, ...] = ()
    stages: Stages | None = None
    precisions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Why workers were slower than they might have been."""
    changes: ChangeCounts | None = None
    repeats: tuple[Repeat, ...] = ()

    @property
    def mirrored_as(self) -> str:
        """The folder of its parts in staging, on their way to a local output."""
        return "" if self.format == 1 else f"{self.model}-{self.version}/"

    @property
    def ref(self) -> str:
        return f"{self.model}:{self.version}"

    @property
    def noun(self) -> str:
        return "image" if self.prompt is None else "text"


async def find_run(folder: Folder) -> RunFile | None:
    data = await folder.get(RUN_FILE)
    if data is None:
        return None
    shown = printable(folder.where, 300)
    try:
        check_format(json.loads(data)["format"], f"The run in {shown}", FORMAT)
        run = RunFile.model_validate_json(data)
        return run.but(generation=1) if run.state == "succeeded" and not run.generation else run
    except ValueError, KeyError, TypeError:
        raise InferqError("conflict", f"The {RUN_FILE} in {shown} is damaged, or is not inferq's.") from None


async def read_run(folder: Folder) -> RunFile:
    if run := await find_run(folder):
        return run
    raise InferqError("bad_input", f"There is no run in {printable(folder.where, 300)}: it has no {RUN_FILE}.")


async def write_run(folder: Folder, run: RunFile) -> None:
    await folder.put(RUN_FILE, run.model_dump_json(indent=2).encode() + b"\n")


async def finished_parts(folder: Folder) -> list[int]:
    stems = (name.removesuffix(".json") for name in await folder.names(MARKERS))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


async def find_marker(folder: Folder, part: int) -> Marker | None:
    """One that is damaged counts as missing."""
    data = await folder.get(marker_file(part))
    try:
        return Marker.model_validate_json(data or b"")
    except ValueError:
        return None


async def write_marker(folder: Folder, marker: Marker) -> None:
    await folder.put(marker_file(marker.part), marker.model_dump_json(exclude_none=True).encode())


async def markers(folder: Folder, parts: Iterable[int] | None = None) -> AsyncIterator[Marker]:
    """The markers of these parts, or of all, in order."""
    numbers = list(await finished_parts(folder) if parts is None else parts)
    for start in range(0, len(numbers), 32):
        for marker in await asyncio.gather(*(find_marker(folder, part) for part in numbers[start : start + 32])):
            if marker:
                yield marker


async def read_finished(folder: Folder) -> dict[int, Finished]:
    return {marker.part: Finished.of(marker) async for marker in markers(folder)}
