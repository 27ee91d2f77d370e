"""Getting past the breaker, the rate limit and the bulkhead, in that order."""

import asyncio
import math

from .._errors import BulkheadFull, CircuitOpen, RateLimited, Rejected
from .._events import Reason, Refused
from .._guards.line import Verdict
from .._scopes import Priority
from .call import Call

# A call that already holds a slot gets the next token.
_FRONT = Priority.CRITICAL + 1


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


async def admit(call: Call, queue: bool) -> object:
    """Like `admit_now`, but waits if `queue` allows it, and raises on a refusal."""
    try:
        return await _Admission(call, queue).run()
    except Exception:
        # Or a caller that loops on refusals would keep every other task from running.
        await asyncio.sleep(0)
        raise


class _Admission:
    __slots__ = ("_call", "_partition", "_time", "_began", "_max_wait")

    def __init__(self, call: Call, queue: bool) -> None:
        self._call = call
        self._partition = call.partition
        self._time = call.alarms.loop.time
        self._began = self._time()
        max_wait = call.partition.slots.settings.max_wait if queue else 0
        if max_wait is None:
            max_wait = call.timeouts.get("pool")
        self._max_wait = math.inf if max_wait is None else max_wait

    async def run(self) -> object:
        partition, priority = self._partition, self._call.priority
        if partition.peers is not None:
            await partition.peers.ask_to_probe(partition, self._call.deadline())
        self._check_deadline("starting")
        ticket = self._ticket()
        holds_slot = False
        partition.visitors += 1
        try:
            await self._token(priority)
            holds_slot = partition.slots.take(priority)
            if not holds_slot:
                # Tokens held through the wait would all be spent as the queue drains.
                self._return_token()
                await self._slot(priority)
                holds_slot = True
                await self._token(_FRONT)
            try:
                self._check_deadline("waiting in the queue")
                return ticket if partition.circuit.honours(ticket) else self._ticket()
            except Exception:
                self._return_token()
                raise
        except BaseException:
            partition.circuit.hand_back(ticket)
            if holds_slot:
                partition.slots.release()
            raise
        finally:
            partition.visitors -= 1

    def _ticket(self) -> object:
        ticket = self._partition.circuit.admit(self._time())
        if ticket is None:
            raise self._circuit_open()
        return ticket

    async def _token(self, rank: int) -> None:
        bucket, now = self._partition.bucket, self._time()
        if bucket is None or bucket.take(now):
            return
        until = min(self._call.deadline(), self._began + self._max_wait)
        delay = bucket.delay(rank, now)
        if not delay or now + delay < until:
            verdict = await bucket.wait(rank, until if delay else math.inf)
            if verdict is Verdict.ADMITTED:
                return
            self._check_dismissal(verdict)
            delay = bucket.delay(rank, self._time())
        text = f"is over its rate limit of {bucket.settings.rate:g} a second"
        raise self._refusal(RateLimited, "rate_limited", text, delay)

    def _return_token(self) -> None:
        if self._partition.bucket is not None:
            self._partition.bucket.give_back()

    async def _slot(self, priority: int) -> None:
        slots, give_up = self._partition.slots, self._began + self._max_wait
        verdict = Verdict.TIMED_OUT
        while self._max_wait:
            deadline = self._call.deadline()
            verdict = await slots.wait(priority, deadline, min(deadline, give_up))
            if verdict is Verdict.ADMITTED:
                return
            self._check_dismissal(verdict)
            if verdict is not Verdict.TIMED_OUT or give_up < deadline:
                break
            if self._call.deadline() <= deadline:  # Or its block has exited, so go on.
                raise self._too_late("waiting in the queue")
        if verdict is Verdict.TIMED_OUT:
            text = f"had no free slot within {self._max_wait:g} s"
        elif verdict is Verdict.DISPLACED:
            text = (
                "has a full queue, and a call of higher priority took this one's place"
            )
        else:
            text = f"has no free slot and a full queue of {slots.settings.queue}"
        text += f" ({slots.in_flight} in flight)"
        raise self._refusal(BulkheadFull, "bulkhead_full", text, None)

    def _check_deadline(self, phase: str) -> None:
        if self._time() >= self._call.deadline():
            raise self._too_late(phase)

    def _check_dismissal(self, verdict: Verdict) -> None:
        if verdict is Verdict.DISMISSED:
            if self._partition.pool.dock.closed:
                name = self._partition.name
                raise Rejected("The transport has been closed", upstream=name)
            raise self._circuit_open()

    def _too_late(self, phase: str) -> Exception:
        self._count("deadline")
        return self._call.exceeded("deadline", self._call.allowance(), phase)

    def _circuit_open(self) -> Rejected:
        circuit = self._partition.circuit
        if circuit.forced:
            return self._refusal(CircuitOpen, "circuit_open", "is forced open", None)
        text = "has an open circuit"
        if self._partition.last_failure:
            text += f" (last failure: {self._partition.last_failure})"
        # While a probe is out, its verdict is the next news.
        wait = circuit.cooldown_left(self._time()) or self._partition.fair_time()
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
