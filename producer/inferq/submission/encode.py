"""`encode`: embeds a list and waits for it, with only a few of its jobs in Redis at a time."""

import asyncio
import contextlib
import itertools
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Protocol

import numpy as np

from inferq.deployment import Deployment
from inferq.display import redact
from inferq.errors import InferqError
from inferq.jobs import AsyncJob
from inferq.locations import has_image_name, is_data_uri, is_url, lacks_scheme
from inferq.specs import DEFAULT_TEXT_MODEL, ModelSpec
from inferq.submission import images, submit, texts
from inferq.tensors import Array

_IMAGES, _TEXTS = 32, 128  # in one step
_STEPS_AHEAD = 16

_Step = tuple[int, list[AsyncJob[Array]], bool]
"""The index of its first item, its jobs, and whether they are one job of texts."""


class Embedder(Protocol):
    """A client."""

    @property
    def deployment(self) -> Deployment: ...

    async def embed_text(
        self, text: Iterable[str], model: str, *, prompt: str | None, store: bool
    ) -> AsyncJob[Array]: ...


@contextlib.contextmanager
def collecting(items: object, progress: bool | None) -> Iterator[tuple[list[Array], Callable[[Array], None]]]:
    """A list of blocks, and a function that adds one and moves the progress bar."""
    blocks: list[Array] = []
    if not ((sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress):
        yield blocks, blocks.append
        return
    from tqdm.auto import tqdm

    with tqdm(total=len(items) if isinstance(items, Sized) and not images.is_one(items) else None, unit="") as bar:

        def add(block: Array) -> None:
            blocks.append(block)
            bar.update(len(block))

        yield blocks, add


def joined(blocks: Sequence[Array]) -> Array:
    if len({block.shape[1:] for block in blocks}) > 1:
        raise InferqError("bad_input", "These embeddings differ in shape, so they fit no one array. Call embed_many.")
    return np.concatenate(blocks)


async def blocks(
    q: Embedder, items: Iterable[Any], model: str | None, prompt: str | None, output: str | None
) -> AsyncIterator[Array]:
    """The embeddings in order, a few at a time, and at least one block. No job outlives it."""
    if images.is_one(items) or not isinstance(items, Iterable) or hasattr(items, "columns") or isinstance(items, dict):
        raise InferqError("bad_input", f"encode takes a list of images or texts; given: {type(items).__name__}.")
    waiting = iter(items)
    head = await asyncio.to_thread(list, itertools.islice(waiting, 1))
    spec = await q.deployment.model(model or (DEFAULT_TEXT_MODEL if head and _is_words(head[0]) else None))
    groups = _groups(itertools.chain(head, waiting), spec, is_named=model is not None)
    steps: deque[_Step] = deque()
    count = 0
    try:
        while (group := await asyncio.to_thread(next, groups, None)) or steps:
            if group:
                steps.append(await _submit(q, spec, count, *group, prompt, output))
                count += len(group[0])
            while steps and (not group or len(steps) > _STEPS_AHEAD or await _has_ended(steps[0])):
                yield await _results(steps[0])
                await asyncio.gather(*(job.forget() for job in steps.popleft()[1]))
    finally:
        if ids := [job.id for _, jobs, _ in steps for job in jobs]:
            with contextlib.suppress(InferqError):
                await q.deployment.jobs.cancel(ids)
    if not count:
        half = spec if spec.image else spec.text_half()
        shape = half.embedding_shape(half.embedding_output(output)) or ()
        yield np.empty((0, *(max(each, 0) for each in shape)), np.float32)


def _is_words(item: object) -> bool:
    """Whether it is a text, unless the model takes only that. What looks like a picture's address is not."""
    if not isinstance(item, str):
        return False
    text = item.strip()
    return not (is_url(text) or is_data_uri(text) or has_image_name(text) or (lacks_scheme(text) and " " not in text))


def _groups(items: Iterator[Any], spec: ModelSpec, *, is_named: bool) -> Iterator[tuple[list[Any], bool]]:
    """Consecutive items of one kind, and whether they are texts."""

    def is_text(item: object) -> bool:
        if spec.image:
            return spec.tower is not None and _is_words(item)
        if not is_named and isinstance(item, str) and not _is_words(item):
            raise InferqError(
                "bad_input", f"{redact(item)!r} looks like a picture, and the first item is a text. Name the model."
            )
        return True

    for are_texts, alike in itertools.groupby(items, is_text):
        group: list[Any] = []
        characters = 0
        for item in alike:
            group.append(item)
            characters += len(item) if are_texts and isinstance(item, str) else 0
            if len(group) == (_TEXTS if are_texts else _IMAGES) or characters > texts.TEXT_BYTES:
                yield group, are_texts
                group, characters = [], 0
        if group:
            yield group, are_texts


async def _submit(
    q: Embedder, spec: ModelSpec, first: int, group: list[Any], are_texts: bool, prompt: str | None, output: str | None
) -> _Step:
    for index, item in enumerate(group, first):
        with _about(f"Item {index:,}"):
            texts.check(item, "It") if are_texts else images.check_image(item)
    with _about(f"Items {first:,} to {first + len(group) - 1:,}" if group[1:] else f"Item {first:,}"):
        if are_texts:
            return first, [await q.embed_text(group, spec.ref, prompt=prompt, store=False)], True
        template = submit.embed_template(output=output, store=False)
        # Many pictures would keep Redis, which all callers share, busy with copying them.
        new_jobs = submit.embed_jobs(q.deployment, group, None, spec.ref, template, may_pack=True)
        return first, AsyncJob.series(lambda: q.deployment, await submit.submit(q.deployment, new_jobs)), False


async def _has_ended(step: _Step) -> bool:
    return (await step[1][-1].status()).done


async def _results(step: _Step) -> Array:
    first, jobs, are_texts = step
    found = []
    for index, job in enumerate(jobs, first):
        with _about(f"{'The texts from item' if are_texts else 'Item'} {index:,}"):
            found.append(await job.result())
    return found[0] if are_texts else joined([each[None] for each in found])


@contextlib.contextmanager
def _about(what: str) -> Iterator[None]:
    try:
        yield
    except InferqError as error:
        error.message = f"{what}: {error.message}"
        raise
