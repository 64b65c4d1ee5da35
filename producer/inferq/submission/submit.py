"""Turns callers' arguments into jobs: checks them, stages what is large, and submits."""

import asyncio
import hashlib
import itertools
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from inferq import messages, tensors
from inferq.deployment import Deployment
from inferq.display import redact, size, storable
from inferq.errors import InferqError, JobFailed
from inferq.jobstore.submitter import JOBS_PER_CALL, NewJob, Route
from inferq.locations import data_of, is_data_uri
from inferq.messages import INLINE_INPUT_BYTES, INLINE_UNSTORED_BYTES, EmbedRequest, InferRequest
from inferq.specs import DEFAULT_MODEL, ModelSpec
from inferq.storage.layout import file_name
from inferq.submission.images import Image, check_image, file_of, is_one, read

Inputs = Mapping[str, ArrayLike]

STAGING_SECONDS = 6 * 3600
_LONGEST_URL = 16_384
LONGEST_ABOUT = 65_536
_FILES_AT_ONCE = 32
_PACK_BYTES, _LARGEST_PACKED = 4 << 20, 1 << 20
_UNSENT_BYTES = 2 << 20
_RECORD_BYTES = 300
_UNBROKEN_JOBS = 128  # the most that are prepared before the event loop gets a turn


@dataclass(slots=True)
class _Draft:
    """An `embed` job whose request is not yet encoded."""

    id: str
    source: str | None
    request: EmbedRequest


async def submit(deployment: Deployment, chunks: AsyncIterator[list[NewJob]]) -> list[str]:
    """Queues all of the jobs or, as far as Redis can be reached, none."""
    ids: list[str] = []
    sending: deque[tuple[asyncio.Task[None], int]] = deque()
    try:
        # Chunks are prepared while Redis takes earlier ones, and those that wait then share a call.
        async for new_jobs in chunks:
            ids += [new_job.id for new_job in new_jobs]
            weight = sum(len(new_job.request) + _RECORD_BYTES for new_job in new_jobs)
            sending.append((asyncio.create_task(deployment.submitter.submit(new_jobs)), weight))
            await asyncio.sleep(0)
            while sending and (sending[0][0].done() or sum(each for _, each in sending) > _UNSENT_BYTES):
                await sending.popleft()[0]
        while sending:
            await sending.popleft()[0]
    except Exception:
        if len(ids) > 1:
            await asyncio.gather(*(task for task, _ in sending), return_exceptions=True)
            await deployment.submitter.withdraw(ids)
        raise
    finally:
        for task, _ in sending:
            task.cancel()
    return ids


async def with_cached_spec[T](
    deployment: Deployment, ref: str | None, attempt: Callable[[ModelSpec | None], Awaitable[T]]
) -> T:
    """Saves a round trip by first trying what `ref` meant last time. The submit refuses that if it is out of date."""
    if cached_spec := deployment.catalog.recent.get(ref or DEFAULT_MODEL):
        try:
            return await attempt(cached_spec)
        except InferqError as error:
            if isinstance(error, JobFailed) or error.code not in ("unknown_model", "bad_input"):
                raise
    return await attempt(None)


async def find_route(
    deployment: Deployment, kind: messages.Kind, ref: str, cached_spec: ModelSpec | None
) -> tuple[ModelSpec | None, Route]:
    """There is no spec for a default model before its first use. The worker that takes the job adds it."""
    spec = cached_spec or await deployment.catalog.find(ref)
    if spec is None and (name := await deployment.awaited_default(ref)):
        return None, Route(kind, f"{name}:1", deployment.pool_for(None), app=deployment.app)
    spec = spec or await deployment.catalog.resolve(ref)
    return spec, deployment.route(kind, spec, ref if cached_spec else None)


def embed_template(*, output: str | None = None, reuse: bool = True, store: bool = True) -> EmbedRequest:
    return EmbedRequest(output=output, reuse=reuse, store=None if store else False)


