"""Renders users' values for messages, logs and records."""

import re

_CREDENTIALS = re.compile(r"(?<=//)[^/?#]*@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, limit: int = 2000) -> str:
    """Shortens `text` and escapes what a terminal would obey or UTF-8 cannot hold."""
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text[:limit])
    return shown + "..." if len(text) > limit else shown


def storable(text: str) -> str:
    """Escapes what UTF-8 cannot hold, such as the bytes of a file name in another encoding."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def redact(url: str) -> str:
    """Drops the parts of a URL where secrets travel: user, password, query and fragment."""
    return printable(_QUERY.sub("?...", _CREDENTIALS.sub("", url)), 300)


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count:.0f} bytes"
