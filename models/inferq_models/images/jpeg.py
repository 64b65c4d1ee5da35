"""The short route for JPEG files: one call into libjpeg-turbo, which also notices missing data."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from inferq.tensors import Array
from inferq_models.images.filetypes import Unsupported

FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1, 0xC9)
_PROGRESSIVE, _LOSSLESS = 0xC2, 0xC3
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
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
    has_end: bool


def header(data: bytes) -> Header | None:
    """None unless `data` starts like a JPEG file. Raises Unsupported for samples of another depth than 8 bits."""
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    frame, has_metadata, sequential = b"", False, False
    for marker, at, _ in segments(data):
        if marker == SCAN:
            if len(frame) < 5:
                return None
            one_scan = sequential and data[at : at + 1] == frame[4:5]
            held = 0 if one_scan else _samples(frame[6::3][: frame[4]])
            size = int.from_bytes(frame[:2]), int.from_bytes(frame[2:4])
            return Header(*size, frame[4], has_metadata, held, has_end=data.rfind(END, at) >= 0)
        if marker in FRAMES:
            if data[at : at + 1] not in (b"\x08", b""):
                raise Unsupported(f"a JPEG file with {data[at]}-bit samples")
            frame, sequential = data[at + 1 : at + 18], marker in _SEQUENTIAL
        has_metadata |= marker == _APP1
    return None


def ended(data: bytes) -> bytes:
    """A file that lacks its end marker, with one. Raises ValueError if a scan is missing.

    The decoder notices a scan that is cut short, but not one that was never begun.
    """
    *_, (_, start, _) = found = list(segments(data))
    coding, frame = next((marker, data[at + 6 : stop]) for marker, at, stop in found if marker in FRAMES)
    missing = {(channel, index) for channel in frame[::3] for index in range(64)}
    at = start - 4
    while marker := _SEGMENT.search(data, at):
        start = marker.end() + 2
        at = end = marker.end() + int.from_bytes(data[marker.end() : start])
        if marker[0][1] == SCAN and start + 4 < end <= len(data):
            first, last, precision = data[end - 3 : end] if coding == _PROGRESSIVE else (0, 63, 0)
            if precision % 16 == 0:
                missing -= {(each, index) for each in data[start + 1 : end - 3 : 2] for index in range(first, last + 1)}
    if missing or coding > _LOSSLESS:  # In arithmetic coding, data that runs out is no fault.
        raise ValueError("it ends before the picture does")
    # The zeros that fill an unfinished download would pass for picture data. One or two may be its own.
    body = data.rstrip(b"\0")
    return (data if len(data) - len(body) <= 2 else body + bytes(body.endswith(b"\xff"))) + END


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
        if not found.has_end or any(sign in str(error).lower() for sign in _DAMAGE):
            raise
        return None
    return samples if found.channels < 4 and samples.shape[:2] == (height, width) else None
