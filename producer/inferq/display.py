"""Renders users' values for messages, logs and records."""

import re
import signal

from inferq.locations import NO_SCHEME, lacks_scheme

_CREDENTIALS = re.compile(r"(?<=//)[^/?#]*@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_PARAMETERS = re.compile(r"[?#][^/=]*=.*", re.DOTALL)
_WEB_ADDRESS = re.compile(r"\s*(?!s3:|file:)[a-z][a-z0-9+.-]*:/", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, limit: int = 2000) -> str:
    """Shortens `text` and escapes what a terminal would obey or UTF-8 cannot hold."""
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text[:limit])
    return shown + "..." if len(text) > limit else shown


def storable(text: str) -> str:
    """Escapes what UTF-8 cannot hold, such as the bytes of a file name in another encoding."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def redact(url: str) -> str:
    """Drops the parts of a URL where secrets travel: user, password, query and fragment.

    A file's name keeps its ? and #, unless parameters follow.
    """
    if url[:5].lower() == "data:":
        return printable(url[:80].partition(",")[0]) + ",..."
    secret = _QUERY if _WEB_ADDRESS.match(url) or lacks_scheme(url) else _PARAMETERS
    return printable(secret.sub("?...", _CREDENTIALS.sub("", url)[:1000]), 300)


def no_such_source(name: str) -> str:
    remedy = f" {NO_SCHEME}" if lacks_scheme(name) else ""
    return f"{redact(name) or 'An empty name'} is neither a URL nor a file or folder.{remedy}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count:.0f} bytes"


def over_the_image_limit(name: str, limit: int) -> str:
    return f"{name} is over the limit of {size(limit)} (INFERQ_MAX_IMAGE_BYTES)."


def exit_status(status: int) -> str:
    """That of a child process, as `subprocess` gives it."""
    return signal.Signals(-status).name if status < 0 else f"status {status}"
