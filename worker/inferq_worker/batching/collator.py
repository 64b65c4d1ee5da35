"""Joins the inputs of several items into one batch, and divides its outputs among them."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from inferq.tensors import Tensors


class Collator:
    """Stacks tensors of equal shape along their first axis. An input kind that pads its inputs has its own."""

    def key(self, inputs: Tensors) -> Hashable:
        """Only items with equal keys share a batch."""
        return tuple([(name, array.shape[1:]) for name, array in inputs.items()])

    def most_rows(self, inputs: Tensors) -> int | None:
        """For a batch of such items. By default the batcher goes by how long batches have taken."""
        return None

    def join(self, batch: Sequence[Tensors]) -> Tensors:
        return (
            batch[0] if len(batch) == 1 else {name: np.concatenate([each[name] for each in batch]) for name in batch[0]}
        )

    def split(self, outputs: Tensors, rows: Sequence[int]) -> list[Tensors]:
        edges = itertools.pairwise(itertools.accumulate(rows, initial=0))
        return [{name: array[start:end] for name, array in outputs.items()} for start, end in edges]


STACKING = Collator()
