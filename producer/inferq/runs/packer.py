"""Makes a shard readable for workers: local files that they may not open go into a pack."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

from inferq.display import over_the_image_limit, redact
from inferq.policy import Policy
from inferq.runs.input.rows import InputRow
from inferq.runs.output.parts import Previous, ShardInput, StagedRow
from inferq.runs.sharding import Shard


def content(entry: InputRow) -> bytes:
    """Of a row that has no location."""
    if entry.path is None:
        return entry.data or b""
    with entry.path.open("rb") as file:
        if entry.offset is None:
            return file.read()
        return os.pread(file.fileno(), entry.size, entry.offset)


def pack(
    shard: Shard, previous: Sequence[Sequence[Previous | None]], policy: Policy, max_bytes: int, file: IO[bytes]
) -> ShardInput:
    """Fills `file` with the images that must travel, end to end. `previous` has a list for each output."""

    allowed_folder = functools.cache(lambda folder: (real := policy.allowed_file(Path(folder))) and Path(real).as_uri())

    def in_place(path: Path) -> str | None:
        """The file's URI, if workers may read it. Finding a real path is slow, so it is done once for a folder."""
        folder, name = os.path.split(path)
        if (uri := allowed_folder(folder)) and not path.is_symlink():
            return f"{uri.removesuffix('/')}/{quote(os.fsencode(name))}"
        return (real := policy.allowed_file(path)) and Path(real).as_uri()

    def task(entry: InputRow, *before: Previous | None) -> StagedRow:
        source = entry.source
        if entry.problem:
            return StagedRow(source, entry.size, code=entry.problem[0], message=entry.problem[1])
        if entry.location or entry.is_text or all(each and each.is_current for each in before):
            return StagedRow(source, entry.size, entry.location)
        if entry.path and (uri := in_place(entry.path)):
            span = () if entry.offset is None else (entry.offset, entry.size)
            return StagedRow(source, entry.size, uri, *span)
        if entry.size > max_bytes:
            cause = over_the_image_limit(redact(source), max_bytes)
            return StagedRow(source, entry.size, code="too_large", message=cause)
        try:
            data = content(entry)
        except OSError as error:
            cause = f"{redact(source)} cannot be read: {error.strerror}."
            return StagedRow(source, entry.size, code="fetch_failed", message=cause)
        return StagedRow(source, entry.size, offset=file.tell(), length=file.write(data))

    tasks = list(map(task, shard.entries, *previous, strict=False))
    stamps, boxes = [entry.stamp for entry in shard.entries], [entry.box for entry in shard.entries]
    return ShardInput(
        shard.first,
        tasks,
        shard.columns,
        stamps if any(stamps) else (),
        () if shard.entries[0].key is None else [entry.key or "" for entry in shard.entries],
        boxes if any(boxes) else (),
        previous if any(map(any, previous)) else (),
    )
