"""Texts as inputs: each is tokenised, and shares a batch with others of about its length."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.submission.texts import prompt_for
from inferq.tensors import Array, Tensors, sigmoid
from inferq_models.text.tokens import IDS, MASK, Tokens
from inferq_worker.batching.batcher import Batcher, BatchPolicy
from inferq_worker.batching.collator import Collator
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.inputs.kind import InputKind
from inferq_worker.serving.base import LoadedModel
from inferq_worker.serving.model_cache import ModelCache
from inferq_worker.work.backlog import Lane
from inferq_worker.work.item import Item

_INLINE_CHARACTERS = 2000  # which take less time to tokenise than to hand to a thread
_CALLS_PER_THREAD = 3


class TextInput(NamedTuple):
    """With a `query`, the texts are documents to score against it. A run's prompt is `literal`, and no name."""

    texts: Sequence[str]
    prompt: str | None = None
    query: str | None = None
    literal: bool = False


@dataclass(frozen=True)
class _ByLength(Collator):
    """A batch has about `tokens` tokens. Lengths are rounded up to a multiple of `step`, or of a sixteenth or so."""

    tokens: int
    step: int

    def length(self, count: int, masked: bool) -> int:
        """A model that has no mask cannot tell padding from text."""
        step = max(self.step, 1 << max(count.bit_length() - 5, 0)) if masked else 1
        return count + -count % step

    def key(self, inputs: Tensors) -> Hashable:
        return self.length(inputs[IDS].shape[1], MASK in inputs)

    def most_rows(self, inputs: Tensors) -> int:
        return max(self.tokens // inputs[IDS].shape[1], 1)

    def join(self, batch: Sequence[Tensors]) -> Tensors:
        if len(batch) == 1:
            return batch[0]
        shape = sum(len(each[IDS]) for each in batch), max(each[IDS].shape[1] for each in batch)
        joined, top = {name: np.zeros(shape, array.dtype) for name, array in batch[0].items()}, 0
        for each in batch:
            rows, length = each[IDS].shape
            for name, array in each.items():
                joined[name][top : top + rows, :length] = array
            top += rows
        return joined


# On a CPU padding costs as much as text, and a batch only has to be worth one pass over the weights.
_ON_CPU, _ON_ACCELERATOR = _ByLength(512, 4), _ByLength(16_384, 32)
_LONE_ON_CPU = _ByLength(512, 16)  # Few jobs wait at a time, so their texts seldom have one length.


def _encode(model: LoadedModel, value: TextInput) -> list[Tokens]:
    assert model.tokeniser
    if value.query is not None:
        return model.tokeniser.pairs(value.query, value.texts)
    return model.tokeniser.texts(
        value.texts, (value.prompt or "") if value.literal else prompt_for(model.spec, value.prompt)
    )


class Texts(InputKind[Sequence[Tokens], Array]):
    """`tokenise` comes before the pipeline, since a job says how many texts were cut even if it computes nothing."""

    def __init__(self, models: ModelCache, cores: int, watchdog: Watchdog) -> None:
        self._models = models
        self._threads: Batcher[tuple[LoadedModel, TextInput], list[Tokens]] = Batcher(
            "decode", lambda batch: [_encode(*batch[0])], BatchPolicy(cores, 64, 0.01), watchdog, together=False
        )

    async def tokenise(self, item: Item, value: TextInput) -> list[Tokens]:
        characters = sum(map(len, value.texts)) + len(value.prompt or value.query or "") * len(value.texts)
        with await self._models.acquire(item.model) as model:
            model.spec.text_half(reranks=value.query is not None)
            if item.delivery.lane is Lane.JOBS and characters + 20 * len(value.texts) < _INLINE_CHARACTERS:
                tokens = _encode(model, value)
            else:
                tokens = await self._threads.submit(item, (model, value))
        item.tokens, item.truncated = sum(len(each.ids) for each in tokens), sum(each.truncated for each in tokens)
        return tokens

    def check(self, spec: ModelSpec, value: Sequence[Tokens]) -> Sequence[str]:
        assert spec.text
        if not all(each.ids for each in value):
            raise InferqError("bad_input", f"A text is empty, and {spec.ref} has no token for that.")
        return (spec.text.output,)

    async def run(self, item: Item, model: LoadedModel, value: Sequence[Tokens], outputs: Sequence[str]) -> Tensors:
        assert model.tokeniser
        spec, feed, (output,) = model.spec, model.tokeniser.feed, outputs
        is_lone = len(value) == 1 and item.delivery.lane is Lane.JOBS
        collator = _ON_ACCELERATOR if model.on_accelerator else _LONE_ON_CPU if is_lone else _ON_CPU
        run = functools.partial(model.run, item, outputs=outputs, collator=collator)
        self.cost = model.cost * max(len(value) - 1, 0)
        if len(value) == 1:
            return await run(feed(value, spec.inputs))

        calls = iter(_calls(spec, collator, value))
        results: dict[int, Array] = {}

        async def take_turns() -> None:
            """A few calls at a time, so that other jobs get between those of a long list."""
            for rows in calls:
                answer = await run(feed([value[row] for row in rows], spec.inputs))
                results.update(zip(rows, answer[output], strict=True))

        tasks = [asyncio.create_task(take_turns()) for _ in range(_CALLS_PER_THREAD * model.threads)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        width = next((each.shape or (0,))[-1] for each in spec.outputs if each.name == output)
        return {
            output: np.array([results[row] for row in range(len(value))]) if value else np.empty((0, max(width, 0)))
        }

    def finish(self, model: LoadedModel, value: Sequence[Tokens], outputs: Tensors) -> Array:
        spec = model.spec
        assert spec.text
        # A copy, so that a kept embedding does not keep its whole batch.
        array = np.array(outputs[spec.text.output], np.float32)
        if not np.isfinite(array).all():
            raise InferqError("model_failed", f"Output {spec.text.output} of {spec.ref} holds NaN or infinity.")
        if spec.text.sigmoid:
            array = sigmoid(array)
        return array[:, 0] if spec.text.reranks and array.shape[1] == 1 else array


def _calls(spec: ModelSpec, collator: _ByLength, texts: Sequence[Tokens]) -> list[list[int]]:
    """The texts' positions, in groups that each fit a batch. A short text joins longer ones where that pads little."""
    masked, fixed = any(each.name == MASK for each in spec.inputs), spec.text and spec.text.pad_id is not None
    groups: dict[int, list[int]] = defaultdict(list)
    for row, each in enumerate(texts):
        groups[spec.text.max_tokens if spec.text and fixed else collator.length(len(each.ids), masked)].append(row)
    calls: list[list[int]] = []
    longest = padding = 0
    for length in sorted(groups, reverse=True):
        for row in groups[length]:
            padding += longest - length
            is_full = not calls or len(calls[-1]) >= min(max(spec.max_batch, 1), max(collator.tokens // longest, 1))
            if is_full or padding > (collator.tokens // 16 if masked else 0):
                calls.append([])
                longest, padding = length, 0
            calls[-1].append(row)
    return calls
