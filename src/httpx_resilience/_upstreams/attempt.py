"""One try on the wire. It owns a slot and a ticket, and gives each back just once."""

import asyncio
import math

import httpx

from .._engines.interface import CALLER, RECEIVING, SENDING, Phase, Source
from .._errors import transport_closed
from .._events import AttemptFinished, Outcome
from .._guards.latency import LEAST_LATENCY
from .._messages import READS, UNWELL, copy_request, header
from .._response import Received
from . import outcomes
from .admission import Admission, admit_now
from .alarms import BLOCKED
from .body import Body, Shape
from .call import Call
from .stopwatch import TICK, Limit, Stopwatch

_READ_AHEAD = 2**20
_BUILT_IN_BODY = 64 * 1024
# An idle connection that closed as it was reused shows it within a round trip.
_STALE_RACE = 0.3


async def attempt(call: Call, queue: bool = True) -> httpx.Response:
    """Send the call's request once. Without `queue`, it is refused rather than wait."""
    loop = call.alarms.loop
    now = loop.time()
    if call.attempts and call.partition.pool.dock.closed:
        raise transport_closed(call.partition.name)
    ticket = admit_now(call, now)
    if ticket is None:
        ticket = await Admission(call, queue).run()
        now = loop.time()
    this = Attempt(call, now, ticket)
    try:
        this.hold_task()
        request = call.prepared
        if call.plan.deadline_header is not None:
            request = this.announce_deadline(request)
        response = await call.engine.send(request, this)
        if type(response.stream) is Received and this.cut is None:
            this.take_head(response)
            this.judge(response)
            this.finish()
        else:
            await this.take_unfinished(response)
        return response
    except BaseException as error:
        if await this.give_up(error):
            raise this.cut_error() from None
        raise


