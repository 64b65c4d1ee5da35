"""Picks sample rows of a run, and finds their nearest neighbours."""

import math
from dataclasses import dataclass

import numpy as np

from inferq.errors import InferqError
from inferq.runs import search
from inferq.runs.output import inventory, part_content, part_files
from inferq.runs.output.folder import Folder
from inferq.runs.output.state import RunFile
from inferq.runs.search import Match
from inferq.tensors import Array

SAMPLES = 12
NEIGHBOURS = 5
_SEARCHED_BYTES = 1 << 30


@dataclass(frozen=True)
class Sheet:
    """Each line is a sample, then its neighbours, nearest first. They were chosen among `searched` rows."""

    lines: list[list[Match]]
    searched: int


async def contact_sheet(folder: Folder, run: RunFile) -> Sheet:
    sizes = {part: each.embedded for part, each in (await inventory.check(folder, run)).items()}
    if not sizes or run.shape == (0,):
        return Sheet([], 0)
    parts, ends = list(sizes), np.cumsum(list(sizes.values()))
    total = int(ends[-1])
    places: list[search.Place] = []
    queries: list[Array] = []
    for pick in np.linspace(0, total, min(SAMPLES, total), endpoint=False).astype(int):
        at = np.searchsorted(ends, pick, side="right")
        if (found := await part_files.read(folder, parts[at])) is None:
            raise InferqError("conflict", "The run changed while its report was being made. Repeat the command.")
        places.append((1.0, parts[at], index := int(pick - ends[at]) + len(found[1])))
        queries.append(found[0][index].copy())
    searched = parts[:: math.ceil(total * queries[0].nbytes / _SEARCHED_BYTES)]
    (samples,) = await search.matches(folder, run, [places])
    nearest = await search.nearest(folder, run, part_content.stacked(queries), NEIGHBOURS + 1, searched)
    lines = [
        [sample, *(each for each in line if each.row != sample.row)][: NEIGHBOURS + 1]
        for sample, line in zip(samples, nearest, strict=True)
    ]
    return Sheet(lines, sum(sizes[part] for part in searched))