async def embed_jobs(
    deployment: Deployment,
    images: Iterable[Image],
    keys: Iterable[str | None] | None,
    model: str | None,
    template: EmbedRequest,
    idempotency_key: str | None = None,
    cached_spec: ModelSpec | None = None,
    *,
    may_pack: bool = False,
) -> AsyncIterator[list[NewJob]]:
    """An image whose embedding is not stored keeps out of S3 if it can.

    With `may_pack`, images share staged files, so none of the jobs may be forgotten before all have ended.
    """
    if is_one(images) or isinstance(keys, str):
        raise InferqError("bad_input", "embed_many takes a list of images, and of keys. For one image, call embed.")
    ref = model or DEFAULT_MODEL
    spec, route = await find_route(deployment, "embed", ref, cached_spec)
    if spec:
        spec.image_output(template.output)

    inline = _LARGEST_PACKED if may_pack else INLINE_UNSTORED_BYTES if template.store is False else INLINE_INPUT_BYTES

    async def draft(image: Image, key: str | None, stamp: int) -> _Draft:
        job_id = deployment.new_id(idempotency_key)
        name = stored_key(key, template.store is not False)
        source, fields = await _image_fields(deployment, job_id, image, inline)
        return _Draft(job_id, source, template._replace(key=name, stamp=stamp, **fields))

    def new_job(each: _Draft) -> NewJob:
        digest = None if idempotency_key is None else request_digest(ref, each.request._replace(stamp=0))
        return NewJob(each.id, route, messages.encode(each.request), each.source, digest, key=each.request.key)

    for chunk in _chunks(_paired(images, keys), _UNBROKEN_JOBS):
        first = await deployment.jobs.stamp() if any(key is not None for _, key in chunk) else 0
        rows = [(image, key, 0 if key is None else first + index) for index, (image, key) in enumerate(chunk)]
        are_urls = all(isinstance(image, str) for image, _ in chunk)
        for few in [rows] if are_urls else _chunks(rows, _FILES_AT_ONCE):
            drafting = itertools.starmap(draft, few)
            drafts = [await each for each in drafting] if are_urls else await asyncio.gather(*drafting)
            if may_pack:
                await asyncio.gather(*(_pack(deployment, group) for group in _packs(drafts)))
            yield list(map(new_job, drafts))


def _packs(drafts: Iterable[_Draft]) -> Iterator[list[_Draft]]:
    """Those that hold their images, in groups that are worth a request to S3."""
    group: list[_Draft] = []
    count = 0
    for each in drafts:
        if each.request.data:
            group.append(each)
            count += len(each.request.data)
        if count >= _PACK_BYTES:
            yield group
            group, count = [], 0
    if count > INLINE_INPUT_BYTES:
        yield group


async def _pack(deployment: Deployment, group: Sequence[_Draft]) -> None:
    """Moves their images to one file, which is staged under the first job."""
    files, owner, offset = [each.request.data or b"" for each in group], group[0].id, 0
    await stage(deployment, owner, "pack", b"".join(files))
    for each, file in zip(group, files, strict=True):
        each.request = each.request._replace(data=None, staged="pack", packed=(owner, offset, len(file)))
        offset += len(file)


async def _image_fields(
    deployment: Deployment, job_id: str, image: Image, inline: int
) -> tuple[str | None, dict[str, Any]]:
    """The job's source, and the fields of an EmbedRequest that say where the image is."""
    if isinstance(image, str) and not is_data_uri(image := image.strip()):
        if len(url := storable(image)) > _LONGEST_URL:
            raise InferqError("too_large", f"{redact(url)} is longer than {_LONGEST_URL:,} characters.")
        return redact(url), {"url": url}
    source, data = await _image_bytes(image, deployment.settings.max_image_bytes)
    where = {"staged": await _stage_input(deployment, job_id, data)} if len(data) > inline else {"data": data}
    return source, {"name": source, **where}


