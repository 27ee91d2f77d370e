"""One runtime as a member of a fleet: its background tasks, from start to close."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from .._events import logger
from .._guards.rate_limit import TokenBucket
from .._settings.protections import RateLimit
from .._settings.provider import Station
from .._timers import jitter
from ._board import worker_name
from ._circuits import Circuits
from ._link import Unavailable, stop
from ._rates import Rates
from ._subscription import Subscription
from ._waiting import wait_for_event

if TYPE_CHECKING:
    from .fleet import Fleet

_RECONNECT = 0.5
_LONGEST_START = 0.25
_CATCH_UP = 60.0  # News cannot tell of a flushed database or an expired record.


class Member(Circuits):
    """Implements `Peers`."""

    def __init__(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        worker = worker_name()
        super().__init__(worker)
        self._rates = Rates(worker, fleet._channel)
        self._tried = asyncio.Event()  # To read the circuits, at least once.

    def start(self, station: Station) -> None:
        link = self._fleet._link(station)
        self._subscription = Subscription(link, self._fleet._channel)
        self.connect(link, self._fleet._board(link))
        jobs = (
            self._listen,
            self.keep_telling,
            lambda: self._rates.keep_bidding(link),
        )
        self._tasks = {link.spawn(_persist(job)) for job in jobs}
        station.service(self, lambda: self)

    async def ready(self) -> None:
        if not self._tried.is_set():
            await wait_for_event(self._tried, _LONGEST_START)
            self._tried.set()

    def bucket(self, name: str, settings: RateLimit) -> TokenBucket:
        return self._rates.bucket(self._fleet._key("rate", "v1", name), settings)

    async def aclose(self) -> None:
        await stop(self._tasks)
        try:
            await self.tell()  # A script may force a circuit, and then exit.
            with contextlib.suppress(Unavailable):
                await self._rates.give_up(self._link)
        finally:
            await self._subscription.close()

    async def _listen(self) -> None:
        with contextlib.suppress(Unavailable):
            await self._subscription.close()
            await self._subscription.open()
            time, due = asyncio.get_running_loop().time, 0.0
            while self._link.up:
                if time() >= due:
                    # After a restart of Redis, the others may not be back yet.
                    workers = await self.catch_up()
                    self._rates.workers = max(self._rates.workers, workers)
                    self._tried.set()
                    due = time() + _CATCH_UP * jitter.uniform(0.75, 1.25)
                message = await self._subscription.next()
                if message is not None:
                    self.hear(message)
        self._tried.set()


async def _persist(job: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await job()
        except Exception:
            logger.exception("Sharing with the fleet failed, and starts again")
        await asyncio.sleep(_RECONNECT * jitter.uniform(0.5, 1))
