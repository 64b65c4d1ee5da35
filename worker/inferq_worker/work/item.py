"""What goes through the stages: one bulk row, one job, or a group of jobs that differ only in their numbers."""

from collections.abc import Sequence

from inferq.concurrency.slots import Slots
from inferq_worker.work.delivery import Delivery


class Item:
    """`ids` has the row's number or the jobs' ids. It counts as active in the backlog until it is parked or done."""

    def __init__(self, delivery: Delivery, ids: Sequence[str]) -> None:
        self.delivery = delivery
        self.model = delivery.model
        """The one that it goes through next. A bulk row may have several."""
        self.ids = ids
        self.id = ids[0]
        self.timings: dict[str, float] = {}
        self.batch_size: int | None = None
        self.provider: str | None = None
        self.precision: str | None = None
        self.tokens = self.truncated = 0
        self.reused = False
        self.parked = False
        self.alone = False
        self._active = True

    def limited_by(self, slots: Slots) -> Slots:
        """All others wait for an item that runs `alone`, so it must wait for nothing that they may hold."""
        return Slots(lambda: 1) if self.alone else slots

    def _activate(self, active: bool) -> None:
        if active != self._active:
            self._active = active
            self.delivery.backlog.activate(self.delivery.load, len(self.ids) if active else -len(self.ids))

    def park(self) -> None:
        """Says that the item waits for something slow, and uses none of the worker's stages meanwhile."""
        self.parked = True
        self._activate(False)

    def unpark(self) -> None:
        self.parked = False
        self._activate(True)

    def done(self) -> None:
        self.parked = False
        self._activate(False)

    def spent(self, stage: str, seconds: float) -> None:
        self.timings[stage] = self.timings.get(stage, 0) + seconds
