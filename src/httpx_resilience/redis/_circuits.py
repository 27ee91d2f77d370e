"""Keeps one runtime's circuits in step with the fleet's, in the background."""

import asyncio
import math
from collections.abc import Callable

from .._guards.breaker import AnyState, Open
from .._timers import jitter
from .._upstreams.partition import Partition
from ._board import Board, Entry, Kind, Record, Write
from ._link import Link, Unavailable
from ._seat import RENEWAL, Seat
from ._waiting import wait_for_event

_LONGEST_ASK = 0.25


class Circuits:
    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._seats: dict[str, Seat] = {}
        self._known: dict[str, Entry] = {}
        self._last_orders: dict[str, Entry] = {}  # They outlast their records.
        self._epoch: bytes | None = None
        self._orders: dict[str, Write] = {}  # Given by hand, and yet to reach Redis.
        self._due: set[str] = set()  # Seats that may have something to tell,
        self._restless: set[str] = set()  # and those that are asked at every tick.
        self._wake = asyncio.Event()
        self._talking = asyncio.Lock()  # So that no reading is older than a write.
        self._time: Callable[[], float] = lambda: 0.0  # Until the loop runs.

    def connect(self, link: Link, board: Board) -> None:
        self._link, self._board = link, board
        self._time = asyncio.get_running_loop().time

    def join(self, partition: Partition) -> None:
        name = partition.name
        if name not in self._seats:
            self._seats[name] = Seat(partition, self._worker)
        seat, entry, now = self._seats[name], self._known.get(name), self._time()
        if not seat.shares:
            seat.go_alone()
        if entry is None or name in self._orders or seat.circuit.state.name != "closed":
            return
        record = entry.record
        if record.in_effect and now - entry.written < record.life:
            seat.follow(entry, now)

    def leave(self, partition: Partition) -> None:
        self._seats.pop(partition.name).answer()

    def changed(self, partition: Partition, old: AnyState) -> None:
        seat = self._seats.get(partition.name)
        if seat is not None and seat.note(old, self._time()):
            self._call_on(partition.name)
        self._restless.add(partition.name)

    def steered(self, partition: Partition) -> None:
        kind: Kind = "reset"
        if partition.circuit.forced:
            opened = partition.circuit.state.name == "open"
            kind = "forced_open" if opened else "forced_closed"
        if partition.name in self._seats:
            self._seats[partition.name].forgive()
        self._order(partition.name, Write(Record(kind, self._worker), None))

    def reset(self) -> None:
        names = {n for n, e in self._known.items() if e.record.in_effect}
        for name, seat in self._seats.items():
            seat.forgive()
            if seat.circuit.forced or seat.circuit.state.name != "closed":
                names.add(name)
        for name in names:
            self._order(name, Write(Record("reset", self._worker), None))

    async def ask_to_probe(self, partition: Partition, deadline: float) -> None:
        state, seat = partition.circuit.state, self._seats.get(partition.name)
        if not (isinstance(state, Open) and state.shared and seat is not None):
            return
        now = self._time()
        if state.time_left(now) or seat.asking is not None:
            return
        if not self._link.up:
            seat.go_alone()
            return
        seat.asking = asyncio.get_running_loop().create_future()
        self._call_on(partition.name)
        # Half of the call's time is left for the probe itself, or for a fallback.
        patience = min(_LONGEST_ASK, (deadline - now) / 2)
        await asyncio.wait([seat.asking], timeout=patience)

    def hear(self, message: bytes) -> None:
        name, entry = self._board.news(message)
        if entry is not None and entry.revision > self._revision(name):
            self._learn(name, entry)

    async def catch_up(self) -> int:
        """Take Redis's word for every circuit, and return the size of the fleet."""
        async with self._talking:
            entries, epoch, workers = await self._board.read()
        for name in self._known.keys() - entries.keys():
            self._forget(name, wiped=epoch != self._epoch)
        for name, entry in entries.items():
            if entry is None:
                continue
            order = self._last_orders.get(name)
            if order is not None and entry.revision < order.revision:
                # Redis has come back from a snapshot that predates the order.
                self._orders.setdefault(name, Write(order.record, entry.revision))
            elif entry.revision != self._revision(name):
                self._learn(name, entry)
        self._epoch = epoch
        self._wake.set()
        return workers

    async def keep_telling(self) -> None:
        tick = -math.inf
        while True:
            await wait_for_event(self._wake, tick - self._time())
            if self._time() >= tick:
                tick = self._time() + RENEWAL * jitter.uniform(0.5, 1)
                seats = self._seats
                self._restless = {
                    n for n in self._restless if n in seats and seats[n].restless
                }
                self._due |= self._restless
            await self.tell()

    async def tell(self) -> None:
        """Write all that is due, in one command."""
        async with self._talking:
            due, self._due = self._due, set()
            try:
                await self._write(due)
            except BaseException as error:
                for name in due & self._seats.keys():
                    self._due.add(name)
                    if self._seats[name].asking is not None:
                        self._seats[name].go_alone()
                        self._seats[name].answer()
                if not isinstance(error, Unavailable):
                    raise

    async def _write(self, due: set[str]) -> None:
        if not self._link.up:
            raise Unavailable("The listener finds out when it is back", sent=False)
        orders = dict(self._orders)
        writes, states = dict(orders), {}
        for name in due & self._seats.keys():
            seat = self._seats[name]
            if name in orders:
                self._call_on(name)
            elif record := seat.propose(self._known.get(name), self._time()):
                writes[name] = Write(record, self._revision(name))
                states[name] = seat.circuit.state
            else:
                seat.answer()
        if not writes:
            return
        before = {name: self._revision(name) for name in writes}
        for name, (won, entry) in (await self._board.write(writes)).items():
            if name in orders and self._orders.get(name) is orders[name]:
                del self._orders[name]
            if entry is None:
                self._orders.setdefault(name, Write(writes[name].record, None))
                self._call_on(name)
                continue
            # News that is later still can overtake a reply.
            revision = self._revision(name)
            if revision != before[name] and revision > entry.revision:
                won, entry = False, self._known[name]
            self._settle(name, won, entry, states.get(name))

    def _settle(
        self, name: str, won: bool, entry: Entry, state: AnyState | None
    ) -> None:
        if not won:
            self._learn(name, entry)
            self._call_on(name)
            return
        self._remember(name, entry)
        seat = self._seats.get(name)
        if seat is not None and seat.circuit.state is state:
            seat.confirm(entry, self._time())
            seat.answer()

    def _learn(self, name: str, entry: Entry) -> None:
        self._remember(name, entry)
        seat = self._seats.get(name)
        if seat is None or name in self._orders:
            return
        if self._epoch is None and not entry.record.in_effect:
            return  # It closed before this worker began.
        if entry.record.by == self._worker:
            self._call_on(name)  # The circuit itself may have moved on since.
        else:
            seat.follow(entry, self._time())

    def _remember(self, name: str, entry: Entry) -> None:
        self._known[name] = entry
        if entry.record.forced or entry.record.kind == "reset":
            self._last_orders[name] = entry

    def _forget(self, name: str, wiped: bool) -> None:
        entry, seat = self._known.pop(name), self._seats.get(name)
        if entry.record.forced and wiped:
            self._orders.setdefault(name, Write(entry.record, 0))
        elif seat is None or name in self._orders:
            return
        elif entry.record.forced:  # It was reset so long ago that no record is left.
            seat.follow(entry._replace(record=Record("reset", "")), self._time())
        else:
            seat.go_alone()

    def _revision(self, name: str) -> int:
        return self._known[name].revision if name in self._known else 0

    def _order(self, name: str, write: Write) -> None:
        self._orders[name] = write
        self._wake.set()

    def _call_on(self, name: str) -> None:
        self._due.add(name)
        self._wake.set()
