"""Who may call: holders of the token or, with none, programs on this machine that are not web pages."""

import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from inferq.errors import InferqError
from inferq_gateway.web import error_reply

ASSETS = "/docs/assets"
OPEN_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json"})
NEEDS_TOKEN = "Send the header `Authorization: Bearer TOKEN`, with the gateway's INFERQ_TOKEN. `inferq env` prints it."


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def bears(authorization: bytes, token: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token)


class Guard:
    """Answers a request that may not pass, before any of its body is read."""

    def __init__(self, app: ASGIApp, token: str | None, origins: Sequence[str]) -> None:
        self._app = app
        self._token = token.encode() if token else None
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope["path"], dict(scope["headers"])) or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: dict[bytes, bytes]) -> Response | None:
        is_open = path in OPEN_PATHS or path.startswith(f"{ASSETS}/")
        if self._token:
            if is_open or bears(headers.get(b"authorization", b""), self._token):
                return None
            return error_reply(path, InferqError("forbidden", NEEDS_TOKEN), 401)
        host, origin = headers.get(b"host", b"localhost").decode("latin-1"), headers.get(b"origin")
        if not _names_loopback(host):
            reason = "A gateway without a token answers only to localhost and loopback addresses."
        elif origin is not None and not self._admits(origin.decode("latin-1"), host):
            reason = "A gateway without a token refuses web pages, but for those in INFERQ_CORS_ORIGINS."
        # A browser sends no Origin for an image or a link, though it does say where they come from.
        elif origin is None and not is_open and headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            reason = "A gateway without a token refuses links and embeds from other sites."
        else:
            return None
        return error_reply(path, InferqError("forbidden", reason))

    def _admits(self, origin: str, host: str) -> bool:
        return origin == f"http://{host}" or origin in self._origins or "*" in self._origins


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
