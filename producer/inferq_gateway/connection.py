"""uvicorn's HTTP connection, made to send the head and the body of a small reply in one write."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SMALL = 16 * 1024


class Connection(HttpToolsProtocol):
    """A write, with the wake-up of the caller that it causes, costs an eighth of a small request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Joining(transport)))


class _Joining:
    """Keeps a small write until the next, or until this turn of the event loop is over."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._kept = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._kept or len(data) > _SMALL:
            self._flush(data)
        else:
            self._kept = data
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self, more: bytes = b"") -> None:
        kept, self._kept = self._kept, b""
        if (kept or more) and not self._transport.is_closing():
            self._transport.writelines((kept, more))

    def close(self) -> None:
        self._flush()
        self._transport.close()
