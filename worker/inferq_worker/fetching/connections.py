"""Sends HTTP requests under the fetch policy, directly or through a proxy."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from inferq.policy import Policy
from inferq.settings import Settings

_HEADERS = {"Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}


class NotPublic(OSError):
    """The policy forbids the address. aiohttp may merge several of these into one OSError, which keeps the text."""

    TEXT = "inferq: not a public address"

    def __init__(self) -> None:
        super().__init__(errno.EACCES, self.TEXT)


class Unchecked(OSError):
    """A name that would go to the proxy has no address here that the policy could judge."""


class Connections:
    def __init__(self, settings: Settings, policy: Policy, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._policy = policy
        self._direct = Policy(settings.fetch_no_proxy)
        self._resolver = resolver
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    def proxy_for(self, url: URL) -> str | None:
        proxy = self._settings.fetch_proxy
        return None if proxy is None or self._direct.names(url.raw_host or "", url.port or 0) else proxy

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, url: URL, headers: Mapping[str, str] | None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One request, whose redirect is not followed. A host that is allowed by name may have any address."""
        proxy, checked = self.proxy_for(url), self._policy.allows_host(url.raw_host or "", url.port or 0)
        if proxy and not checked:
            await self._check_addresses(url.raw_host or "", url.port or 0)
        session = self._session(guarded=not (checked or proxy))
        async with session.request(
            method, url, headers=headers, proxy=proxy, allow_redirects=False, **options
        ) as reply:
            yield reply

    async def _check_addresses(self, host: str, port: int) -> None:
        """The proxy may connect to any of the host's addresses, so all must be allowed."""
        try:
            addresses = [str(ipaddress.ip_address(host))]
        except ValueError:
            # A proxy may read such a host as a number, or unescape it, where the resolver here does not.
            if "%" in host or host.rstrip(".").rpartition(".")[2].isdecimal():
                raise NotPublic from None
            try:
                found = await (self._resolver or aiohttp.ThreadedResolver()).resolve(host, port, socket.AF_UNSPEC)
            except OSError as error:
                raise Unchecked(error.errno, error.strerror) from None
            addresses = [each["host"] for each in found]
        if not addresses or not all(self._policy.allows_address(each, port) for each in addresses):
            raise NotPublic

    def _session(self, *, guarded: bool) -> aiohttp.ClientSession:
        """A guarded one checks each address as it connects."""
        if guarded not in self._sessions:
            connector = aiohttp.TCPConnector(
                limit=0, resolver=self._resolver, socket_factory=self._guarded_socket if guarded else None
            )
            self._sessions[guarded] = aiohttp.ClientSession(
                connector=connector,
                headers={"User-Agent": self._settings.user_agent, **_HEADERS},
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
                read_bufsize=1 << 18,
                max_line_size=1 << 16,
                max_field_size=1 << 16,
                max_headers=1024,
            )
        return self._sessions[guarded]

    def _guarded_socket(self, info: Any) -> socket.socket:
        family, kind, protocol, _, address = info
        if not self._policy.allows_address(address[0], address[1]):
            raise NotPublic
        return socket.socket(family, kind, protocol)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()
