"""The headers of a download: those that settings name for a host, cookies, and an origin's wish to be left out."""

import re
from collections.abc import Iterable

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from inferq.policy import Policy
from inferq.settings import Settings

_OPT_OUTS = {"noai", "noimageai"}
_WITH_A_VALUE = re.compile(r"unavailable_after|max-[\w-]+")


class HostHeaders:
    def __init__(self, settings: Settings) -> None:
        self._rules = [(rule, Policy([rule]), headers) for rule, headers in settings.fetch_headers.items()]

    def of(self, url: URL, *, after_tls: bool) -> CIMultiDict[str]:
        """A redirect from https to http gets none, since anyone on the way could read them."""
        found: CIMultiDict[str] = CIMultiDict()
        for rule, hosts, headers in self._rules:
            is_safe = url.scheme == "https" or not (after_tls or rule.startswith("https://"))
            if is_safe and hosts.names(url.raw_host or "", url.port or 0):
                found.update(headers)
        return found


class Cookies:
    """They last for one download, and each goes only where a browser would send it."""

    def __init__(self) -> None:
        self._jar: aiohttp.CookieJar | None = None

    def keep(self, response: aiohttp.ClientResponse, url: URL) -> None:
        if "Set-Cookie" in response.headers:
            self._jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False) if self._jar is None else self._jar
            self._jar.update_cookies_from_headers(response.headers.getall("Set-Cookie"), url)

    def add_to(self, headers: CIMultiDict[str], url: URL) -> None:
        if self._jar and (cookies := self._jar.filter_cookies(url)):
            pairs = [f"{name}={each.coded_value}" for name, each in cookies.items()]
            headers["Cookie"] = "; ".join([*headers.getall("Cookie", ()), *pairs])


def opts_out(robots_tags: Iterable[str], user_agent: str) -> bool:
    """Whether one says noai to all, or to this agent. In `otherbot: noai`, a name limits what follows it."""
    own = re.split(r"[/ ]", user_agent.lower())[0]
    for tag in robots_tags:
        applies = True
        for part in tag.lower().split(","):
            agent, colon, rule = part.partition(":")
            if colon and not _WITH_A_VALUE.fullmatch(agent.strip()) and len(agent.split()) == 1:
                applies = agent.strip() in (own, "*")
            if applies and _OPT_OUTS.intersection((rule if colon else part).split()):
                return True
    return False
