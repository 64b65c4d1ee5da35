"""Finds the column of a manifest that holds the images."""

import re
from collections.abc import Sequence

from inferq.display import printable
from inferq.locations import has_image_name, is_url
from inferq.runs.input.cells import IMAGE_BYTES, Cells
from inferq.runs.input.rows import Unreadable, looks_like_location

_USUAL_NAME = re.compile(r"(image|img|photo|picture|file)?[ _-]?(url|uri|link|path|name|file|src|location|source)?s?")


class NoColumn(Unreadable):
    """No column fits, unlike where several do."""


def is_usual_name(name: str) -> bool:
    """Whether a heading is one such as `url`, `Image URL` or `file_path`."""
    return len(name) > 2 and name.casefold() != "name" and bool(_USUAL_NAME.fullmatch(name.casefold()))


def _is_wrapped(cell: str) -> bool:
    """Whether it is a list of addresses, or a `data:` URI."""
    if cell[:1] not in ("[", "{"):
        return cell[:11].lower() == "data:image/"
    inner = cell.strip("[]{}'\" ")
    return is_url(inner) or has_image_name(inner) or inner.startswith("data:image/")


def is_image(cell: str) -> bool:
    return looks_like_location(cell) or _is_wrapped(cell)


def holding_images(samples: Sequence[Sequence[str]]) -> list[int]:
    """The columns in which most filled cells look like images, or else those in which any does.

    Images' own bytes come before addresses, and those before lists.
    """
    found: list[int] = []
    for test in (IMAGE_BYTES.__eq__, looks_like_location, _is_wrapped):
        hits = [sum(map(test, cells)) for cells in samples]
        some = [index for index, count in enumerate(hits) if count]
        if most := [index for index in some if 2 * hits[index] >= sum(map(bool, samples[index]))]:
            return most
        found = found or some
    return found


def choose(manifest: str, names: Sequence[str], samples: Sequence[Sequence[str]], cells: Cells) -> int:
    """The index of the column with that name, or of the only one that fits. `samples` has each one's first cells."""
    if (wanted := cells.wanted) is not None:
        fitting = [index for index, name in enumerate(names) if name == wanted] or [
            index for index, name in enumerate(names) if name.strip().casefold() == wanted.strip().casefold()
        ]
        problem = f"has {'more than one' if fitting else 'no'} column {printable(wanted, 80)!r}"
    else:
        usual = [index for index, name in enumerate(names) if is_usual_name(name) or len(names) == 1]
        fitting = holding_images(samples) or usual
        problem = "has no column that plainly holds URLs or paths"
        if fitting:
            problem = f"has URLs or paths in more than one column ({_listed([names[each] for each in fitting])})"
    if len(fitting) == 1:
        return fitting[0]
    raise (Unreadable if fitting else NoColumn)(
        "bad_input",
        f"{printable(manifest, 300)} {problem}. Its columns are {_listed(names)}; name one with {cells.option}.",
    )


def _listed(names: Sequence[str]) -> str:
    return printable(", ".join(names), 600)
