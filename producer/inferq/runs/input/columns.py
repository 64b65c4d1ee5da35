"""Finds the column of a manifest that holds the images."""

import re
from collections.abc import Sequence

from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs.input.rows import Column, looks_like_location

_USUAL_NAME = re.compile(r"(image|img|photo|picture|file)?[ _-]?(url|uri|link|path|name|file|src|location|source)?s?")


def is_usual_name(name: str) -> bool:
    """Whether a heading is one such as `url`, `Image URL` or `file_path`."""
    return len(name) > 2 and name.casefold() != "name" and bool(_USUAL_NAME.fullmatch(name.casefold()))


def holding_locations(samples: Sequence[Sequence[str]]) -> list[int]:
    """The columns in which most filled cells look like an image's address, or else those in which any does."""
    hits = [sum(map(looks_like_location, cells)) for cells in samples]
    some = [index for index, count in enumerate(hits) if count]
    return [index for index in some if 2 * hits[index] >= sum(map(bool, samples[index]))] or some


def choose(manifest: str, names: Sequence[str], samples: Sequence[Sequence[str]], column: Column) -> int:
    """The index of the column with that name, or of the only one that fits. `samples` has each one's first cells."""
    if (wanted := column.name) is not None:
        fitting = [index for index, name in enumerate(names) if name == wanted] or [
            index for index, name in enumerate(names) if name.strip().casefold() == wanted.strip().casefold()
        ]
        problem = f"has {'more than one' if fitting else 'no'} column {printable(wanted, 80)!r}"
    else:
        usual = [index for index, name in enumerate(names) if is_usual_name(name) or len(names) == 1]
        fitting = holding_locations(samples) or usual
        problem = "has no column that plainly holds URLs or paths"
        if fitting:
            problem = f"has URLs or paths in more than one column ({_listed([names[each] for each in fitting])})"
    if len(fitting) == 1:
        return fitting[0]
    raise InferqError(
        "bad_input",
        f"{printable(manifest, 300)} {problem}. Its columns are {_listed(names)}; name one with {column.option}.",
    )


def _listed(names: Sequence[str]) -> str:
    return printable(", ".join(names), 600)
