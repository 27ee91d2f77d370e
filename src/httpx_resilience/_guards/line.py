"""Waiting for a slot or a token. Every step takes constant time."""

import asyncio
import enum
import math
from collections import OrderedDict
from collections.abc import Callable

from .._timers import call_at


class Verdict(enum.Enum):
    ADMITTED = enum.auto()
    FULL = enum.auto()  # It could not join the line.
    DISPLACED = enum.auto()  # A waiter of a higher rank took its place.
    TIMED_OUT = enum.auto()
    DISMISSED = enum.auto()  # The whole line was sent away.


_Waiters = OrderedDict[asyncio.Future[Verdict], float]


class Line:
    """Waiters by rank, each with its deadline. No rank is kept while it is empty."""

    __slots__ = ("size", "_ranks", "_joined", "_give_back")

    def __init__(
        self, joined: Callable[[], None], give_back: Callable[[], None]
    ) -> None:
        """`give_back` undoes a grant that a cancellation beat."""
        self._joined = joined
        self._give_back = give_back
        self.size = 0
        self._ranks: dict[int, _Waiters] = {}

    def top_rank(self) -> int:
        return max(self._ranks)

    def ahead_of(self, rank: int) -> int:
        return sum(len(waiters) for r, waiters in self._ranks.items() if r >= rank)

    async def wait(self, rank: int, deadline: float, until: float) -> Verdict:
        """Wait for a verdict, until the time `until`."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[Verdict] = loop.create_future()
        if rank not in self._ranks:
            self._ranks[rank] = OrderedDict()
        self._ranks[rank][waiter] = deadline
        self.size += 1
        timer = None
        if until < math.inf:
            timer = call_at(loop, until, self._tell, rank, waiter, Verdict.TIMED_OUT)
        self._joined()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self._tell(rank, waiter, Verdict.DISMISSED)
            elif waiter.result() is Verdict.ADMITTED:
                self._give_back()
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def grant(self, hopeless_before: float = -math.inf) -> bool:
        """Admit one waiter of the top rank. `False`: that one had been cancelled.

        It is the oldest, unless its deadline is before `hopeless_before`. Under
        overload the oldest waiters would get their slot only to run out of time in it,
        and nobody would finish. So then it is the newest.
        """
        rank = max(self._ranks)
        waiters = self._ranks[rank]
        waiter = next(iter(waiters))
        if waiters[waiter] < hopeless_before:
            waiter = next(reversed(waiters))
        return self._tell(rank, waiter, Verdict.ADMITTED)

    def displace_below(self, rank: int) -> bool:
        """Send away the newest waiter of the lowest rank, if that is below `rank`."""
        lowest = min(self._ranks, default=rank)
        if lowest < rank:
            self._tell(lowest, next(reversed(self._ranks[lowest])), Verdict.DISPLACED)
        return lowest < rank

    def dismiss(self) -> None:
        for rank, waiters in list(self._ranks.items()):
            for waiter in list(waiters):
                self._tell(rank, waiter, Verdict.DISMISSED)

    def _tell(
        self, rank: int, waiter: asyncio.Future[Verdict], verdict: Verdict
    ) -> bool:
        waiters = self._ranks.get(rank)
        if waiters is None or waiters.pop(waiter, None) is None:
            return False
        self.size -= 1
        if not waiters:
            del self._ranks[rank]
        if waiter.done():
            return False
        waiter.set_result(verdict)
        return True
