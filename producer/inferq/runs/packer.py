"""Makes a shard readable for workers: local files that they may not open go into a pack."""

import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import IO
from urllib.parse import quote

from inferq.display import redact, size
from inferq.policy import Policy
from inferq.runs.input.rows import InputRow
from inferq.runs.output.parts import ShardInput, StagedRow
from inferq.runs.sharding import Shard


def pack(shard: Shard, kept: Collection[int], policy: Policy, max_bytes: int, file: IO[bytes]) -> ShardInput:
    """Fills `file` with the images that must travel, end to end. Those of the `kept` rows are not needed."""

    allowed_folder = functools.cache(lambda folder: (real := policy.allowed_file(Path(folder))) and Path(real).as_uri())

    def in_place(path: Path) -> str | None:
        """The file's URI, if workers may read it. Finding a real path is slow, so it is done once for a folder."""
        folder, name = os.path.split(path)
        if (uri := allowed_folder(folder)) and not path.is_symlink():
            return f"{uri.removesuffix('/')}/{quote(os.fsencode(name))}"
        return (real := policy.allowed_file(path)) and Path(real).as_uri()

    def task(row: int, entry: InputRow) -> StagedRow:
        source, data = entry.source, entry.data
        if row in kept or entry.is_text:
            return StagedRow(source, entry.size, entry.location)
        if entry.problem:
            return StagedRow(source, entry.size, code=entry.problem[0], message=entry.problem[1])
        if entry.location:
            return StagedRow(source, entry.size, entry.location)
        if entry.path and (uri := in_place(entry.path)):
            return StagedRow(source, entry.size, uri)
        if entry.size > max_bytes:
            cause = f"{redact(source)} has {size(entry.size)}, and the limit for an image is {size(max_bytes)}."
            return StagedRow(source, entry.size, code="too_large", message=cause)
        try:
            data = entry.path.read_bytes() if entry.path else data or b""
        except OSError as error:
            cause = f"{redact(source)} cannot be read: {error.strerror}."
            return StagedRow(source, entry.size, code="fetch_failed", message=cause)
        return StagedRow(source, entry.size, offset=file.tell(), length=file.write(data))

    file.seek(0)
    file.truncate()
    tasks = [task(row, entry) for row, entry in enumerate(shard.entries, shard.first)]
    file.flush()
    stamps = [entry.stamp for entry in shard.entries]
    return ShardInput(shard.first, tasks, shard.columns, stamps if any(stamps) else (), sorted(kept))
