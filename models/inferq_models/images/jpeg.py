"""The short route for JPEG files: one call into libjpeg-turbo, which also notices missing data."""

from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from inferq.tensors import Array

FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1, 0xC9)
_APP1, SCAN = 0xE1, 0xDA
END = b"\xff\xd9"
_DAMAGE = ("premature end", "bad huffman code", "instead of rst")


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    has_metadata: bool
    """Whether there is an EXIF or XMP segment, either of which may turn the picture."""
    held_samples: float
    """For each pixel. A file of several scans, such as a progressive one, is held whole until the last."""


def header(data: bytes) -> Header | None:
    """None unless `data` starts like a JPEG file. Raises ValueError if the file has no end."""
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    frame, has_metadata, sequential = b"", False, False
    for marker, at, _ in segments(data):
        if marker == SCAN:
            # Pillow takes the zeros that fill an unfinished download for picture data.
            if data.rfind(END, at) < 0:
                raise ValueError("it ends before the picture does")
            if len(frame) < 5:
                return None
            one_scan = sequential and data[at : at + 1] == frame[4:5]
            held = 0 if one_scan else _samples(frame[6::3][: frame[4]])
            return Header(int.from_bytes(frame[:2]), int.from_bytes(frame[2:4]), frame[4], has_metadata, held)
        if marker in FRAMES:
            frame, sequential = data[at + 1 : at + 18], marker in _SEQUENTIAL
        has_metadata |= marker == _APP1
    return None


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker up to the first scan's, with where its content starts and ends."""
    at, marker = 2, 0
    while marker != SCAN and at + 4 <= len(data) and data[at] == 0xFF:
        if (marker := data[at + 1]) == 0xFF:
            at += 1
        else:
            start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
            yield marker, start, at


def _samples(factors: bytes) -> float:
    """For each pixel, from each channel's sampling factors across and down."""
    across, down = [each >> 4 for each in factors], [each & 15 for each in factors]
    return sum(a * d for a, d in zip(across, down, strict=True)) / (max([1, *across]) * max([1, *down]))


def decode(data: bytes, found: Header, shrink: int) -> Array | None:
    """Grey or RGB samples at 1/`shrink` of the size. None for an unusual file that Pillow may still read."""
    height, width = -(-found.height // shrink), -(-found.width // shrink)
    least = {"min_height": height, "min_width": width} if shrink > 1 else {}
    try:
        samples: Array = simplejpeg.decode_jpeg(data, "GRAY" if found.channels == 1 else "RGB", **least)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _DAMAGE):
            raise
        return None
    return samples if found.channels < 4 and samples.shape[:2] == (height, width) else None