class Attempt(Stopwatch):
    __slots__ = (
        "origin",
        "pool",
        "cut",
        "_ticket",
        "_holds_slot",
        "_source",
        "_task",
        "_cancelling",
        "_resent",
        "_status",
        "_latency",
        "_outcome",
    )

    def __init__(self, call: Call, now: float, ticket: object) -> None:
        call.attempts += 1
        self.origin = call.origin
        self.pool = call.partition.pool
        self.cut: tuple[Limit, Phase] | None = None
        self._ticket: object | None = ticket
        self._holds_slot = True
        self._source: Source | None = None
        self._task: asyncio.Task[object] | None = None
        self._resent = False
        self._status: int | None = None
        self._outcome: Outcome = "neutral"  # What the head says, if the body holds up.
        Stopwatch.__init__(self, call, now)

    @property
    def finished(self) -> bool:
        return not self._holds_slot

    def may_resend(self) -> bool:
        resent, self._resent = self._resent, True
        # A later loss suggests that the upstream took the write, and then went down.
        suspect = self.call.request.method not in READS and self._waited() > _STALE_RACE
        return not (resent or suspect) and self.call.may_resend()

    def announce_deadline(self, request: httpx.Request) -> httpx.Request:
        name = self.call.plan.deadline_header
        if name is None or (left := self._announced_time(self.loop.time())) == math.inf:
            return request
        request = copy_request(request)
        request.headers[name] = str(int(max(0, left) * 1000 + 1e-6))
        return request

    def hold_task(self) -> None:
        """This task is about to wait for the engine, and a limit may cancel it."""
        task = self._task = asyncio.current_task(self.loop)
        assert task is not None
        self._cancelling = task.cancelling()

    def take_head(self, response: httpx.Response) -> None:
        self._status = response.status_code
        self._latency = max(LEAST_LATENCY, self._waited())

    def judge(self, response: httpx.Response) -> None:
        outcome = outcomes.of_response(self.call, response)
        slow_call = self.call.plan.slow_call
        if outcome != "success":
            response.extensions = {**response.extensions, UNWELL: True}
            if outcome == "failure" and self.call.plan.deadline_header is not None:
                # The header is rounded down, so an upstream that obeys it quits first.
                if self._announced_time(self.loop.time()) <= 3 * TICK:
                    outcome = outcomes.of_cut(self.call, self._waited())
        elif slow_call is not None and self._latency > slow_call:
            outcome = "failure"
        self._outcome = outcome
        if outcome == "failure":
            self._record(outcome)

    async def take_unfinished(self, response: httpx.Response) -> None:
        """Deal with a response whose body may still be arriving."""
        call, source = self.call, response.stream
        if isinstance(source, Source):
            self._source = source
        self._check_cut()
        assert isinstance(source, Source)
        self.take_head(response)
        shape = Shape.of(response)
        asked_for = shape.events and b"text/event-stream" in header(
            call.request.headers, b"accept"
        )
        endless = call.plan.streaming or shape.upgraded or asked_for
        # Left unread, it would hold its slot while the retry asks for another.
        retry = call.plan.retry
        retried = retry is not None and response.status_code in retry.statuses
        if endless or shape.length > _BUILT_IN_BODY:
            self.lift(named=endless and not retried)

        if call.plan.is_failure is None:
            self.judge(response)
        ahead: list[bytes] = []
        large = _READ_AHEAD < shape.length < math.inf
        if (call.plan.reads_ahead or retried) and not (shape.live or large):
            if await self._read_ahead(source, ahead):
                response.stream, self._source = Received(ahead), None
        if call.plan.is_failure is not None:
            self.judge(response)

        if self._source is None:
            self.finish()
            return
        if shape.length > _READ_AHEAD:
            self._record(self._outcome)
        self._task = None
        self.stop_saving_time()
        self.enter(CALLER)
        response.stream = Body(self, source, ahead)

    async def read(self, source: Source) -> bytes:
        if self.cut is not None:
            raise self.cut_error()
        try:
            self.hold_task()
            self.enter(RECEIVING)
            chunk = await source.read()
            self._check_cut()
        except BaseException as error:
            if await self.give_up(error):
                raise self.cut_error() from None
            raise
        self._task = None
        if chunk:
            self.enter(CALLER)
        else:
            self.finish()
        return chunk

    def finish(self) -> None:
        """The body has ended, or its reader wants no more."""
        self._record(self._outcome)
        self._release()

    def close(self) -> None:
        source = self._source
        self._record(self._outcome)
        if source is not None:
            source.abort()
        self._release()

    async def give_up(self, error: BaseException) -> bool:
        """Clean up after an exception. True if it is only our own cancellation."""
        task, self._task = self._task, None
        ours = False
        if self.cut is not None and task is not None:
            ours = task.uncancel() <= self._cancelling
            ours = ours and isinstance(error, asyncio.CancelledError | Exception)
        elif self.phase is CALLER or self.pool.dock.closed:
            self._record("neutral", type(error).__name__)
        elif isinstance(error, asyncio.CancelledError):
            outcome: Outcome = (
                "neutral" if self.call.race_won else self._blame_for_cut()
            )
            self._record(outcome, "CancelledError")
        else:
            outcome = outcomes.of_error(self.call, error, self._waited())
            self._record(outcome, type(error).__name__)
        self.close()
        if ours or isinstance(error, Exception):
            # Lets other tasks run, and a cancellation from this same tick come first.
            await asyncio.sleep(0)
        return ours

    def cut_error(self) -> httpx.TimeoutException:
        assert self.cut is not None
        limit, phase = self.cut
        if limit.name:
            return self.call.exceeded(limit.name, limit.budget, phase.doing)
        name = self.call.partition.name
        return phase.error(f"{name} timed out after {limit.budget:g} s {phase.doing}")

    def expire(self, limit: Limit) -> None:
        if self._source is not None and self._source.whole and self._task is None:
            self.finish()  # What was received whole stays readable.
            return
        self.cut = (limit, self.phase)
        # The loop was blocked, so nobody was listening to the upstream.
        late = self.loop.time() - limit.at > max(BLOCKED, limit.budget / 2)
        kind = "DeadlineExceeded" if limit.name else self.phase.error.__name__
        self._record("neutral" if late else self._blame_for_cut(), kind)
        if self._task is None:
            self.close()
        else:
            self._task.cancel()

    async def _read_ahead(self, source: Source, chunks: list[bytes]) -> bool:
        size = 0
        while size <= _READ_AHEAD:
            self.enter(RECEIVING)
            chunk = await source.read()
            self._check_cut()
            if not chunk:
                return True
            chunks.append(chunk)
            size += len(chunk)
        return False

    def _check_cut(self) -> None:
        if self.cut is not None:
            raise asyncio.CancelledError  # The engine swallowed the one that we sent.

    def _announced_time(self, now: float) -> float:
        return min(self.ends(), self.call.enclosing) - now

    def _blame_for_cut(self) -> Outcome:
        phase, waiter = self.phase, self.waiter
        answered = waiter is not None and waiter.done() and not waiter.cancelled()
        if phase is CALLER or answered:
            return "neutral"
        in_a_body = phase is SENDING or phase is RECEIVING
        silence = self.loop.time() - self.since if in_a_body else math.inf
        return outcomes.of_cut(self.call, self._waited(), silence)

    def _waited(self) -> float:
        return self.loop.time() - self.started - self.lost

    def _record(self, outcome: Outcome, error: str | None = None) -> None:
        ticket = self._ticket
        if ticket is None:
            return
        self._ticket = None
        partition = self.call.partition
        latency = self._waited() if self._status is None else self._latency
        if partition.listeners:
            event = AttemptFinished(
                partition.name, outcome, latency, self._status, error
            )
            partition.emit(event)
        if outcome == "failure":
            partition.last_failure = error or self._describe_failure()
        partition.record(ticket, outcome, latency, self.started, self.loop.time())

    def _describe_failure(self) -> str:
        slow_call = self.call.plan.slow_call
        slow = slow_call is not None and self._latency > slow_call
        return f"a slow {self._status}" if slow else f"status {self._status}"

    def _release(self) -> None:
        if self._holds_slot:
            self._holds_slot = False
            self._source = self._task = None
            self.stop()
            self.call.partition.slots.release()
