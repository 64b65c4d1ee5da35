"""Picks sample rows of a run, and finds their nearest neighbours one part at a time."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferq.errors import InferqError
from inferq.runs.output import inventory, part_files
from inferq.runs.output.folder import Folder
from inferq.runs.output.state import RunFile
from inferq.tensors import Array

SAMPLES = 12
NEIGHBOURS = 5
_SEARCHED_BYTES = 1 << 30


class Match(NamedTuple):
    cosine: float
    row: int
    source: str


@dataclass(frozen=True)
class Sheet:
    """Each line is a sample, then its neighbours, nearest first. They were chosen among `searched` rows."""

    lines: list[list[Match]]
    searched: int


async def contact_sheet(folder: Folder, run: RunFile) -> Sheet:
    sizes = {part: each.embedded for part, each in (await inventory.check(folder, run)).items()}
    if not sizes:
        return Sheet([], 0)
    parts, ends = list(sizes), np.cumsum(list(sizes.values()))
    total = int(ends[-1])
    picks = np.linspace(0, total, min(SAMPLES, total), endpoint=False).astype(int)
    samples: list[Match] = []
    queries: list[Array] = []
    for at in sorted(set(np.searchsorted(ends, picks, side="right"))):
        vectors, found = await _unit_vectors(folder, parts[at])
        for index in picks[(picks < ends[at]) & (picks >= ends[at] - len(found))] - ends[at]:
            samples.append(found[index])
            queries.append(vectors[index].copy())
    nearest: list[list[Match]] = [[] for _ in samples]
    searched = 0
    for part in parts[:: math.ceil(total * queries[0].nbytes / _SEARCHED_BYTES)]:
        vectors, found = await _unit_vectors(folder, part)
        searched += len(found)
        for sample, cosines, best in zip(samples, np.stack(queries) @ vectors.T, nearest, strict=True):
            close = [found[at]._replace(cosine=float(cosines[at])) for at in np.argsort(-cosines)[: NEIGHBOURS + 1]]
            best[:] = heapq.nlargest(NEIGHBOURS, [*best, *(each for each in close if each.row != sample.row)])
    return Sheet([[sample, *best] for sample, best in zip(samples, nearest, strict=True)], searched)


async def _unit_vectors(folder: Folder, part: int) -> tuple[Array, list[Match]]:
    if (found := await part_files.read(folder, part)) is None:
        raise InferqError("conflict", "The run changed while its report was being made. Repeat the command.")
    arrays, metadata = found
    if len({each.shape for each in arrays}) > 1:
        raise InferqError("bad_input", "The embeddings of this run differ in shape, so they have no neighbours.")
    vectors = np.nan_to_num(np.asarray(arrays).reshape(len(arrays), -1))
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    rows = zip(metadata["row"].to_pylist(), metadata["source"].to_pylist(), strict=True)
    return vectors, [Match(1.0, row, source) for row, source in rows]
