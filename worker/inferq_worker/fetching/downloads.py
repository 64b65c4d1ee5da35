"""HTTP downloads under the fetch policy and the limits."""

import asyncio
import errno
import hashlib
import os
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from inferq.concurrency.backoff import Backoff
from inferq.display import printable, redact, size
from inferq.errors import InferqError, WorkerFault
from inferq.policy import Policy
from inferq.settings import Settings
from inferq_worker.work.errors import OriginFault

_HEADERS = {"User-Agent": "inferq", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}
_REDIRECTS = (301, 302, 303, 307, 308)
_AS_IS = "".join(map(chr, range(0x21, 0x7F)))
OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
"""These come from the worker's own limits, whatever it was reading."""
_DENIED = "inferq: not a public address"


class Version(NamedTuple):
    """What a download says of itself. Given back as `unless`, the `validator` spares the download of the same file."""

    validator: str = ""
    moved_to: str | None = None
    is_unchanged: bool = False


def validator(address: str, header: str, value: str) -> str:
    """It holds for one address only: a placeholder that a URL now redirects to may well be "not modified"."""
    return f"{hashlib.blake2b(address.encode(), digest_size=6).hexdigest()} {header} {value}"


def _validator_of(url: URL, headers: Mapping[str, str]) -> str:
    """A time of modification counts once its second is over, since the file might change again within that."""
    etag, modified = headers.get("ETag"), headers.get("Last-Modified")
    header, value = (
        ("If-None-Match", etag) if etag else ("If-Modified-Since", modified != headers.get("Date") and modified)
    )
    is_usable = value and len(value) < 256 and value.isascii() and value.isprintable()
    return validator(str(url), header, value) if value and is_usable else ""


def _condition(url: URL, unless: str) -> dict[str, str]:
    _, header, value = [*unless.split(" ", 2), "", ""][:3]
    return {header: value} if header.startswith("If-") and unless == validator(str(url), header, value) else {}


class Sink(Protocol):
    size: int

    def write(self, chunk: bytes) -> None: ...

    def clear(self) -> None: ...


def too_large(name: str, limit: int) -> InferqError:
    return InferqError("too_large", f"{name} is over the limit of {size(limit)} (INFERQ_MAX_IMAGE_BYTES).")


def denied(name: str, what: str) -> InferqError:
    return InferqError(
        "fetch_denied", f"{name} was not fetched: {what}. To allow it, add it to the workers' INFERQ_FETCH_ALLOW."
    )


def as_given(text: str) -> URL:
    """The URL with nothing requoted, as signatures need. Only what HTTP cannot carry is escaped."""
    try:
        parts = urlsplit(text)
        authority = parts.netloc if parts.netloc.isascii() else URL(f"//{parts.netloc}").raw_authority
        rest = text.partition(f"//{parts.netloc}")[2].partition("#")[0]
        url = URL(f"{parts.scheme}://{authority}{quote(rest, safe=_AS_IS)}", encoded=True)
        if parts.scheme in ("http", "https") and url.raw_host and url.port and " " not in authority:
            return url
    except ValueError:
        pass
    raise InferqError("bad_input", f"{redact(text)!r} is not a valid http(s) or s3 URL.")


