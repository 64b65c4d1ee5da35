"""What workers may read and write besides the public internet."""

import contextlib
import ipaddress
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from inferq.errors import InferqError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def file_rule(path: Path | str) -> str:
    """The rule that allows this file, or all in this folder."""
    return Path(path).resolve().as_uri()


def path_of(uri: str) -> Path:
    """The path in a `file://` URI."""
    return Path(unquote(uri[len("file://") :].removeprefix("localhost"), errors="surrogateescape"))


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        # These forms reach an IPv4 address, which is then the one that counts.
        inner = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else address.sixtofour
        if inner is not None:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


class Policy:
    """A list of hosts (`cdn.corp`, `*.corp`, `10.0.0.5:8080`), CIDR ranges, and `s3://` and `file://` prefixes."""

    def __init__(self, rules: Iterable[str]) -> None:
        self._files: list[str] = []
        self._s3: list[str] = []
        self._hosts: list[tuple[str, int | None]] = []
        self._networks: list[tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, int | None]] = []
        for rule in rules:
            try:
                self._add(rule)
            except ValueError:
                raise InferqError(
                    "bad_input", f"{rule!r} is not a host, a CIDR range, or an s3:// or file:/// prefix."
                ) from None

    def _add(self, rule: str) -> None:
        if rule.startswith("file:///"):
            return self._files.append(str(path_of(rule).resolve()).rstrip("/") + "/")
        if rule.startswith("s3://") and rule.strip("/") != "s3:":
            return self._s3.append(rule.rstrip("/") + "/")
        with contextlib.suppress(ValueError):
            return self._networks.append((ipaddress.ip_network(rule, strict=False), None))
        parts = urlsplit(rule if rule.startswith(("http://", "https://")) else f"//{rule}")
        if not parts.hostname or parts.path.strip("/") or parts.query or " " in rule or parts.netloc.endswith(":"):
            raise ValueError(rule)
        try:
            return self._networks.append((ipaddress.ip_network(parts.hostname), parts.port))
        except ValueError:
            return self._hosts.append((parts.hostname.rstrip("."), parts.port))

    def allowed_file(self, path: Path) -> str | None:
        """The real path, if that is allowed. Links are followed first, so that none leads out of an allowed folder."""
        if not self._files or not path.is_absolute() or "\0" in str(path):
            return None
        real = os.path.realpath(path)
        return real if any(map(f"{real}/".startswith, self._files)) else None

    def allows_s3(self, uri: str) -> bool:
        return ".." not in uri.split("/") and any(f"{uri}/".startswith(prefix) for prefix in self._s3)

    def allows_host(self, host: str, port: int) -> bool:
        """Whether the name is allowed, whatever its addresses."""
        host = host.lower().rstrip(".")
        return any(
            only in (None, port) and (name in (host, "*") or (name.startswith("*.") and host.endswith(name[1:])))
            for name, only in self._hosts
        )

    def allows_address(self, text: str, port: int) -> bool:
        address = ipaddress.ip_address(text)
        address = getattr(address, "ipv4_mapped", None) or address
        return is_public(address) or self._lists(address, port)

    def names(self, host: str, port: int) -> bool:
        """Whether a rule covers the host as a URL writes it, without looking it up."""
        try:
            return self.allows_host(host, port) or self._lists(ipaddress.ip_address(host), port)
        except ValueError:
            return False

    def _lists(self, address: Address, port: int) -> bool:
        return any(address in net and only in (None, port) for net, only in self._networks)
