"""An outbox's letters in Redis. What each operation does there is in `outbox.lua`."""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from .._errors import Unconfirmed
from .._fallbacks.outbox.letter import Letter
from .._fallbacks.outbox.store import Deposit, Outage, OutboxError, Store, Verdict
from .._settings.provider import Station
from ._link import Link, Operation, Unavailable
from ._place import Place

_SCRIPT = files(__package__).joinpath("outbox.lua").read_bytes()
# Beyond the fleet's timeout, for an operation that carries bodies or waits for a disk.
_PATIENCE = 2.0


class OutboxStore(Place):
    """Keeps the letters of an `Outbox` in Redis, where any worker can deliver them.

    A 202 is as durable as the server: set `appendonly yes`, `appendfsync always` and
    `maxmemory-policy noeviction`.

    Attributes:
        fleet: The Redis server and the prefix.
        name: Stores of different names hold different letters.
    """

    _kind = "outbox"

    def _open_outbox(self, station: Station | None) -> Store:
        link = self.fleet._connect() if station is None else self.fleet._link(station)
        return _Session(self._key, link, owns_link=station is None)


class _Session:
    def __init__(self, key: str, link: Link, owns_link: bool) -> None:
        self._key = key
        self._link = link
        self._owns_link = owns_link
        self._me = secrets.token_hex(8)
        self._claiming: asyncio.Task[Any] | None = None

    async def add(self, take: Callable[[], Sequence[Deposit]]) -> list[bool]:
        # A frozen server would carry out the write when it thaws. Finding it frozen
        # first lets the caller have the original error, which is then true.
        await self._run(lambda client: client.ping(), self._link.timeout)
        arguments = [
            value
            for letter, delay, max_bytes in take()
            for value in (*letter[:4], _milliseconds(delay), max_bytes)
        ]
        try:
            fitted = await self._do("add", *arguments, patience=_PATIENCE)
        except OutboxError as error:
            if getattr(error.__cause__, "sent", True):
                raise Unconfirmed(f"{error} during a commit") from error
            raise
        return [bool(fits) for fits in fitted]

    async def hasten(self) -> None:
        await self._run(self._check_persistence, self._link.timeout)
        while await self._do("hasten"):
            pass

    async def upstreams(self) -> list[str]:
        return [_text(name) for name in await self._do("upstreams")]

    async def claim(self, wanted: Mapping[str, int], lease: float) -> list[Letter]:
        counts = [value for pair in wanted.items() for value in pair]
        self._claiming = self._link.spawn(
            self._do("claim", _milliseconds(lease), *counts, patience=_PATIENCE)
        )
        return [_letter(row) for row in await asyncio.shield(self._claiming)]

    async def renew(self, letters: Sequence[Letter], lease: float) -> None:
        await self._do("renew", *(letter.id for letter in letters))

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        arguments: list[str | int] = []
        for letter, outcome, delay in verdicts:
            arguments += letter.id, outcome, _milliseconds(delay)
            arguments += letter.attempts, letter.error or ""
        await self._do("settle", *arguments)

    async def release(self) -> None:
        if self._claiming is not None:
            await asyncio.wait([self._claiming])  # Or it could land after the release.
        await self._do("release")

    async def page(self, after: str) -> list[Letter]:
        return [_letter(row) for row in await self._do("page", after)]

    async def get(self, name: str) -> Letter | None:
        row = await self._do("get", name)
        return row and _letter(row)

    async def requeue(self, names: Sequence[str]) -> int:
        return int(await self._do("requeue", *names))

    async def drop(self, names: Sequence[str]) -> int:
        return int(await self._do("drop", *names))

    async def aclose(self) -> None:
        if self._owns_link:
            await self._link.aclose()

    async def _check_persistence(self, client: "Redis[bytes]") -> None:
        with suppress(ResponseError):  # A login need not be allowed to ask.
            if (await client.info("persistence")).get("aof_enabled") == 0:
                self._link.complain(
                    f"Redis at {self._link.address} has `appendonly no`, so a restart "
                    "loses requests that the outbox has accepted"
                )

    async def _do(self, operation: str, *arguments: Any, patience: float = 0) -> Any:
        values = operation, self._me, *arguments
        result, garbage = await self._run(
            lambda client: client.register_script(_SCRIPT)([self._key], values),
            self._link.timeout + patience,
        )
        for key in garbage:
            self._link.complain(f"Ignoring garbage in the Redis key {_text(key)!r}")
        return result

    async def _run(self, operation: Operation[Any], timeout: float) -> Any:
        try:
            return await self._link.run(operation, timeout)
        except Unavailable as error:
            raise (OutboxError if self._link.up else Outage)(str(error)) from error


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _text(value: bytes) -> str:
    return value.decode(errors="replace")


def _letter(row: Sequence[Any]) -> Letter:
    name, upstream, head, body, age, attempts, error, state = row
    facts = age / 1000, attempts, _text(error) or None
    return Letter(_text(name), _text(upstream), head, body, *facts, state.decode())
