"""Opens files that may be compressed."""

import bz2
import gzip
import lzma
import re
import zlib
from compression import zstd
from typing import IO, Any

SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd)$")
ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(512)
    file.seek(0)
    return start


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """The same object unless it is compressed. A seek backwards decompresses again from the start."""
    start = start_of(file)
    return next((opener(file) for sign, opener in _OPENERS.items() if re.match(sign, start)), file)
