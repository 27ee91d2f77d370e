"""Listening to a channel, and noticing when the connection has silently died."""

import math
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

from ._link import Link, abort

_ROUND = 0.5
_QUIET_ROUNDS = 10  # After so many, Redis is pinged.


class Subscription:
    def __init__(self, link: Link, channel: str) -> None:
        self._link = link
        self._channel = channel
        self._connection: Any = None
        self._quiet = 0

    async def open(self) -> None:
        async def subscribe(client: "Redis[bytes]") -> None:
            if self._connection is None:
                self._connection = client.connection_pool.make_connection()
            await self._connection.send_command("SUBSCRIBE", self._channel)
            await self._connection.read_response()

        self._quiet = 0
        await self._link.run(subscribe)

    async def next(self) -> bytes | None:
        """A message, or `None` after a short while without one."""
        link, connection = self._link, self._connection
        try:
            if self._quiet == _QUIET_ROUNDS:
                await connection.send_command("PING")
            reply = await connection.read_response(timeout=_ROUND)
        except (RedisError, OSError):
            raise link.lost("the connection broke") from None
        self._quiet = 0 if reply else self._quiet + 1
        if self._quiet > _QUIET_ROUNDS + math.ceil(link.timeout / _ROUND):
            raise link.lost("no answer to a ping")
        return bytes(reply[2]) if reply and reply[0] == b"message" else None

    async def close(self) -> None:
        if self._connection is not None:
            await abort(self._connection)
