"""One row of a bulk run: its input is fetched once, and goes through each model whose result it changes."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence

from inferq.display import printable
from inferq.messages import Target
from inferq.runs.output.parts import Embedded, Previous, ShardInput
from inferq.specs import TOWER
from inferq_worker.context import Context
from inferq_worker.fetching.fetcher import ImageBytes, ImageLocation
from inferq_worker.inputs.images import ImageInput
from inferq_worker.inputs.readings import Answers, Embedding
from inferq_worker.inputs.texts import TextInput
from inferq_worker.work.item import Item


def loaded_as(target: Target) -> str:
    return f"{target.model}/{TOWER}" if target.tower else target.model


class BulkRows:
    """Each method answers with a result for each of the `targets`."""

    def __init__(self, context: Context, targets: Sequence[Target], shard: ShardInput) -> None:
        self.computed: Counter[Target] = Counter()
        self.precisions: set[tuple[Target, str]] = set()
        self._context = context
        self._targets = targets
        self._shard = shard
        self._models = list(map(loaded_as, targets))
        self._readings = [
            Answers(Embedding(each.output) if each.embeds else None, each.top_k, each.detect) for each in targets
        ]

    def previous(self, at: int) -> list[Previous | None]:
        return [rows[at] for rows in self._shard.previous] or [None] * len(self._targets)

    def if_current(self, at: int) -> list[Embedded] | None:
        """What the row had, if nothing needs to be looked at."""
        found = [each.result for each in self.previous(at) if each and each.is_current and each.result]
        return found if len(found) == len(self._targets) else None

    def if_kept(self, at: int) -> list[Embedded] | None:
        """What the row's key had, for when its input cannot be fetched."""
        found = [each.result for each in self.previous(at) if each and each.same_key and each.result]
        return found if len(found) == len(self._targets) else None

    async def embed(self, item: Item, at: int, pack: int) -> list[Embedded]:
        """`at` is the row's place in the shard, and `pack` the descriptor of the shard's pack."""
        return await (self._image(item, at, pack) if self._targets[0].prompt is None else self._text(item, at))

    def _count(self, target: Target, item: Item) -> None:
        self.computed[target] += 1
        if item.precision:
            self.precisions.add((target, item.precision))
        item.precision = None

    async def _image(self, item: Item, at: int, pack: int) -> list[Embedded]:
        shard, context = self._shard, self._context
        task, box = shard.tasks[at], shard.boxes[at] if shard.boxes else None
        earlier = [each.result if each else None for each in self.previous(at)]
        validator, *others = {each.validator if each else "" for each in earlier}
        location: ImageLocation | ImageBytes = ImageLocation(task.location, unless="" if others else validator)
        if task.location and task.length:
            location = ImageLocation(task.location, span=(task.offset, task.length), name=task.source)
        elif not task.location:
            name = printable(task.source, 300)
            location = ImageBytes(name, lambda: os.pread(pack, task.length, task.offset) if task.length else b"")
        results = []
        async with context.fetcher.open(location, item) as image:
            validator, moved_to, is_unchanged = image.version
            validator = shard.stamps[at] or validator if shard.stamps else validator
            sha256 = await image.sha256() if any(earlier) and not is_unchanged else None

            def read() -> bytes:
                """Hashes on the thread that decodes, which saves reading a file twice."""
                nonlocal sha256
                data = image.read()
                sha256 = sha256 or hashlib.sha256(data).hexdigest()
                return data

            for target, model, reading, result in zip(
                self._targets, self._models, self._readings, earlier, strict=True
            ):
                if not result or not (is_unchanged or result.sha256 == sha256):
                    item.model, on_cpu = model, bool(box) or target.detect is not None
                    value = ImageInput(ImageBytes(image.name, read), reading, box, cpu_only=on_cpu)
                    vector, answers = await context.pipeline.compute(item, context.images, value)
                    result = Embedded(vector.shape, vector.tobytes(), target.generation, sha256, predictions=answers)
                    self._count(target, item)
                results.append(result._replace(validator=validator, fetched_from=moved_to))
        return results

    async def _text(self, item: Item, at: int) -> list[Embedded]:
        text, texts, results = self._shard.tasks[at].source, self._context.texts, []
        sha256 = hashlib.sha256(text.encode()).hexdigest()
        for target, model, before in zip(self._targets, self._models, self.previous(at), strict=True):
            result = before.result if before else None
            if not result or result.sha256 != sha256:
                item.model = model
                tokens = await texts.tokenise(item, TextInput([text], target.prompt, literal=True))
                vector = (await self._context.pipeline.compute(item, texts, tokens)).reshape(-1)
                result = Embedded(
                    vector.shape, vector.tobytes(), target.generation, sha256, truncated=bool(item.truncated)
                )
                self._count(target, item)
            results.append(result)
        return results
