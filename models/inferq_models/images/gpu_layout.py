"""Which JPEG files a GPU may decode, and what it needs to know of each.

A GPU's JPEG engine reports no damage. Where a file's data runs out, it leaves an earlier picture's pixels. So it gets
only plain baseline files, each followed by enough zeros to fill the whole picture.
"""

import functools
import math
import re
import struct
from contextlib import suppress
from typing import NamedTuple

from inferq.specs import Preprocess
from inferq_models.images import geometry, jpeg, pillow

FILTERS = (1, 2, 3)
"""Those that the kernel has, by Pillow's numbers: Lanczos, bilinear and bicubic."""

_BASELINE, _HUFFMAN, _QUANTISATION, _RESTARTS, _ADOBE = 0xC0, 0xC4, 0xDB, 0xDD, 0xEE
_MARKER = re.compile(rb"\xff[^\0]")
_LONGEST_SIDE = 16_000
_MOST_FILLING = 64  # bytes for each block
# By the channels' sampling factors: grey, 4:4:4, 4:2:2 and 4:2:0.
_MCU_SIZES = {b"\x11": (8, 8), b"\x11\x11\x11": (8, 8), b"\x21\x11\x11": (8, 16), b"\x22\x11\x11": (16, 16)}


class Layout(NamedTuple):
    """How to resize and turn one picture. runtime/gpu_decode/kernels.cu has the same fields.

    An MCU is the unit of pixels in which a JPEG is coded. A picture with none has been decoded already.
    """

    height: int
    width: int
    top: float = 0
    row_step: float = 1
    left: float = 0
    column_step: float = 1
    mirror_rows: bool = False
    mirror_columns: bool = False
    transposed: bool = False
    mcu_height: int = 0
    mcu_width: int = 0
    zeros_may_be_flat: bool = False
    """Whether zeros can decode to one plain colour. Otherwise they show as a pattern."""
    size_at: int = 0
    scan_end: int = 0
    mcu_bits: int = 0
    """What one MCU takes when it is decoded from zeros."""


class _Zeros(NamedTuple):
    """What a Huffman table makes of zeros, which spell its first code: the bits that one block takes."""

    bits: int
    has_value: bool


def inspect(data: bytes, preprocess: Preprocess, max_pixels: int) -> Layout | None:
    """None for a file that is left to the CPU, which also says what is wrong with it."""
    with suppress(Exception):  # A damaged header raises nearly any type, here or in Pillow.
        found = jpeg.header(data)
        if found and 0 < found.height * found.width <= max_pixels and max(found[:2]) <= _LONGEST_SIDE:
            orientation = pillow.orientation(pillow.open_image(data, max_pixels)) if found.has_metadata else 1
            rows, columns = geometry.window(found.height, found.width, orientation, preprocess)
            turns = geometry.TURNS[orientation]
            fills_crop = (rows.length, columns.length)[:: -1 if turns[2] else 1] == preprocess.fixed_size
            if fills_crop and (coding := _coding(data)) and found.width > coding[1]:
                return Layout._make((*found[:2], rows.start, rows.step, columns.start, columns.step, *turns, *coding))
    return None


def _coding(data: bytes) -> tuple[int, int, bool, int, int, int] | None:
    """The last six fields of a Layout."""
    zeros: dict[int, _Zeros] = {}
    quantised: set[int] = set()
    size_at, channels = 0, b""
    for marker, start, end in jpeg.segments(data):
        if marker == _HUFFMAN:
            zeros |= _read_tables(data[start:end])
        elif marker == _QUANTISATION:
            quantised.update(data[start:end:65])
        elif marker == _BASELINE and data[start] == 8 and not channels:
            size_at, channels = start + 1, data[start + 6 : end]
        elif marker in jpeg.FRAMES or (marker == _RESTARTS and any(data[start:end])):
            return None
        elif marker == _ADOBE and data[start + 11] != 1 and data.startswith(b"Adobe", start):
            return None  # It is not stored as YCbCr.
    names, mcu, scan = channels[::3], _MCU_SIZES.get(channels[1::3]), data[start + 1 : end]
    if not mcu or not b"\1\2\3".startswith(names) or scan[:-3:2] != names or scan[-3:] != b"\0\x3f\0":
        return None
    first_marker = _MARKER.search(data, end)
    if not first_marker or first_marker[0] != jpeg.END or not {*channels[2::3]} <= quantised <= {0, 1, 2, 3}:
        return None
    luma, *chroma = (zeros[tables >> 4].bits + zeros[0x10 | tables & 15].bits for tables in scan[1:-3:2])
    if max([luma, *chroma]) > 8 * _MOST_FILLING:
        return None
    # A DC value drifts the picture to black or white, and an AC value draws the pattern.
    may_be_flat = zeros[scan[1] >> 4].has_value or not zeros[0x10 | scan[1] & 15].has_value
    return *mcu, may_be_flat, size_at, first_marker.start(), luma * math.prod(mcu) // 64 + sum(chroma)


@functools.lru_cache(maxsize=64)
def _read_tables(segment: bytes) -> dict[int, _Zeros]:
    found = {}
    while segment:
        name, counts, symbols = segment[0], segment[1:17], segment[17:]
        used = sum(count << (15 - index) for index, count in enumerate(counts))
        if name & 0xEE or used >= 1 << 16 or sum(counts) > len(symbols):
            raise ValueError("not a baseline Huffman table")
        length = next(index for index, count in enumerate(counts, 1) if count)
        skipped, size = divmod(symbols[0], 16)
        is_dc, ends_block = name < 0x10, not size and skipped < 15
        codes = 1 if is_dc or ends_block else math.ceil(63 / (skipped + 1))
        found[name] = _Zeros((length + size) * codes, bool(size))
        segment = symbols[sum(counts) :]
    return found


def padded_size(layout: Layout) -> tuple[int, int]:
    """The size of `filled`'s picture, in which the last MCUs show whole."""
    height, width = int(layout.height), int(layout.width)
    return height + -height % int(layout.mcu_height), width + -width % int(layout.mcu_width)


def filled(data: bytes, layout: Layout) -> bytes:
    """The file with data that cannot run out."""
    size, at, view = padded_size(layout), int(layout.size_at), memoryview(data)
    mcus = math.prod(size) // (layout.mcu_height * layout.mcu_width)
    zeros = bytes(int((mcus + 2) * layout.mcu_bits) // 8 + 64)
    return b"".join((view[:at], struct.pack(">HH", *size), view[at + 4 : int(layout.scan_end)], zeros, jpeg.END))
