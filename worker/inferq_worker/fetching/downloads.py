"""HTTP downloads under the fetch policy and the limits."""

import asyncio
import errno
import hashlib
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple, Protocol
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.http_exceptions import ContentEncodingError
from yarl import URL

from inferq.concurrency.backoff import Backoff
from inferq.display import over_the_image_limit, printable, redact, size
from inferq.errors import InferqError, WorkerFault
from inferq.settings import Settings
from inferq_worker.fetching.connections import Connections, NotPublic, Unchecked
from inferq_worker.fetching.headers import Cookies, HostHeaders, opts_out
from inferq_worker.work.errors import OriginFault

_ROBOTS = "X-Robots-Tag"
_LOGIN = " Has its signature expired, or does it need a login (INFERQ_FETCH_HEADERS)"
_HINTS = {
    401: f"{_LOGIN}?",
    403: f"{_LOGIN} or a contact in INFERQ_USER_AGENT?",
    407: " Give the proxy's user and password in INFERQ_FETCH_PROXY.",
}
_NOT_UTF8 = re.compile(r"[\udc80-\udcff]")
_REDIRECTS = (300, 301, 302, 303, 307, 308)
_AS_IS = "".join(map(chr, range(0x21, 0x7F)))
OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
"""These come from the worker's own limits, whatever it was reading."""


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
    return InferqError("too_large", over_the_image_limit(name, limit))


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


def shown(url: str) -> str:
    """Its name in messages. A URL with `&amp;` is sent as it is, since many work all the same."""
    return redact(url) + " (with &amp; where & was meant, as in HTML?)" * ("&amp;" in url)


class Downloader:
    def __init__(self, settings: Settings, connections: Connections) -> None:
        self._settings = settings
        self._connections = connections
        self._host_headers = HostHeaders(settings)
        self._backoff = Backoff(0.25, factor=3, tries=settings.download_tries, seconds=settings.download_seconds)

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
        hop, moved_to, cookies, after_tls = name, None, Cookies(), False
        for _ in range(self._settings.download_redirects + 1):
            headers = self._host_headers.of(url, after_tls=after_tls)
            cookies.add_to(headers, url)
            headers.update(condition := _condition(url, unless) if unless else {})
            try:
                response = await self._get(url, headers, hop, sink, is_conditional=bool(condition))
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise explain(error, url, hop) from None
            if response.status == 304:
                return Version(unless, moved_to, is_unchanged=True)
            if response.status not in _REDIRECTS:
                return Version(_validator_of(url, response.headers), moved_to)
            cookies.keep(response, url)
            location, after_tls = response.headers["Location"], after_tls or url.scheme == "https"
            try:
                url = as_given(urljoin(str(url), _escaped(location)))
            except InferqError, ValueError:
                raise denied(name, f"it redirects to {redact(location)}, which is not an http(s) URL") from None
            hop = f"{name}, redirected to {redact(str(url))},"
            moved_to = str(url.with_user(None)).partition("?")[0]  # Its query may be a signature.
        raise InferqError("fetch_failed", f"{name} redirects more than {self._settings.download_redirects} times.")

    async def _get(
        self, url: URL, headers: Mapping[str, str], name: str, sink: Sink, *, is_conditional: bool, unpack: bool = True
    ) -> aiohttp.ClientResponse:
        """Fills `sink`, unless the answer is a redirect or "not modified"."""
        target, settings = url.with_user(None) if "Authorization" in headers else url, self._settings
        try:
            async with self._connections.request("GET", target, headers, auto_decompress=unpack) as response:
                if response.status in _REDIRECTS and response.headers.get("Location"):
                    return response
                if settings.fetch_skip_noai and opts_out(response.headers.getall(_ROBOTS, ()), settings.user_agent):
                    raise InferqError("fetch_denied", f"{name} is marked {_ROBOTS}: noai (INFERQ_FETCH_SKIP_NOAI).")
                if not (is_conditional and response.status == 304):
                    await self._read(response, name, sink)
                return response
        except aiohttp.ClientError as error:
            if not (unpack and _is_about_encoding(error)) or sink.size:
                raise
        # Objects are often stored with a Content-Encoding that they do not have.
        return await self._get(url, headers, name, sink, is_conditional=is_conditional, unpack=False)

    async def _read(self, response: aiohttp.ClientResponse, name: str, sink: Sink) -> None:
        status, limit = response.status, self._settings.max_image_bytes
        if status not in (200, 203) and not (status == 206 and _is_whole(response.headers.get("Content-Range", ""))):
            hint = _HINTS.get(status, "")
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


def _escaped(location: str) -> str:
    """Bytes that are not UTF-8 go back as they came. Browsers take a backslash in a path for a slash."""
    path, mark, query = _NOT_UTF8.sub(lambda found: quote(found[0], errors="surrogateescape"), location).partition("?")
    return path.replace("\\", "/") + mark + query


def _is_whole(content_range: str) -> bool:
    found = re.fullmatch(r"bytes 0-(\d{1,15})/(\d{1,15})", content_range)
    return bool(found and int(found[1]) + 1 == int(found[2]))


def _is_about_encoding(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ContentEncodingError) or _is_about_encoding(error.__cause__))


def explain(error: Exception, url: URL, name: str) -> InferqError:
    """aiohttp's own messages may quote the whole URL, secrets included, so none is passed on."""
    if isinstance(error, OSError) and error.errno in OWN_ERRORS:
        return WorkerFault(f"The worker cannot open a connection: {os.strerror(error.errno or 0)}.")
    if isinstance(error, OSError) and error.errno == errno.EACCES and NotPublic.TEXT in str(error):
        return denied(name, f"{url.raw_host} is not a public address")
    if isinstance(error, Unchecked):
        kind = OriginFault if error.errno == socket.EAI_AGAIN else InferqError
        return kind(
            "fetch_failed",
            f"{name} names a host that the worker cannot look up, and so cannot check. If only the proxy can, add the "
            "host to INFERQ_FETCH_ALLOW.",
        )
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return WorkerFault(f"The worker cannot reach the proxy in INFERQ_FETCH_PROXY: {_reason(error)}.")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        kind = OriginFault if may_pass(error.status) else InferqError
        return kind(
            "fetch_failed", f"The proxy answered {error.status} for {name}.{_HINTS[407] * (error.status == 407)}"
        )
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
        return OriginFault("fetch_failed", f"{name} cannot be reached: {_reason(error)}.")
    if isinstance(error, TimeoutError):
        return OriginFault("timeout", f"{name} did not accept a connection in time.")
    if isinstance(error, aiohttp.ClientResponseError):
        return InferqError("fetch_failed", f"{name} did not answer in valid HTTP.")
    if isinstance(error, aiohttp.ClientError | OSError):
        return OriginFault("fetch_failed", f"{name} closed the connection before the end of the file.")
    return InferqError("bad_input", f"{name} is not a valid URL.")


def _reason(error: OSError) -> str:
    return os.strerror(error.errno or errno.EHOSTUNREACH)


def may_pass(status: int) -> bool:
    return status >= 500 or status in (408, 425, 429)


def retry_after(header: str) -> float | None:
    try:
        return (
            float(int(header))
            if header.isdecimal()
            else max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
        )
    except ValueError, OverflowError:
        return None
