"""Says in words how a run went, for the terminal and for the report."""

from collections.abc import Iterator
from typing import NamedTuple

from inferq.display import printable, redact
from inferq.runs.output.state import RunFile, Stages

_TOO_SHORT_SECONDS = 3
_BUSY = 0.6


class Limit(NamedTuple):
    """The stage that set a run's speed, why it is thought so, and what would help."""

    stage: str
    finding: str
    remedy: str


def limit_of(run: RunFile) -> Limit | None:
    """Texts are neither fetched nor decoded."""
    found = limit(run.stages)
    return found if found and (run.prompt is None or found.stage == "model") else None


def limit(stages: Stages | None) -> Limit | None:
    """None for a run too short to tell."""
    if stages is None or stages.seconds < _TOO_SHORT_SECONDS:
        return None
    idle = f"The model was idle {1 - stages.model_busy:.0%} of the time"
    # On a CPU the two stages share the cores, so together they can fill them while neither looks busy.
    computing = stages.model_busy + stages.decode_cores_busy >= _BUSY
    if computing and stages.model_busy >= stages.decode_cores_busy:
        return Limit(
            "model",
            f"The model set the speed: it was busy {stages.model_busy:.0%} of the time.",
            "Add workers or a GPU, or lower its precision: `auto` gains only on a GPU or a CPU with bf16, "
            "and `int8` on other CPUs too.",
        )
    if computing:
        return Limit(
            "decode",
            f"{idle}, because decoding took {stages.decode_cores_busy:.0%} of the cores.",
            "Give the workers more cores, or use smaller images.",
        )
    return Limit(
        "fetch",
        f"{idle}, waiting for images: one took {duration(stages.fetch_seconds)} to fetch on average.",
        "Move the images nearer to the workers, or raise INFERQ_HOST_CONNECTIONS if their server can take it.",
    )


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    if seconds < 90:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rate(per_second: float) -> str:
    return f"{per_second:,.{1 if per_second < 100 else 0}f}/s"


def lines(run: RunFile, out: str, resumed: int = 0) -> Iterator[str]:
    counts, out = run.counts, printable(out.rstrip("/"))
    total = "" if counts.rows in (None, counts.embedded) else f" of {counts.rows:,}"
    noun = run.noun + "s" * ((counts.rows or counts.embedded) != 1)
    precisions = f" ({' and '.join(run.precisions)})" if run.precisions else ""
    yield f"Embedded {counts.embedded:,}{total} {noun} with {run.ref}{printable(precisions)} into {out}"
    if resumed:
        yield f"Earlier attempts had finished {counted(resumed, 'row')}."
    if (changes := run.changes) and run.generation > 1 and run.state == "succeeded":
        yield (
            f"Generation {run.generation}: {counted(changes.changed, 'row')} added or changed, "
            f"{changes.computed:,} computed, {changes.removed:,} removed."
        )
    if changes and changes.stale:
        yield f"{counted(changes.stale, 'row')} could not be fetched and kept an older vector: {out}/stale.csv"
    for repeat in run.repeats:
        yield (
            f"Warning: {repeat.count:,} URLs led to one picture, such as {redact(repeat.example)}. "
            f"Is it a placeholder? Its content_sha256 is {printable(repeat.sha256)}."
        )
    if counts.skipped:
        yield f"Passed over {counted(counts.skipped, 'hidden or non-image file')}."
    if counts.truncated:
        yield f"Cut {counted(counts.truncated, 'text')} to the length that the model takes."
    if found := limit_of(run):
        yield f"{found.finding} {found.remedy}"
    yield from map(printable, run.notes)
    if counts.failed:
        yield f"{counts.failed:,} failed, listed in {out}/failures.csv. --retry-failed tries them again."
        for cause in run.causes:
            yield f"  {cause.count:>7,}  {cause.code}: {'such as ' * (cause.count > 1)}{printable(cause.message, 300)}"
        if others := counts.failed - sum(cause.count for cause in run.causes):
            yield f"  {others:>7,}  other causes"
