"""The settings of a fleet."""

from typing import Any

from redis.asyncio import Redis

from .. import _checks
from .._settings.provider import Host
from ._address import Address
from ._link import Link


class Fleet:
    """The workers that use one Redis server and one prefix.

    Building it connects to nothing, so it can be made at import and before a fork.

    Args:
        redis: A `redis://`, `rediss://` or `unix://` URL, or a `redis.asyncio.Redis`.
            A client lends its address, login and TLS settings. Its own connections are
            neither used nor closed.
        prefix: Starts the name of every key. Services that must not share need
            different ones.
        timeout: Seconds after which a silent Redis counts as unavailable.
    """

    def __init__(
        self,
        redis: "str | Redis[Any]",
        *,
        prefix: str = "httpx-resilience",
        timeout: float = 0.5,
    ) -> None:
        _checks.instance("Fleet.prefix", prefix, str)
        _checks.number("Fleet.timeout", timeout)
        self._address = Address(redis)
        self.prefix = prefix.strip().rstrip(":")
        self.timeout = timeout
        if not self.prefix:
            raise ValueError(f"Fleet.prefix must name something, not {prefix!r}")

    def __repr__(self) -> str:
        return f"<Fleet {self._address} prefix={self.prefix!r}>"

    @property
    def _identity(self) -> tuple[str, str]:
        return str(self._address), self.prefix

    def _key(self, *parts: str) -> str:
        return ":".join((self.prefix, *parts))

    def _link(self, host: Host) -> Link:
        """The link of this transport, loop and process. It closes with them."""
        return host.service((self, Link), self._connect)

    def _connect(self) -> Link:
        """A link that the caller must close."""
        return Link(self._address, self.timeout)
