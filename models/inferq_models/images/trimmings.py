"""Rewrites a file without the parts that hold no pixels, for when a decoder stumbles over one of those."""

import zlib

from inferq_models.images import jpeg

_PNG, _PNG_END = b"\x89PNG\r\n\x1a\n", b"\0\0\0\0IEND\xaeB`\x82"
_PNG_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf")
_WEBP_DROPPED = (b"XMP ", b"ICCP")
_APP0, _COMMENT = 0xE0, 0xFE


def is_unended_png(data: bytes) -> bool:
    return data.startswith(_PNG) and data.rfind(b"IEND") < 0


def trimmed(data: bytes) -> bytes:
    """A picture that is cut short stays so."""
    if data.startswith(_PNG):
        return _png(data)
    if data.startswith(b"RIFF") and data.startswith(b"WEBPVP8X", 8):
        return _webp(data)
    return _jpeg(data) if data.startswith(b"\xff\xd8\xff") else data


def _png(data: bytes) -> bytes:
    """Only chunks that match their checksum stay, since zeros in place of the rest can inflate to rows."""
    view, at, kept = memoryview(data), len(_PNG), [_PNG]
    while (end := at + 8 + int.from_bytes(data[at : at + 4])) <= len(data) and (
        kind := data[at + 4 : at + 8]
    ).isalpha():
        if kind in _PNG_KEPT:
            checksum = zlib.crc32(view[at + 4 : end]).to_bytes(4)
            if checksum.startswith(data[end : end + 4]):
                kept += [data[at:end], checksum]
            elif kind != b"eXIf":
                break
        at = end + 4
    return b"".join([*kept, _PNG_END])


def _webp(data: bytes) -> bytes:
    at, kept = 12, [b"WEBP"]
    while (end := at + 8 + int.from_bytes(data[at + 4 : at + 8], "little")) <= len(data) and data[at]:
        if data[at : at + 4] not in _WEBP_DROPPED:
            kept += [data[at:end], bytes(end % 2)]
        at = end + end % 2
    return b"".join([b"RIFF", sum(map(len, kept)).to_bytes(4, "little"), *kept])


def _jpeg(data: bytes) -> bytes:
    kept, at = [], 0
    for marker, start, end in jpeg.segments(data):
        is_needed = data.startswith((b"JFIF", b"Exif", b"Adobe"), start) and end - start >= 12
        if _APP0 <= marker <= _COMMENT and not is_needed:
            kept.append(data[at : start - 4])
            at = end
    return b"".join([*kept, data[at:]])
