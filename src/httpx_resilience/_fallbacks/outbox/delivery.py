"""The loop that claims letters, at a pace that each upstream can bear."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING

import httpx

from ..._chores import Chores
from ..._events import LetterSettled, logger
from ..._settings.provider import Station
from ..._timers import call_at
from . import courier
from .letter import Letter
from .mocking import MOCKED, under_respx
from .store import Outage, OutboxError, Store, Verdict

if TYPE_CHECKING:
    from .provider import Outbox

LEASE = 5.0
_SLOWEST_POLL, _FASTEST_POLL = 1.0, 0.01


class _Lane:
    """One upstream's pace: one more at a time for each good round, half on trouble."""

    def __init__(self) -> None:
        self.window = 1.0
        self.in_flight = 0
        self.has_more = True  # Once false, the lane waits for the next poll.
        self.rests_until = -math.inf

    def room(self, now: float) -> int:
        ready = self.has_more and now >= self.rests_until
        return max(0, int(self.window) - self.in_flight) if ready else 0

    def speed_up(self, concurrency: int) -> None:
        self.window = min(concurrency, self.window + 1 / self.window)

    def slow_down(self, now: float, rest: float) -> None:
        if self.window < 2:
            self.has_more = False
        self.window = max(1, self.window / 2)
        self.rests_until = max(self.rests_until, now + rest)


class Delivery:
    def __init__(
        self,
        store: Store,
        station: Station,
        outbox_for: Callable[[httpx.Request], "Outbox"],
        complain: Callable[[str, Exception | None], None],
    ) -> None:
        self._store = store
        self._station = station
        self._outbox_for = outbox_for
        self._complain = complain
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[str, _Lane] = {}
        self._held: dict[str, Letter] = {}  # Claimed, and not yet settled.
        self._verdicts: list[Verdict] = []
        self._chores = Chores()
        self._news = asyncio.Event()
        self._interval = _SLOWEST_POLL
        self._poll_at = self._renewed_at = -math.inf
        self._hastened = self._claimed = False
        self._chores.start(self._run(), Context())

    def look_every(self, seconds: float) -> None:
        self._interval = max(_FASTEST_POLL, min(self._interval, seconds))

    async def aclose(self) -> None:
        self._chores.cancel()
        await self._chores.finish()
        if self._claimed:
            with suppress(OutboxError):  # The leases end by themselves.
                await self._settle()
                await self._store.release()

    async def _run(self) -> None:
        while True:
            self._news.clear()
            try:
                await self._round()
            except Exception as error:
                bug = None if isinstance(error, OutboxError) else error
                if not isinstance(error, Outage):
                    self._complain(f"Deliveries are held up. {error}", bug)
                self._poll_at = self._loop.time() + self._interval
                self._news.clear()
            timer = call_at(self._loop, self._poll_at, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()

    async def _round(self) -> None:
        await self._settle()
        now = self._loop.time()
        if self._held and now >= self._renewed_at + LEASE / 5:
            await self._store.renew(list(self._held.values()), LEASE)
            self._renewed_at = now
        # A timer may fire a hair early, and uvloop's clock moves in milliseconds.
        if now + 0.001 >= self._poll_at:
            self._poll_at = now + self._interval
            await self._poll()

        now, mocked = self._loop.time(), under_respx()
        wanted = {
            name: room
            for name, lane in self._lanes.items()
            if (room := lane.room(now)) and (mocked or not name.endswith(MOCKED))
        }
        if wanted:
            await self._claim(wanted)

    async def _settle(self) -> None:
        if verdicts := self._verdicts[:]:
            await self._store.settle(verdicts)
            del self._verdicts[: len(verdicts)]
            for verdict in verdicts:
                del self._held[verdict.letter.id]

    async def _poll(self) -> None:
        if not self._hastened:
            await self._store.hasten()
            self._hastened = True
        due, now = set(await self._store.upstreams()), self._loop.time()
        for name in due:
            self._lanes.setdefault(name, _Lane()).has_more = True
        self._lanes = {
            name: lane
            for name, lane in self._lanes.items()
            if name in due or lane.in_flight or now < lane.rests_until
        }

    async def _claim(self, wanted: dict[str, int]) -> None:
        self._claimed = True
        for letter in await self._store.claim(wanted, LEASE):
            wanted[letter.upstream] -= 1
            if letter.id not in self._held:  # Our own lease may have run out.
                self._held[letter.id] = letter
                lane = self._lanes[letter.upstream]
                lane.in_flight += 1
                self._chores.start(self._deliver(letter, lane), Context())
        for name, missing in wanted.items():
            if missing:
                self._lanes[name].has_more = False

    async def _deliver(self, letter: Letter, lane: _Lane) -> None:
        opened = letter.open()
        if opened is None:
            report = courier.dead(letter, "unreadable")
        else:
            outbox = self._outbox_for(opened.request)
            report = await courier.deliver(letter, opened, outbox, self._station)
            if report.verdict.outcome == "delivered":
                lane.speed_up(outbox.concurrency)
        if report.trouble is not None:
            lane.slow_down(self._loop.time(), report.trouble)
        lane.in_flight -= 1
        self._verdicts.append(report.verdict)
        self._news.set()
        self._tell(report)

    def _tell(self, report: courier.Report) -> None:
        letter, outcome, _ = report.verdict
        name = letter.upstream.removesuffix(MOCKED)
        if report.bug is not None:
            self._complain(f"A delivery to {name} raised {letter.error}", report.bug)
        if report.unrestored:
            lacked = f"{report.unrestored}, which auth= did not restore"
            self._complain(f"A letter was delivered to {name} without {lacked}", None)
        if outcome == "dead":
            logger.error("Letter %s for %s is dead: %s", letter.id, name, letter.error)
        self._station.emit(LetterSettled(name, outcome, letter.age))
