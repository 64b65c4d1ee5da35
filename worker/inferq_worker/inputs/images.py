"""Images as inputs: each is decoded and resized, on a thread or with its batch on a GPU."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from inferq.errors import InferqError
from inferq.settings import Settings
from inferq.specs import ModelSpec
from inferq.tensors import Tensors
from inferq_models.images import feed, gpu_layout
from inferq_models.images.geometry import Region
from inferq_models.images.pixels import NeedsMemory, decode
from inferq_worker.batching.batcher import Batcher, BatchPolicy
from inferq_worker.batching.watchdog import Watchdog
from inferq_worker.fetching.fetcher import ImageBytes
from inferq_worker.inputs.kind import InputKind, StartAgain
from inferq_worker.inputs.large_images import LargeImages
from inferq_worker.inputs.readings import Reading
from inferq_worker.serving.base import LoadedModel
from inferq_worker.work.backlog import Lane
from inferq_worker.work.item import Item


@dataclass
class ImageInput:
    """A large image has the `memory` that its decoding takes. Decoding on the CPU sets the `region`."""

    image: ImageBytes
    reading: Reading
    box: Region | None = None
    memory: int = 0
    cpu_only: bool = False
    region: Region | None = None


_Decoding = tuple[LoadedModel, ImageInput]
_CPU_DEPTH = 4  # pictures for each core


class Images(InputKind[ImageInput, Any]):
    def __init__(self, settings: Settings, cores: int, watchdog: Watchdog) -> None:
        self._max_pixels = settings.max_image_pixels
        self._cores = cores
        # Spare threads keep the cores decoding while others wait for the interpreter's lock.
        self.bulk_threads = 2 * cores if cores > 1 else 1
        policies = {
            Lane.JOBS: BatchPolicy(cores, 8, 0.02),
            Lane.BULK: BatchPolicy(self.bulk_threads, 24, 0.1, low_priority=True),
        }
        self._decoders: dict[Lane, Batcher[_Decoding, Tensors]] = {
            lane: Batcher("decode", self._decode_small, policy, watchdog, together=False)
            for lane, policy in policies.items()
        }
        self._inspector: Batcher[_Decoding, Tensors | None] = Batcher(
            "decode", self._inspect, BatchPolicy(1, 64, 0.01), watchdog, together=False
        )
        self._on_cpu = 0
        self._large = LargeImages(self._decode, cores, watchdog, settings.lease_seconds)

    def check(self, spec: ModelSpec, value: ImageInput) -> Sequence[str]:
        if value.memory:
            self._large.check(value.memory, value.image.name)
        return value.reading.outputs(spec)

    def room(self, item: Item, model: LoadedModel, value: ImageInput) -> contextlib.AbstractAsyncContextManager[object]:
        return self._large.slot(item) if value.memory else model.ready[item.delivery.lane]

    async def run(self, item: Item, model: LoadedModel, value: ImageInput, outputs: Sequence[str]) -> Tensors:
        return await model.run(item, await self._prepare(item, model, value), outputs)

    async def _prepare(self, item: Item, model: LoadedModel, value: ImageInput) -> Tensors:
        """The CPU decodes what it can without a queue forming, and a GPU the rest."""
        decoding, may_use_gpu = (model, value), model.decoder and not value.cpu_only and not value.memory
        is_busy = self._on_cpu >= _CPU_DEPTH * self._cores
        if may_use_gpu and is_busy and (inputs := await self._inspector.submit(item, decoding)):
            self.cost = self._inspector.row_seconds or 0
            return inputs
        inputs = await self._on_threads(item, decoding, value)
        if may_use_gpu and item.delivery.lane is Lane.BULK:  # In this form it shares their batches.
            (pixels,) = inputs[feed.PIXELS]
            return feed.feed_gpu(pixels.tobytes(), gpu_layout.Layout(*pixels.shape[:2]))
        return inputs

    async def _on_threads(self, item: Item, decoding: _Decoding, value: ImageInput) -> Tensors:
        decoder, memory = self._decoders[item.delivery.lane], value.memory
        self._on_cpu += 1
        try:
            inputs = await (self._large.decode(item, decoding, memory) if memory else decoder.submit(item, decoding))
        except NeedsMemory as need:
            raise StartAgain(replace(value, memory=need.count)) from None
        finally:
            self._on_cpu -= 1
        used = self._large.decoder if memory else decoder
        self.cost = (used.row_seconds or 0) * self._cores / used.policy.threads
        return inputs

    def finish(self, model: LoadedModel, value: ImageInput, outputs: Tensors) -> Any:
        if feed.DECODED in outputs and not outputs[feed.DECODED].all():
            raise StartAgain(replace(value, cpu_only=True))
        return value.reading.read(model, outputs, value.region)

    def _inspect(self, batch: list[_Decoding]) -> list[Tensors | None]:
        ((model, value),) = batch
        assert model.decoder and model.spec.image and model.spec.image.preprocess
        most_pixels, data = min(self._max_pixels, model.decoder.most_pixels), value.image.read()
        layout = gpu_layout.inspect(data, model.spec.image.preprocess, most_pixels)
        return [layout and feed.feed_gpu(data, layout)]

    def _decode_small(self, batch: list[_Decoding]) -> list[Tensors | Exception]:
        try:
            return [self._decode(batch[0], self._large.small_bytes)]
        except NeedsMemory as need:
            return [need.with_traceback(None)]  # Its frames would keep the file in memory while it waits.

    def _decode(self, decoding: _Decoding, max_bytes: int) -> Tensors:
        model, value = decoding
        spec, image = model.spec, value.image
        assert spec.image
        if (steps := spec.image.preprocess) is None:
            if value.box:
                raise InferqError("bad_input", f"{spec.ref} decodes pictures itself, so it cannot be given a box.")
            return feed.feed_file(spec, image.read())
        pixels, value.region = decode(image.read(), steps, self._max_pixels, image.name, max_bytes, value.box)
        return {feed.PIXELS: pixels[None]} if model.takes_pixels else feed.feed(spec, pixels)
