"""Getting past the breaker, the rate limit and the bulkhead, in that order."""

import asyncio
import math

from .._errors import BulkheadFull, CircuitOpen, RateLimited, Rejected, transport_closed
from .._events import Reason, Refused
from .._guards.line import Verdict
from .._scopes import Priority
from .call import Call

# A call that already holds a slot gets the next token.
_FRONT = Priority.CRITICAL + 1
_QUEUEING = "waiting in the queue"


def admit_now(call: Call, now: float) -> object | None:
    """The circuit's ticket, with a token and a slot taken, if nothing is in the way."""
    partition = call.partition
    if now >= call.deadline():
        return None
    ticket = partition.circuit.admit(now)
    if ticket is None:
        return None
    bucket = partition.bucket
    if bucket is None or bucket.take(now):
        if partition.slots.take(call.priority):
            return ticket
        if bucket is not None:
            bucket.give_back()
    partition.circuit.hand_back(ticket)
    return None


class Admission:
    """Like `admit_now`, but waits if `queue` allows it, and raises on a refusal."""

    __slots__ = ("_call", "_partition", "_loop", "_max_wait", "_gives_up")

    def __init__(self, call: Call, queue: bool) -> None:
        self._call = call
        self._partition = call.partition
        self._loop = call.alarms.loop
        max_wait = call.partition.slots.settings.max_wait if queue else 0
        if max_wait is None:
            max_wait = call.timeouts.get("pool")
        self._max_wait = math.inf if max_wait is None else max_wait
        self._gives_up = self._loop.time() + self._max_wait

    async def run(self) -> object:
        call, partition = self._call, self._partition
        circuit, slots = partition.circuit, partition.slots
        ticket, holds_slot = None, False
        partition.visitors += 1
        try:
            if partition.peers is not None:
                await partition.peers.ask_to_probe(partition, call.deadline())
            now = self._loop.time()
            if now >= call.deadline():
                raise self._too_late("starting")
            if (ticket := circuit.admit(now)) is None:
                raise self._circuit_open()
            if partition.bucket is not None:
                await self._token(call.priority)

            holds_slot = slots.take(call.priority)
            if not holds_slot:
                # Tokens held through the wait would all be spent as the queue drains.
                self._return_token()
                while not holds_slot:
                    deadline, verdict = call.deadline(), Verdict.FULL
                    if not self._max_wait:
                        verdict = Verdict.TIMED_OUT
                    elif slots.make_way(call.priority):
                        until = min(deadline, self._gives_up)
                        verdict = await slots.line.wait(call.priority, deadline, until)
                    holds_slot = verdict is Verdict.ADMITTED
                    if not (holds_slot or self._was_reprieved(verdict, deadline)):
                        raise self._no_slot(verdict, deadline)
                if partition.bucket is not None:
                    await self._token(_FRONT)
            return self._renew(ticket)
        except BaseException as error:
            circuit.hand_back(ticket)
            if holds_slot:
                slots.release()
            if isinstance(error, Exception):
                # Or a caller that loops on refusals would starve every other task.
                await asyncio.sleep(0)
            raise
        finally:
            partition.visitors -= 1

    def _renew(self, ticket: object) -> object:
        """During a wait the deadline may have passed, or the circuit changed."""
        circuit, now = self._partition.circuit, self._loop.time()
        late = now >= self._call.deadline()
        if not late and (circuit.honours(ticket) or (ticket := circuit.admit(now))):
            return ticket
        self._return_token()
        raise self._too_late(_QUEUEING) if late else self._circuit_open()

    async def _token(self, rank: int) -> None:
        bucket, now = self._partition.bucket, self._loop.time()
        assert bucket is not None
        if bucket.take(now):
            return
        until = min(self._call.deadline(), self._gives_up)
        delay = bucket.delay(rank, now)
        if not delay or now + delay < until:
            verdict = await bucket.wait(rank, until if delay else math.inf)
            if verdict is Verdict.ADMITTED:
                return
            if verdict is Verdict.DISMISSED:
                raise self._dismissed()
            delay = bucket.delay(rank, self._loop.time())
        text = f"is over its rate limit of {bucket.settings.rate:g} a second"
        raise self._refusal(RateLimited, "rate_limited", text, delay)

    def _return_token(self) -> None:
        if self._partition.bucket is not None:
            self._partition.bucket.give_back()

    def _was_reprieved(self, verdict: Verdict, deadline: float) -> bool:
        """Whether a wait ended at the deadline of a block that has since exited."""
        timed_out = verdict is Verdict.TIMED_OUT and deadline <= self._gives_up
        return timed_out and self._call.deadline() > deadline

    def _no_slot(self, verdict: Verdict, deadline: float) -> Exception:
        slots = self._partition.slots
        if verdict is Verdict.DISMISSED:
            return self._dismissed()
        if verdict is Verdict.TIMED_OUT:
            if deadline <= self._gives_up:
                return self._too_late(_QUEUEING)
            text = f"had no free slot within {self._max_wait:g} s"
        elif verdict is Verdict.DISPLACED:
            text = "has a full queue, and a call of higher priority took this place"
        else:
            text = f"has no free slot and a full queue of {slots.settings.queue}"
        text += f" ({slots.in_flight} in flight)"
        return self._refusal(BulkheadFull, "bulkhead_full", text, None)

    def _dismissed(self) -> Rejected:
        if self._partition.pool.dock.closed:
            return transport_closed(self._partition.name)
        return self._circuit_open()

    def _too_late(self, phase: str) -> Exception:
        self._count("deadline")
        return self._call.exceeded("deadline", self._call.allowance(), phase)

    def _circuit_open(self) -> Rejected:
        partition = self._partition
        if partition.circuit.forced:
            return self._refusal(CircuitOpen, "circuit_open", "is forced open", None)
        # With no cooldown left a probe is out, and its verdict is the next news.
        cooldown = partition.circuit.cooldown_left(self._loop.time())
        wait = cooldown or partition.fair_time()
        text = "has an open circuit"
        if partition.last_failure:
            text += f" (last failure: {partition.last_failure})"
        return self._refusal(CircuitOpen, "circuit_open", text, wait)

    def _refusal(
        self, kind: type[Rejected], reason: Reason, text: str, retry_after: float | None
    ) -> Rejected:
        self._count(reason)
        name = self._partition.name
        return kind(f"{name} {text}", upstream=name, retry_after=retry_after)

    def _count(self, reason: Reason) -> None:
        partition = self._partition
        partition.refusals += 1
        if partition.listeners:
            partition.emit(Refused(partition.name, reason))
