"""Reads an AVIF file's crop box, which Pillow leaves out."""

import struct
from collections.abc import Iterator
from contextlib import suppress

from inferq_models.images.geometry import Region

_FULL_BOX = 4  # the version and flags before some boxes' content


def crop_box(data: bytes, height: int, width: int) -> Region | None:
    """The "clean aperture" of the stored picture, which has this size. Viewers pass over one that does not fit."""
    with suppress(KeyError, IndexError, ZeroDivisionError, struct.error):
        numbers = struct.unpack(">4IiIiI", _properties(data)[b"clap"])
        across, down, right_shift, down_shift = (a / b for a, b in zip(numbers[::2], numbers[1::2], strict=True))
        left, top = int((width - across) / 2 + right_shift), int((height - down) / 2 + down_shift)
        right, bottom = left + round(across), top + round(down)
        if 0 <= left < right <= width and 0 <= top < bottom <= height:
            return left, top, right, bottom
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        length, kind = struct.unpack_from(">I4s", data)
        start, length = (16, int.from_bytes(data[8:16])) if length == 1 else (8, length or len(data))
        yield kind, data[start:length]
        data = data[max(length, start) :]


def _properties(data: bytes) -> dict[bytes, memoryview]:
    """Those of the primary picture. A thumbnail has its own."""
    meta = dict(_boxes(dict(_boxes(memoryview(data)))[b"meta"][_FULL_BOX:]))
    primary, inner = int.from_bytes(meta[b"pitm"][_FULL_BOX:]), dict(_boxes(meta[b"iprp"]))
    properties, links = list(_boxes(inner[b"ipco"])), inner[b"ipma"]
    id_bytes, link_bytes, at = 4 if links[0] else 2, 1 + links[3] % 2, _FULL_BOX + 4
    while True:
        first = at + id_bytes + 1
        end = first + link_bytes * links[at + id_bytes]
        if int.from_bytes(links[at : at + id_bytes]) == primary:
            # The top bit of each says whether the property is essential.
            numbers = (int.from_bytes(links[each : each + link_bytes]) for each in range(first, end, link_bytes))
            return dict(properties[place - 1] for each in numbers if (place := each % (1 << 8 * link_bytes - 1)))
        at = end
