"""Shows a run while it goes on: a bar on a terminal, and plain lines elsewhere."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from rich.console import Console

from inferq.deployment import Deployment
from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore.leases import unserved
from inferq.jobstore.runs import Progress
from inferq_ops.cli.run_summary import duration, rate

_LINE_SECONDS = 5
_WINDOW_SECONDS = 60
_STALL_SECONDS = 2
_CHECK_SECONDS = 5
_REPEAT_SECONDS = 60


class Pace:
    """The recent rate. It is timed from one finished part to another, since rows are counted a part at a time."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def note(self, now: float, done: int) -> float | None:
        marks = self._marks
        if marks and done < marks[-1][1]:
            marks.clear()
        if not marks or done > marks[-1][1]:
            marks.append((now, done))
        while len(marks) > 2 and now - marks[1][0] > _WINDOW_SECONDS:
            marks.popleft()
        if len(marks) < 2:
            return None
        (start, before), last = marks[0], marks[-1][0]
        return (done - before) / max(1e-6, max(last, now - 2 * self._usual_gap) - start)

    @property
    def _usual_gap(self) -> float:
        return (self._marks[-1][0] - self._marks[0][0]) / max(1, len(self._marks) - 1)

    def stalled_for(self, now: float) -> float | None:
        """The time since the last row, if that is much longer than usual."""
        quiet = now - self._marks[-1][0] if len(self._marks) > 1 else 0
        return quiet if quiet and quiet > max(_STALL_SECONDS, 3 * self._usual_gap) else None


def describe(progress: Progress, per_second: float | None, stalled: float | None = None) -> str:
    done = progress.done + progress.saved
    words = [f"{done:,} of {progress.rows:,}{'' if progress.planned else '+'}"]
    if stalled and (done < progress.rows or not progress.planned):
        words.append(f"none finished for {duration(stalled)}")
    elif per_second:
        words.append(rate(per_second))
        if progress.planned and done < progress.rows:
            words.append(f"{duration(max(1, (progress.rows - done) / per_second))} left")
    return ", ".join([*words, f"{progress.failed:,} failed"])


async def show(deployment: Deployment, run: str, console: Console) -> None:
    """Goes on until it is cancelled."""
    pace, checked, said = Pace(), time.monotonic(), -math.inf
    with (_bar if console.is_terminal else _lines)(console) as draw:
        while True:
            with contextlib.suppress(InferqError):
                progress, now = await deployment.runs.progress(run), time.monotonic()
                per_second = pace.note(now, progress.done + progress.saved)
                draw(progress, describe(progress, per_second, pace.stalled_for(now)))
                if now - checked > _CHECK_SECONDS and now - said > _REPEAT_SECONDS and progress.state == "running":
                    checked, workers = now, await deployment.leases.workers()
                    if note := (workers and unserved(progress.pool, workers)) or progress.note:
                        said = now
                        console.print(f"Waiting: {printable(note)}")
            await asyncio.sleep(0.25)


@contextlib.contextmanager
def _bar(console: Console) -> Iterator[Callable[[Progress, str], None]]:
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bar

    columns = BarColumn(30), TextColumn("{task.description}", markup=False)
    with Bar(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda progress, text: bar.update(
            task, description=text, completed=progress.done + progress.saved, total=progress.rows or None
        )


@contextlib.contextmanager
def _lines(console: Console) -> Iterator[Callable[[Progress, str], None]]:
    started = last = time.monotonic()

    def draw(_: Progress, text: str) -> None:
        nonlocal last
        # A log of three days should not have a line for every five seconds.
        if time.monotonic() - last >= min(60, max(_LINE_SECONDS, (last - started) / 20)):
            last = time.monotonic()
            console.print(text)

    yield draw
