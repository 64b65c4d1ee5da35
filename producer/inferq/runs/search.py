"""Finds the rows of a run that are nearest to a picture or to words, exactly, one part at a time."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobs import AsyncJob
from inferq.locations import is_data_uri, is_url
from inferq.runs.input import keys
from inferq.runs.input.rows import python_values
from inferq.runs.output import inventory, part_content, part_files
from inferq.runs.output.folder import Folder
from inferq.runs.output.generations import Replaced, Snapshot
from inferq.runs.output.state import RunFile
from inferq.runs.resume import Resolve
from inferq.specs import ModelSpec
from inferq.submission.images import Image
from inferq.tensors import Array

log = logging.getLogger(__name__)
_READERS = 4
_TITLES = ("title", "name", "caption", "txt", "description", "text")
Place = tuple[float, int, int]
"""A row's cosine, its part, and its place in that."""


@dataclass(frozen=True)
class Match:
    """`columns` has the row's metadata."""

    cosine: float
    key: str
    source: str
    row: int
    columns: dict[str, Any]

    @property
    def title(self) -> str:
        """From the column that most likely says what the row is, if there is one."""
        cells = {name.casefold(): each for name, each in self.columns.items() if each and isinstance(each, str)}
        names = [*(name for name in _TITLES if name in cells), *(name for name in cells if name.endswith(_TITLES[:3]))]
        return printable(cells[names[0]], 80) if names else ""


class Embedder(Protocol):
    """A client."""

    async def embed(self, image: Image, model: str, *, output: str | None, store: bool) -> AsyncJob[Array]: ...
    async def embed_text(self, text: str, model: str, *, prompt: str | None, store: bool) -> AsyncJob[Array]: ...


async def search(q: Embedder, home: Folder, query: Image, k: int, prompt: str | None, resolve: Resolve) -> list[Match]:
    if not isinstance(k, int) or k < 1:
        raise InferqError("bad_input", f"k is a count of rows, from 1; given: {k!r}.")
    run = (await Snapshot.open(home)).run
    if run.shape is None or min(run.shape) < 1:
        raise InferqError("bad_input", f"The run in {printable(home.where, 300)} has no embeddings of one shape.")
    if run.state != "succeeded":
        log.warning("The run in %s is unfinished, so only its finished parts are searched.", printable(home.where, 300))
    spec = await resolve(run.ref)
    if spec.fingerprint != run.fingerprint:
        raise InferqError("conflict", f"The run was made by another {run.ref}, with other weights or preprocessing.")
    vector = await _embed(q, spec, run, query, prompt)
    while True:
        try:
            snapshot = await Snapshot.open(home)
            (found,) = await snapshot.read(functools.partial(nearest, run=snapshot.run, queries=vector[None], k=k))
            return found
        except Replaced:
            continue


async def _embed(q: Embedder, spec: ModelSpec, run: RunFile, query: Image, prompt: str | None) -> Array:
    if not isinstance(query, str) or ((is_url(query) or is_data_uri(query)) and spec.image):
        job = await q.embed(query, spec.ref, output=run.output if run.prompt is None else None, store=False)
    elif spec.text or spec.tower:
        text = spec.text_half().text
        own = "query" if text and run.prompt is not None and "query" in text.prompts else None
        job = await q.embed_text(query, spec.ref, prompt=own if prompt is None else prompt, store=False)
    else:
        raise InferqError(
            "bad_input",
            f"{spec.ref} takes pictures, and {printable(query, 80)!r} is neither a URL nor a file. "
            "To search by words, make the run with a model for both, such as SigLIP.",
        )
    vector = await job.result()
    if vector.shape != run.shape:
        raise InferqError(
            "bad_input", f"The run holds the output {run.output}, which that query cannot be compared with."
        )
    return vector


async def nearest(
    folder: Folder, run: RunFile, queries: Array, k: int, parts: Sequence[int] | None = None
) -> list[list[Match]]:
    """For each query, by cosine and nearest first. Of equal rows the earlier comes first."""
    units = queries.reshape(len(queries), -1)
    units = units / np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1e-30)
    best = [_Best(k) for _ in units]
    # The markers of a finished run only repeat what its files say, and take as long to read.
    is_plain = run.state == "succeeded" and not run.per_image and parts is None
    if parts is None:
        parts = sorted(await inventory.filled(folder) if is_plain else await inventory.readable(folder, run))
    waiting, searched = iter(parts), 0

    async def take_parts() -> None:
        nonlocal searched
        for part in waiting:
            if is_plain:
                vectors = await part_files.read_vectors(folder, part)
            elif found := await part_files.read(folder, part):
                vectors = part_content.stacked(found[0])
            else:
                continue
            vectors = vectors.reshape(len(vectors), -1)
            searched += len(vectors)
            lengths = np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-30)
            for each, cosines in zip(best, units @ vectors.T / lengths, strict=True):
                each.offer(part, cosines)

    await asyncio.gather(*(take_parts() for _ in range(_READERS)))
    if is_plain and searched != run.counts.embedded:
        raise part_files.incomplete(folder, f"it has {searched:,} of its {run.counts.embedded:,} rows")
    return await matches(folder, run, [each.chosen() for each in best])


class _Best:
    """The highest cosines so far."""

    def __init__(self, count: int) -> None:
        self._count, self._least = count, -np.inf
        self._found: list[Place] = []

    def offer(self, part: int, cosines: Array) -> None:
        self._found += [(float(cosines[at]), part, int(at)) for at in np.flatnonzero(cosines >= self._least)]
        if len(self._found) > 2 * self._count:
            self._least = self.chosen()[-1][0]

    def chosen(self) -> list[Place]:
        self._found = sorted(self._found, key=lambda each: (-each[0], *each[1:]))[: self._count]
        return self._found


async def matches(folder: Folder, run: RunFile, chosen: list[list[Place]]) -> list[list[Match]]:
    places: dict[int, list[int]] = {}
    for _, part, at in (each for line in chosen for each in line):
        places.setdefault(part, []).append(at)
    rows: dict[tuple[int, int], tuple[str, dict[str, Any]]] = {}
    for part, wanted in places.items():
        if (metadata := await part_files.read_metadata(folder, part)) is None or max(wanted) >= len(metadata):
            raise part_files.incomplete(folder, f"the metadata of part {part} is missing or damaged")
        chosen_rows = metadata.take(wanted)
        columns = {name: python_values(chosen_rows[name]) for name in metadata.column_names}
        named = keys.of_rows(chosen_rows, run.key_column or keys.SOURCE, len(wanted))
        for index, (at, key) in enumerate(zip(wanted, named, strict=True)):
            rows[part, at] = key, {name: each[index] for name, each in columns.items()}

    def match(cosine: float, part: int, at: int) -> Match:
        key, row = rows[part, at]
        return Match(min(cosine, 1.0), key, row["source"], row["row"], row)

    return [[match(*each) for each in line] for line in chosen]
