"""Host patterns and path prefixes, reduced to one spelling."""

import ipaddress
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

import httpx

from .. import _checks

DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}

Segments = tuple[str, ...]
T = TypeVar("T")


def canonical_host(host: str) -> str:
    """One spelling for a host that httpx has already put into ASCII."""
    return ipaddress.ip_address(host).compressed if ":" in host else host.rstrip(".")


def segments(path: str, depth: int = -1) -> Segments:
    """The first `depth` segments of a decoded path, or all of them."""
    parts = path.lower().strip("/").split("/", depth)
    return () if parts == [""] else tuple(parts if depth < 0 else parts[:depth])


def longest_prefix(table: Mapping[Segments, T], path: Segments) -> T:
    """The entry for the longest prefix of `path`. The table must hold `()`."""
    while path not in table:
        path = path[:-1]
    return table[path]


class Pattern(NamedTuple):
    """`[scheme://]host[:port][/prefix]`. The host of a wildcard starts with `*.`."""

    scheme: str | None
    host: str
    port: int | None
    prefix: Segments

    @property
    def wildcard(self) -> bool:
        return self.host.startswith("*")

    @property
    def strength(self) -> tuple[int, ...]:
        return (
            len(self.prefix),
            not self.wildcard,
            len(self.host),
            self.port is not None,
            self.scheme is not None,
        )

    def covers(self, scheme: str, port: int) -> bool:
        return self.scheme in (None, scheme) and self.port in (None, port)


def parse_pattern(text: str) -> Pattern:
    _checks.instance("A host pattern", text, str)
    # Checked first, so that the errors below can quote the pattern.
    if re.search("[@?#]", text):
        raise ValueError("A host pattern takes no userinfo, query or fragment")
    try:
        return _parse(text.strip())
    except (ValueError, httpx.InvalidURL) as error:
        raise ValueError(f"Bad host pattern {text!r}: {error}") from None


def _parse(text: str) -> Pattern:
    scheme, _, rest = text.rpartition("://")
    scheme = scheme.lower()
    if "://" in text and scheme not in DEFAULT_PORTS:
        raise ValueError("the scheme must be http or https")
    authority, _, path = rest.partition("/")
    if authority.count(":") > 1 and not authority.startswith("["):
        authority = f"[{authority}]"
    star = "*." if authority.startswith("*.") else ""
    if "*" in authority.removeprefix(star) + path:
        raise ValueError("* stands only as in *.example.com; default= covers all hosts")
    # A scheme that has no default port keeps httpx from dropping the one given.
    url = httpx.URL(f"pattern://{authority.removeprefix(star)}")
    host = canonical_host(url.raw_host.decode())
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*|[0-9a-f:.]*:[0-9a-f:.]*", host):
        raise ValueError("expected [scheme://]host[:port][/prefix]")
    if url.port is not None and not 0 < url.port < 65536:
        raise ValueError("the port must be from 1 to 65535")
    port = url.port or DEFAULT_PORTS.get(scheme)
    return Pattern(scheme or None, star + host, port, segments(unquote(path)))
