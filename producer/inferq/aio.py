"""The asynchronous client. The blocking one in `client` runs this same code."""

from __future__ import annotations  # or inspect.signature fails on the names that only type checkers import

import asyncio
import importlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from inferq import jobs
from inferq.deployment import Deployment
from inferq.embeddings import AsyncEmbeddings
from inferq.errors import InferqError
from inferq.jobs import AsyncJob
from inferq.jobstore.leases import WorkerReport
from inferq.jobstore.submitter import NewJob
from inferq.models import AsyncModels, Location
from inferq.records import JobStatus, State
from inferq.runs import api as runs
from inferq.runs.api import AsyncRun
from inferq.runs.options import Options
from inferq.runs.output.folder import locate, open_folder
from inferq.settings import Settings
from inferq.specs import DEFAULT_RERANKER, DEFAULT_TEXT_MODEL, ModelSpec
from inferq.submission import callbacks, encode, submit, texts
from inferq.submission.images import Image, check_image
from inferq.submission.submit import Inputs
from inferq.tensors import Array, Tensors

if TYPE_CHECKING:
    from inferq.runs.search import Match


class AsyncClient:
    """Submits jobs and reads their results. Keyword arguments override single settings."""

    def __init__(self, settings: Settings | None = None, **overrides: Any) -> None:
        self.settings = Settings.load(settings, **overrides).located()
        # A forked child keeps its parent's entries: closing those sockets would disturb the parent.
        self._deployments: dict[tuple[int, asyncio.AbstractEventLoop], Deployment] = {}
        self.embeddings = AsyncEmbeddings(self._connect)
        self.models = AsyncModels(self._connect)

    def _connect(self) -> Deployment:
        place = os.getpid(), asyncio.get_running_loop()
        if place not in self._deployments:
            for ended in [each for each in list(self._deployments) if each[1].is_closed()]:
                self._deployments.pop(ended, None)
            self._deployments[place] = Deployment(self.settings)
        return self._deployments[place]

    def as_app(self, app: str, token: str) -> AsyncClient:
        """For a gateway: a client on this event loop's connections, which acts for the app that has this token."""
        view = self._connect().view(app, token=token, callback_secret=None)
        client = AsyncClient(view.settings)
        client._deployments[os.getpid(), asyncio.get_running_loop()] = view
        return client

    @property
    def deployment(self) -> Deployment:
        """The connections that this client uses on the running event loop."""
        return self._connect()

    async def embed(
        self,
        image: Image,
        model: str | None = None,
        *,
        key: str | None = None,
        output: str | None = None,
        reuse: bool = True,
        store: bool = True,
        idempotency_key: str | None = None,
        callback_url: str | None = None,
    ) -> AsyncJob[Array]:
        """Queues one image: a URL, a Path, a file or its bytes, a Pillow image, or an array of RGB pixels.

        With `key`, the embedding is also stored under that key. `reuse=False` computes it even if the same bytes
        have been embedded by this model version before. With `store=False` it is only returned, and S3 is left alone.
        `callback_url` gets a POST when the job ends.
        """
        check_image(image)
        deployment, template = self._connect(), submit.embed_template(output=output, reuse=reuse, store=store)
        new_jobs = partial(submit.embed_jobs, deployment, [image], [key], model, template, idempotency_key)
        return await self._submit_one(model, new_jobs, callback_url)

    async def _submit_one(
        self,
        model: str | None,
        new_jobs: Callable[[ModelSpec | None], AsyncIterator[list[NewJob]]],
        callback: str | None,
    ) -> AsyncJob[Any]:
        deployment = self._connect()

        async def attempt(cached_spec: ModelSpec | None) -> list[str]:
            return await submit.submit(deployment, callbacks.attached(deployment, new_jobs(cached_spec), callback))

        return AsyncJob(self._connect, (await submit.with_cached_spec(deployment, model, attempt))[0])

    async def embed_many(
        self,
        images: Iterable[Image],
        model: str | None = None,
        *,
        keys: Iterable[str | None] | None = None,
        output: str | None = None,
        reuse: bool = True,
        store: bool = True,
    ) -> list[AsyncJob[Array]]:
        """Queues one job for each image, in far fewer messages than single calls would take."""
        deployment, template = self._connect(), submit.embed_template(output=output, reuse=reuse, store=store)
        new_jobs = submit.embed_jobs(deployment, images, keys, model, template)
        return AsyncJob.series(self._connect, await submit.submit(deployment, new_jobs))

    async def embed_text(
        self,
        text: str | Iterable[str],
        model: str | None = None,
        *,
        prompt: str | None = None,
        key: str | None = None,
        reuse: bool = True,
        store: bool = True,
        idempotency_key: str | None = None,
        callback_url: str | None = None,
    ) -> AsyncJob[Array]:
        """Queues one job, whose result has the shape (D,) for a text and (N, D) for a list.

        `prompt` is the name of one of the model's prompts, or a text to put before each. The rest is as in `embed`.
        """
        ref, request = model or DEFAULT_TEXT_MODEL, texts.embedding(text, prompt, key, reuse, store)
        return await self._submit_one(
            ref, partial(texts.jobs, self._connect(), ref, request, idempotency_key), callback_url
        )

    async def encode(
        self,
        items: Iterable[Image],
        model: str | None = None,
        *,
        prompt: str | None = None,
        output: str | None = None,
        progress: bool | None = None,
    ) -> Array:
        """Embeds images or texts, waits, and returns one array with a row for each. Nothing is stored.

        The first item that fails raises an error that names it. A terminal or a notebook shows a progress bar.
        """
        with encode.collecting(items, progress) as (blocks, add):
            async for block in encode.blocks(self, items, model, prompt, output):
                add(block)
        return encode.joined(blocks)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        model: str | None = None,
        *,
        idempotency_key: str | None = None,
        callback_url: str | None = None,
    ) -> AsyncJob[Array]:
        """Queues one job, whose result is a cross-encoder's score for each document, in their order."""
        ref, request = model or DEFAULT_RERANKER, texts.reranking(query, documents)
        return await self._submit_one(
            ref, partial(texts.jobs, self._connect(), ref, request, idempotency_key), callback_url
        )

    async def infer(
        self,
        model: str,
        inputs: Inputs | None = None,
        *,
        image: Image | None = None,
        outputs: Sequence[str] | None = None,
        top_k: int = 0,
        idempotency_key: str | None = None,
        callback_url: str | None = None,
    ) -> AsyncJob[Tensors]:
        """Queues tensors for a model, or an `image` as `embed` takes it. With `top_k`, each output NAME becomes
        NAME_scores, NAME_indices and, if it has labels, NAME_labels."""
        if (inputs is None) == (image is None):
            raise InferqError("bad_input", "infer takes either a dict of inputs or an image.")
        batches = [] if inputs is None else [inputs]
        new_jobs = partial(
            submit.infer_jobs, self._connect(), model, batches, outputs, top_k, idempotency_key, image=image
        )
        return await self._submit_one(model, new_jobs, callback_url)

    async def infer_many(
        self, model: str, inputs: Iterable[Inputs], *, outputs: Sequence[str] | None = None, top_k: int = 0
    ) -> list[AsyncJob[Tensors]]:
        """Queues one job for each dict of inputs."""
        deployment = self._connect()
        new_jobs = submit.infer_jobs(deployment, model, inputs, outputs, top_k)
        return AsyncJob.series(self._connect, await submit.submit(deployment, new_jobs))

    def job(self, job_id: str) -> AsyncJob[Any]:
        """The job with this id. Nothing is looked up until it is used."""
        return AsyncJob(self._connect, str(job_id))

    async def jobs(self, state: State | None = None, limit: int = 100) -> list[JobStatus]:
        """The newest jobs in a state, or in any."""
        return await self._connect().jobs.latest(state, limit)

    async def workers(self) -> list[WorkerReport]:
        """The live workers, with their device, health and loaded models."""
        return await self._connect().leases.workers()

    async def as_completed[J: AsyncJob[Any]](
        self, pending: Iterable[J], timeout: float | None = None
    ) -> AsyncIterator[J]:
        """Yields each job once it has ended, in whatever state."""
        async for ended in jobs.ending(self._connect, pending, timeout):
            for job in ended:
                yield job

    async def bulk(
        self,
        sources: runs.Sources,
        out: Location,
        model: str | Sequence[str] | None = None,
        *,
        column: str | None = None,
        encoding: str | None = None,
        text_column: str | None = None,
        prompt: str | None = None,
        per_image: bool = False,
        retry_failed: bool = False,
        output: str | None = None,
        key: str | None = None,
        update: bool = False,
        trust_urls: bool = False,
        allow_shrink: bool = False,
        top_k: int | None = None,
        detect: float | None = None,
        box_column: str | None = None,
    ) -> AsyncRun:
        """Starts, resumes or updates a bulk run, and returns once all of it is queued.

        `sources` are URLs, paths or tables (pandas, Polars, DuckDB, Arrow), or else an iterable of rows or images.
        """
        options = Options(
            model=model if model is None or isinstance(model, str) else list(model),
            column=column,
            encoding=encoding,
            text_column=text_column,
            prompt=prompt,
            per_image=per_image,
            retry_failed=retry_failed,
            output=output,
            key=key,
            update=update,
            trust_urls=trust_urls,
            allow_shrink=allow_shrink,
            top_k=top_k,
            detect=detect,
            box_column=box_column,
        )
        run = await runs.begin(self._connect, sources, out, options)
        await run.queue()
        return run

    async def search(self, out: Location, query: Image, k: int = 10, *, prompt: str | None = None) -> list[Match]:
        """The `k` rows of a run that are nearest by cosine to an image or, if its model takes text, to words."""
        module = await asyncio.to_thread(importlib.import_module, "inferq.runs.search")
        deployment = self._connect()
        home = open_folder(locate(out), lambda: deployment.storage)
        found: list[Match] = await module.search(self, home, query, k, prompt, deployment.model)
        return found

    def run(self, run_id: str) -> AsyncRun:
        """The bulk run with this id."""
        return AsyncRun(self._connect, run_id)

    async def close(self) -> None:
        """Closes the connections. Jobs go on."""
        if deployment := self._deployments.pop((os.getpid(), asyncio.get_running_loop()), None):
            await deployment.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
