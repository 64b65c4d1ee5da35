"""The stages that every item goes through, whether it is a job or a bulk row: fetch, decode, batch, run."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from inferq.deployment import Deployment
from inferq.errors import InferqError
from inferq.tensors import Array, Tensors, fits, show_shape
from inferq_models import embedding
from inferq_models.images.pixels import NeedsMemory, to_pixels
from inferq_worker.batching.batcher import Batcher, BatchPolicy, Watchdog
from inferq_worker.fetching.fetcher import Fetcher
from inferq_worker.fetching.fetcher import ImageBytes as ImageBytes
from inferq_worker.inputs.large_images import LargeImages
from inferq_worker.serving.base import LoadedModel
from inferq_worker.serving.model_cache import ModelCache
from inferq_worker.stages.isolation import Isolation
from inferq_worker.work.blame import explained, may_wait
from inferq_worker.work.delivery import Item, WorkLost
from inferq_worker.work.stats import Stats

T = TypeVar("T")


@dataclass(frozen=True)
class ImageLocation:
    """An image at an http(s), s3 or file URI. One that a client `staged` has that name, and needs no permission."""

    location: str
    staged: str | None = None


class _Decoding(NamedTuple):
    """With an `output`, the decoding thread runs the model too."""

    item: Item
    model: LoadedModel
    held: ImageBytes
    output: str | None = None


class Pipeline:
    def __init__(
        self, deployment: Deployment, models: ModelCache, cores: int, watchdog: Watchdog, stats: Stats
    ) -> None:
        self._max_pixels = deployment.settings.max_image_pixels
        self._stats = stats
        self.models = models
        self.isolation = Isolation(deployment)
        self.fetcher = Fetcher(deployment.settings, deployment.storage, cores)
        # Spare threads keep the cores decoding while others wait for the interpreter's lock.
        self.decode_threads = self.model_threads = 2 * cores if cores > 1 else 1
        self._cores = cores
        shapes = {
            False: BatchPolicy(cores, 8, 0.02),
            True: BatchPolicy(self.decode_threads, 24, 0.1, low_priority=True),
        }
        self._decoders: dict[bool, Batcher[_Decoding, Tensors]] = {
            bulk: Batcher("decode", self._decode_small, shape, watchdog, together=False)
            for bulk, shape in shapes.items()
        }
        self._large = LargeImages(self._decode, cores, watchdog, deployment.settings.lease_seconds)

    async def process(self, item: Item, work: Callable[[], Awaitable[T]]) -> T:
        """Runs all that one item needs: counted in the backlog, watched for crashes, and tallied.

        It raises nothing but InferqError and WorkLost.
        """
        with item:
            try:
                result = await self.isolation.whole(item, work)
            except WorkLost:
                raise
            except Exception as cause:
                error = explained(cause, item.delivery.part or item.id)
                if not may_wait(item.delivery, error):
                    self._stats.count(item, error.code)
                raise error from None
            self._stats.count(item, "succeeded")
            return result

    async def embed(self, item: Item, image: ImageLocation | ImageBytes, output: str | None) -> Array:
        """A bulk row's embedding."""

        async def work() -> Array:
            async with self.opened(item, image) as held:
                return await self.compute(item, held, output)

        return await self.process(item, work)

    def opened(
        self, item: Item, image: ImageLocation | ImageBytes
    ) -> contextlib.AbstractAsyncContextManager[ImageBytes]:
        if isinstance(image, ImageBytes):
            return contextlib.nullcontext(image)
        return self.fetcher.open(image.location, item, image.staged)

    async def compute(self, item: Item, held: ImageBytes, output: str | None) -> Array:
        model = await self.models.acquire(item.delivery.model)
        try:
            spec, chosen = model.spec, model.spec.embedding_output(output)
            results = await self._decode_and_run(item, model, held, chosen)
            vector = embedding.extract(spec, chosen, results[chosen])
            # Nothing else holds Python code to its config, and a run's rows have to fit one array.
            if spec.platform != "onnx" and not fits(vector.shape, shape := spec.embedding_shape(chosen)):
                raise InferqError(
                    "model_failed",
                    f"{spec.ref} gave an embedding of {show_shape(vector.shape)}, not {show_shape(shape)}. "
                    f"Correct the model, or the dims of {chosen} in its config.",
                )
            return vector
        finally:
            self.models.release(model)

    async def _decode_and_run(self, item: Item, model: LoadedModel, held: ImageBytes, output: str) -> Tensors:
        bulk, count = item.delivery.bulk, 0
        decoder = self._decoders[bulk]

        async def work() -> Tensors:
            if count:
                inputs = await self._large.decode(item, _Decoding(item, model, held), count)
            elif bulk and model.run_inline:
                # A quick CPU model takes a bulk row straight after its decoding, while the pixels are in the cache.
                return await decoder.submit(item, _Decoding(item, model, held, output))
            else:
                inputs = await decoder.submit(item, _Decoding(item, model, held))
            return await model.run(item, inputs, (output,))

        while True:
            try:
                if item.delivery.redelivered:  # It runs alone, so it needs no slot, and must not keep one waiting.
                    results = await self.isolation.risky(item, work)
                else:
                    async with self._large.slot(item) if count else model.ready[bulk]:
                        results = await self.isolation.risky(item, work)
            except NeedsMemory as need:
                count = need.count
            else:
                used = self._large.decoder if count else decoder
                self._learn(item, model, (used.row_seconds or 0) * self._cores / used.shape.threads)
                return results
            self._large.check(count, held.name)

    async def infer(self, item: Item, model: LoadedModel, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        results = await self.isolation.risky(item, lambda: model.run(item, inputs, outputs))
        self._learn(item, model, 0)
        return results

    def _learn(self, item: Item, model: LoadedModel, decoding: float) -> None:
        self.model_threads = self.decode_threads if model.run_inline else model.threads
        item.delivery.backlog.costs[model.spec.ref] = model.cost + decoding

    def _decode_small(self, batch: list[_Decoding]) -> list[Tensors | Exception]:
        try:
            return [self._decode(batch[0], self._large.small_bytes)]
        except NeedsMemory as need:
            return [need.with_traceback(None)]  # Its frames would keep the file in memory while it waits.

    def _decode(self, decoding: _Decoding, max_bytes: int) -> Tensors:
        item, model, held, output = decoding
        spec = model.spec
        assert spec.image
        if spec.image.preprocess is None:
            return embedding.feed_file(spec, held.read())
        pixels = to_pixels(
            held.read(), spec.image.preprocess, max_pixels=self._max_pixels, name=held.name, max_bytes=max_bytes
        )
        inputs = {embedding.PIXELS: pixels[None]} if model.takes_pixels else embedding.feed(spec, pixels)
        if output is None or model.run_inline is None:
            return inputs
        started = time.perf_counter()
        results = model.run_inline(inputs, (output,))
        seconds = time.perf_counter() - started
        item.spent("model", seconds)
        item.spent("decode", -seconds)  # The batcher books the whole call as decoding.
        return results
