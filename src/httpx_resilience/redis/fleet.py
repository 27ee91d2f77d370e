"""The settings of a fleet."""

from typing import Any

from redis.asyncio import Redis

from .. import _checks
from .._settings.provider import Station
from .._upstreams.peers import BaseFleet
from ._address import Address
from ._board import Board
from ._link import Link
from ._member import Member


class Fleet(BaseFleet):
    """The workers that use one Redis server and one prefix.

    Give it to `ResilientTransport(fleet=...)` to share circuits and rate limits.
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

    @property
    def _channel(self) -> str:
        # Redis has one set of channels for all its databases.
        return self._key("news", "v1", str(self._address.database))

    def _peers(self) -> Member:
        return Member(self)

    def _board(self, link: Link) -> Board:
        return Board(link, self._key("circuits", "v1"), self._channel)

    def _key(self, *parts: str) -> str:
        return ":".join((self.prefix, *parts))

    def _link(self, station: Station) -> Link:
        """The link of this transport, loop and process. It closes with them."""
        return station.service((self, Link), self._connect)

    def _connect(self) -> Link:
        """A link that the caller must close."""
        return Link(self._address, self.timeout)