class InferJobMaker:
    """Makes the jobs of one call, which share a model version and a choice of outputs."""

    def __init__(
        self, deployment: Deployment, asked: str, spec: ModelSpec, cached_spec: bool, outputs: Sequence[str], top_k: int
    ) -> None:
        tensors.check_outputs(spec, outputs, top_k)
        self._deployment, self._asked, self._spec = deployment, asked, spec
        self._route = deployment.route("infer", spec, asked if cached_spec else None)
        self._outputs, self._top_k = tuple(dict.fromkeys(outputs)), top_k
        self.weight = 0
        """The bytes of the inputs so far."""

    async def image_job(self, image: Image, idempotency_key: str | None) -> NewJob:
        check_image(image)
        self._spec.check_takes_images()
        job_id = self._deployment.new_id(idempotency_key)
        source, fields = await _image_fields(self._deployment, job_id, image, INLINE_INPUT_BYTES)
        request = InferRequest(None, None, self._outputs, self._top_k, fields)
        digest = None if idempotency_key is None else request_digest(self._asked, request)
        return NewJob(job_id, self._route, messages.encode(request), source, digest)

    async def new_job(
        self, inputs: Inputs, idempotency_key: str | None = None, about: tuple[str, str] = ("", "")
    ) -> NewJob:
        deployment, limit = self._deployment, self._deployment.settings.max_request_bytes
        if not isinstance(inputs, (dict, Mapping)):
            raise InferqError("bad_input", f"Inputs are a dict of name to array; given: {type(inputs).__name__}.")
        job_id, arrays = deployment.new_id(idempotency_key), tensors.check_inputs(self._spec, inputs)
        count = sum(map(tensors.weight, arrays.values()))
        if count > limit:
            raise InferqError(
                "too_large", f"The inputs take {size(count)}; the limit is {size(limit)} (INFERQ_MAX_REQUEST_BYTES)."
            )
        is_read = self._spec.platform != "onnx" and any(about)
        if is_read and sum(map(len, about)) > LONGEST_ABOUT:
            raise InferqError("too_large", f"A request's id and parameters may take {LONGEST_ABOUT:,} characters.")
        self.weight += count
        packed = staged = None
        try:
            if count > INLINE_INPUT_BYTES:
                staged = await _stage_input(deployment, job_id, await asyncio.to_thread(tensors.to_staged, arrays))
            else:
                packed = tensors.pack_all(arrays)
            request = InferRequest(packed, staged, self._outputs, self._top_k, None, about if is_read else None)
            digest = None if idempotency_key is None else request_digest(self._asked, request)
            return NewJob(job_id, self._route, messages.encode(request), None, digest)
        except UnicodeEncodeError as error:
            raise InferqError("bad_input", f"A string among the inputs is not valid Unicode: {error.reason}.") from None


async def infer_jobs(
    deployment: Deployment,
    model: str,
    batches: Iterable[Inputs],
    outputs: Sequence[str] | None,
    top_k: int,
    idempotency_key: str | None = None,
    cached_spec: ModelSpec | None = None,
    image: Image | None = None,
) -> AsyncIterator[list[NewJob]]:
    names = [outputs] if isinstance(outputs, str) else outputs or ()
    maker = InferJobMaker(
        deployment, model, cached_spec or await deployment.model(model), bool(cached_spec), names, top_k
    )
    new_jobs = [] if image is None else [await maker.image_job(image, idempotency_key)]
    for inputs in batches:
        new_jobs.append(await maker.new_job(inputs, idempotency_key))
        if len(new_jobs) == JOBS_PER_CALL // 2 or maker.weight > _UNSENT_BYTES:
            yield new_jobs
            new_jobs, maker.weight = [], 0
    if new_jobs:
        yield new_jobs


async def _image_bytes(image: object, limit: int) -> tuple[str | None, bytes]:
    if isinstance(image, os.PathLike):
        return await asyncio.to_thread(read, Path(image), limit)
    if isinstance(image, bytes):
        return None, file_of(image, limit)
    return None, await asyncio.to_thread(lambda: file_of(data_of(image) if isinstance(image, str) else image, limit))


async def _stage_input(deployment: Deployment, job_id: str, data: bytes) -> str:
    # Named by content, so that a repeat under an idempotency key can never replace the first job's input.
    name = "input-" + await asyncio.to_thread(lambda: hashlib.sha256(data).hexdigest()[:32])
    await stage(deployment, job_id, name, data)
    return name


async def stage(deployment: Deployment, job_id: str, name: str, data: bytes) -> str:
    """Keeps a file in S3 for as long as the job's record, and answers its URI."""
    await deployment.jobs.note_staging([job_id], STAGING_SECONDS)
    await deployment.storage.put(uri := deployment.layout.staging(job_id) + name, data)
    return uri


def stored_key(key: str | None, store: bool) -> str | None:
    if key is not None and not store:
        raise InferqError("bad_input", "A key names a stored embedding, so it does not go with store=False.")
    return None if key is None else file_name(key)


def request_digest(model: str, request: messages.Request) -> str:
    return hashlib.sha256(model.encode() + messages.encode(request)).hexdigest()[:24]


def _paired(images: Iterable[Image], keys: Iterable[str | None] | None) -> Iterator[tuple[Image, str | None]]:
    if keys is None:
        return zip(images, itertools.repeat(None))
    images, keys = list(images), list(keys)
    if len(images) != len(keys):
        raise InferqError("bad_input", f"There are {len(images):,} images but {len(keys):,} keys.")
    return zip(images, keys, strict=True)


def _chunks[T](items: Iterable[T], count: int) -> Iterator[Sequence[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, count)):
        yield chunk