class Downloader:
    def __init__(self, settings: Settings, policy: Policy, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._policy = policy
        self._resolver = resolver
        self._backoff = Backoff(0.25, factor=3, tries=settings.download_tries, seconds=settings.download_seconds)
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    def session_for(self, url: URL) -> aiohttp.ClientSession:
        """A session that checks each address as it connects, unless the host is allowed by name."""
        trusted = self._policy.allows_host(url.raw_host or "", url.port or 0)
        if trusted not in self._sessions:
            connector = aiohttp.TCPConnector(
                limit=0, resolver=self._resolver, socket_factory=None if trusted else self._guarded_socket
            )
            self._sessions[trusted] = aiohttp.ClientSession(
                connector=connector,
                headers=_HEADERS,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
                read_bufsize=1 << 18,
                max_line_size=1 << 16,
                max_field_size=1 << 16,
            )
        return self._sessions[trusted]

    def _guarded_socket(self, info: Any) -> socket.socket:
        family, kind, protocol, _, address = info
        if not self._policy.allows_address(address[0], address[1]):
            raise OSError(errno.EACCES, _DENIED)
        return socket.socket(family, kind, protocol)

    async def download(
        self, url: URL, name: str, sink: Sink, on_fault: Callable[[OriginFault], None], unless: str = ""
    ) -> Version:
        """Fills `sink`, trying again after faults that may pass, all within the time limit."""
        settings = self._settings

        async def attempt() -> Version:
            sink.clear()
            try:
                return await self._follow(url, name, sink, unless)
            except OriginFault as fault:
                on_fault(fault)
                raise

        try:
            async with asyncio.timeout(settings.download_seconds):
                return await self._backoff.retry(attempt)
        except TimeoutError:
            what = f"had sent only {size(sink.size)}" if sink.size else "had not answered"
            late = OriginFault(
                "timeout", f"{name} {what} after {settings.download_seconds:g} s (INFERQ_DOWNLOAD_SECONDS)."
            )
            on_fault(late)
            raise late from None

    async def _follow(self, url: URL, name: str, sink: Sink, unless: str) -> Version:
        shown, moved_to = name, None
        for _ in range(self._settings.download_redirects + 1):
            condition = _condition(url, unless) if unless else None
            try:
                async with self.session_for(url).get(url, allow_redirects=False, headers=condition) as response:
                    location = response.headers.get("Location")
                    if condition and response.status == 304:
                        return Version(unless, moved_to, is_unchanged=True)
                    if response.status not in _REDIRECTS or not location:
                        await self._read(response, shown, sink)
                        return Version(_validator_of(url, response.headers), moved_to)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise explain(error, url, shown) from None
            try:
                url = as_given(urljoin(str(url), location.encode(errors="surrogateescape").decode(errors="replace")))
            except (InferqError, ValueError):
                raise denied(name, f"it redirects to {redact(location)}, which is not an http(s) URL") from None
            shown = f"{name}, redirected to {redact(str(url))},"
            moved_to = str(url.with_user(None)).partition("?")[0]  # Its query may be a signature.
        raise InferqError("fetch_failed", f"{name} redirects more than {self._settings.download_redirects} times.")

    async def _read(self, response: aiohttp.ClientResponse, name: str, sink: Sink) -> None:
        status, limit = response.status, self._settings.max_image_bytes
        if status not in (200, 203):
            hint = " Does it need a login, or has its signature expired?" if status in (401, 403) else ""
            message = f"{name} answered {status} {printable(response.reason or '', 60)}".rstrip() + f".{hint}"
            if not may_pass(status):
                raise InferqError("fetch_failed", message)
            fault = OriginFault("fetch_failed", message)
            fault.status, fault.wait = status, retry_after(response.headers.get("Retry-After", ""))
            raise fault
        if (response.content_length or 0) > limit:
            raise too_large(name, limit)
        while chunk := await response.content.readany():
            if sink.size + len(chunk) > limit:
                raise too_large(name, limit)
            sink.write(chunk)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()


def explain(error: Exception, url: URL, name: str) -> InferqError:
    """aiohttp's own messages may quote the whole URL, secrets included, so none is passed on."""
    if isinstance(error, OSError) and error.errno in OWN_ERRORS:
        return WorkerFault(f"The worker cannot open a connection: {os.strerror(error.errno or 0)}.")
    if isinstance(error, aiohttp.InvalidURL):
        return denied(name, "its host is not a name or an address in the usual form")
    if isinstance(error, aiohttp.ClientSSLError):
        reason = getattr(error.__cause__, "verify_message", None) or getattr(error.__cause__, "reason", "")
        kind = OriginFault if isinstance(error.__cause__, ssl.SSLEOFError) else InferqError
        return kind("fetch_failed", f"{name} has no valid TLS connection: {reason}.")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        kind = OriginFault if error.os_error.errno == socket.EAI_AGAIN else InferqError
        return kind("fetch_failed", f"{name} names a host that was not found.")
    if isinstance(error, aiohttp.ClientConnectorError):
        if _DENIED in str(error.os_error) and error.errno == errno.EACCES:
            return denied(name, f"{url.raw_host} is not a public address")
        return OriginFault(
            "fetch_failed", f"{name} cannot be reached: {os.strerror(error.errno or errno.EHOSTUNREACH)}."
        )
    if isinstance(error, TimeoutError):
        return OriginFault("timeout", f"{name} did not accept a connection in time.")
    if isinstance(error, aiohttp.ClientResponseError):
        return InferqError("fetch_failed", f"{name} did not answer in valid HTTP.")
    if isinstance(error, aiohttp.ClientError | OSError):
        return OriginFault("fetch_failed", f"{name} closed the connection before the end of the file.")
    return InferqError("bad_input", f"{name} is not a valid URL.")


def may_pass(status: int) -> bool:
    return status >= 500 or status in (408, 425, 429)


def retry_after(header: str) -> float | None:
    try:
        return (
            float(int(header))
            if header.isdecimal()
            else max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
        )
    except (ValueError, OverflowError):
        return None
