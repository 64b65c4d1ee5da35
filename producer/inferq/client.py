"""The blocking client: each method runs its twin in `aio`, whose documentation it shares."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from inferq import jobs
from inferq.aio import AsyncClient
from inferq.concurrency import portal
from inferq.concurrency.portal import blocking, blocking_as
from inferq.embeddings import AsyncEmbeddings
from inferq.jobs import AsyncJob, Uploaded
from inferq.models import AsyncModels
from inferq.runs.api import Run
from inferq.settings import Settings
from inferq.submission import encode
from inferq.submission.images import Image
from inferq.tensors import Array, Tensors


class Job[T]:
    """A job by its id. It holds no connection, and any process can make one with `q.job(id)`."""

    __slots__ = ("_aio", "id")

    def __init__(self, job: AsyncJob[T]) -> None:
        self._aio = job
        self.id = job.id

    def __repr__(self) -> str:
        return repr(self._aio)

    @classmethod
    def each(cls, many: list[AsyncJob[T]]) -> list[Job[T]]:
        return list(map(cls, many))

    status = blocking(AsyncJob.status)
    wait = blocking(AsyncJob.wait)
    cancel = blocking(AsyncJob.cancel)
    forget = blocking(AsyncJob.forget)

    def result(self, timeout: float | None = None) -> T:
        """The job's output. Raises JobFailed if it failed or was cancelled, and WaitTimeout if it has not ended."""
        value = self._aio.result_at_hand()
        return portal.call(self._aio.result(timeout)) if value is None else value

    def retry(self) -> Job[T]:
        """Submits a failed job's request again, as a new job with the same model version."""
        return Job(portal.call(self._aio.retry()))


class Embeddings:
    def __init__(self, embeddings: AsyncEmbeddings) -> None:
        self._aio = embeddings

    get = blocking(AsyncEmbeddings.get)
    put = blocking(AsyncEmbeddings.put)
    delete = blocking(AsyncEmbeddings.delete)


class Models:
    def __init__(self, models: AsyncModels) -> None:
        self._aio = models

    upload = blocking_as(Job[Uploaded], AsyncModels.upload)
    get = blocking(AsyncModels.get)
    labels = blocking(AsyncModels.labels)
    download = blocking(AsyncModels.download)
    alias = blocking(AsyncModels.alias)
    aliases = blocking(AsyncModels.aliases)
    remove = blocking(AsyncModels.remove)
    list = blocking(AsyncModels.list)


class Client:
    """Submits jobs and reads their results. Threads can share one, and it keeps working after a fork."""

    def __init__(self, settings: Settings | None = None, **overrides: Any) -> None:
        self._aio = AsyncClient(settings, **overrides)
        self.settings = self._aio.settings
        self.embeddings = Embeddings(self._aio.embeddings)
        self.models = Models(self._aio.models)

    embed = blocking_as(Job[Array], AsyncClient.embed)
    embed_many = blocking_as(Job[Array].each, AsyncClient.embed_many)
    embed_text = blocking_as(Job[Array], AsyncClient.embed_text)
    rerank = blocking_as(Job[Array], AsyncClient.rerank)
    infer = blocking_as(Job[Tensors], AsyncClient.infer)
    infer_many = blocking_as(Job[Tensors].each, AsyncClient.infer_many)
    jobs = blocking(AsyncClient.jobs)
    workers = blocking(AsyncClient.workers)
    bulk = blocking_as(Run, AsyncClient.bulk)
    search = blocking(AsyncClient.search)
    close = blocking(AsyncClient.close)

    def encode(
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
        # The bar is drawn on the caller's thread, since a notebook shows another thread's output in another cell.
        with encode.collecting(items, progress) as (blocks, add):
            for block in portal.iterate(encode.blocks(self._aio, items, model, prompt, output)):
                add(block)
        return encode.joined(blocks)

    def job(self, job_id: str) -> Job[Any]:
        """The job with this id. Nothing is looked up until it is used."""
        return Job(self._aio.job(job_id))

    def run(self, run_id: str) -> Run:
        """The bulk run with this id."""
        return Run(self._aio.run(run_id))

    def as_completed[T](self, pending: Iterable[Job[T]], timeout: float | None = None) -> Iterator[Job[T]]:
        """Yields each job once it has ended, in whatever state."""
        twins = {job._aio: job for job in pending}
        for ended in portal.iterate(jobs.ending(self._aio._connect, list(twins), timeout)):
            yield from map(twins.__getitem__, ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
