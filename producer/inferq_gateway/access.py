"""Who may call: holders of a token or, with none, programs on this machine that are not web pages."""

import hashlib
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from inferq.errors import InferqError
from inferq_gateway.web import CALLER, OWNER, error_reply

ASSETS = "/docs/assets"
OPEN_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json"})
NEEDS_TOKEN = "Send the header `Authorization: Bearer TOKEN`, with the gateway's INFERQ_TOKEN. `inferq env` prints it."


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Tokens:
    """The gateway's own token, and one for each app. Callers go by their app's name, and by OWNER with the first."""

    def __init__(self, token: str, app_tokens: Sequence[str]) -> None:
        self.of_apps = dict(each.split(":", 1) for each in app_tokens)
        if token in self.of_apps.values():
            raise InferqError("bad_input", "An app in INFERQ_APP_TOKENS has the secret of INFERQ_TOKEN.")
        self._callers = {_digest(secret.encode()): name for name, secret in {OWNER: token, **self.of_apps}.items()}

    def caller(self, authorization: bytes) -> str | None:
        scheme, _, given = authorization.strip().partition(b" ")
        return self._callers.get(_digest(given.strip())) if scheme.lower() == b"bearer" else None


def _digest(secret: bytes) -> bytes:
    """The time that looking this up takes says nothing of the secret."""
    return hashlib.sha256(secret).digest()


class Guard:
    """Answers a request that may not pass, before any of its body is read."""

    def __init__(self, app: ASGIApp, tokens: Tokens | None, origins: Sequence[str]) -> None:
        self._app = app
        self._tokens = tokens
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        caller = scope[CALLER] = self._tokens.caller(headers.get(b"authorization", b"")) if self._tokens else OWNER
        await (self._refusal(scope["path"], headers, caller) or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: dict[bytes, bytes], caller: str | None) -> Response | None:
        is_open = path in OPEN_PATHS or path.startswith(f"{ASSETS}/")
        if self._tokens:
            if is_open or caller is not None:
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
