"""The ways in which upstreams fail."""

import asyncio
import heapq
import math
from dataclasses import KW_ONLY, dataclass, field
from statistics import NormalDist

import httpx

from .. import _checks
from .._engines.interface import AWAITING, CONNECTING
from ._bodies import CutBody, DrippingBody
from ._visit import Answer, Fault, Memory, Visit, injected

_P99 = NormalDist().inv_cdf(0.99)
# Long enough to outlast any deadline at a byte a second, and still JSON.
_LONG = httpx.Response(
    200, content=b"{" + b" " * 998 + b"}", headers={"Content-Type": "application/json"}
)


@dataclass(eq=False)
class Down(Fault):
    """Refuses the connection at once: `httpx.ConnectError`."""

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        raise injected(httpx.ConnectError, "Connection refused")


@dataclass(eq=False)
class Unreachable(Fault):
    """Never takes the connection: `httpx.ConnectTimeout`, after that timeout."""

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        raise await visit.hang(CONNECTING)


@dataclass(eq=False)
class Hung(Fault):
    """Takes the request and never answers: `httpx.ReadTimeout`, after that timeout."""

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        raise await visit.hang(AWAITING)


@dataclass(eq=False)
class Slow(Fault):
    """Answers after a delay, unless the read timeout comes first.

    Attributes:
        seconds: The delay or, with `p99`, its median.
        p99: Makes the delay vary, log-normally, with this 99th percentile.
        seed: The same seed gives the same delays.
        then: The answer.
    """

    seconds: float
    _: KW_ONLY
    p99: float | None = None
    seed: int = 0
    then: "Answer | None" = None

    def __post_init__(self) -> None:
        _checks.number("Slow.seconds", self.seconds, zero=self.p99 is None)
        _checks.count("Slow.seed", self.seed, minimum=0)
        if self.p99 is not None:
            _checks.number("Slow.p99", self.p99)
            if self.p99 < self.seconds:
                raise ValueError(
                    f"Slow.p99 must be at least {self.seconds!r}, not {self.p99!r}"
                )
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        seconds = self.seconds
        if self.p99 is not None:
            spread = math.log(self.p99 / seconds) / _P99
            seconds *= memory.random.lognormvariate(0, spread)
        await visit.wait(seconds)
        return await visit.ask(self.then)


@dataclass(eq=False, kw_only=True)
class Dripping(Fault):
    """Sends the head at once and the body drop by drop, which no read timeout catches.

    Attributes:
        every: Seconds before each drop.
        size: Bytes in a drop.
        then: The answer to drip. A mock's default is 1,000 bytes of JSON.
    """

    every: float = 1
    size: int = 1
    then: "Answer | None" = None

    def __post_init__(self) -> None:
        _checks.number("Dripping.every", self.every)
        _checks.count("Dripping.size", self.size)
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        response = await visit.ask(self.then, _LONG)
        response.stream = DrippingBody(response, self.every, self.size, visit)
        return response


@dataclass(eq=False, kw_only=True)
class Cut(Fault):
    """Sends the head and part of the body, and closes: `httpx.RemoteProtocolError`.

    Attributes:
        then: The answer to cut.
    """

    then: "Answer | None" = None

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        response = await visit.ask(self.then)
        response.stream = CutBody(response)
        return response


@dataclass(eq=False)
class Throttled(Fault):
    """Answers 429.

    Attributes:
        retry_after: The whole seconds to put in `Retry-After`.
    """

    retry_after: int = 1

    def __post_init__(self) -> None:
        _checks.count("Throttled.retry_after", self.retry_after, minimum=0)
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        headers = {"Retry-After": str(self.retry_after)}
        return await visit.ask(httpx.Response(429, headers=headers))


@dataclass(eq=False)
class Fails(Fault):
    """Fails a number of times, and then recovers.

    Attributes:
        times: How many attempts fail.
        fault: How they fail.
        then: The answer to later attempts.
    """

    times: int
    fault: Answer = field(default_factory=Down)
    _: KW_ONLY
    then: "Answer | None" = None

    def __post_init__(self) -> None:
        _checks.count("Fails.times", self.times, minimum=0)
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        return await visit.ask(self.fault if memory.calls <= self.times else self.then)


@dataclass(eq=False)
class Flaky(Fault):
    """Fails a share of attempts, at random.

    Attributes:
        share: The chance that an attempt fails, from 0 to 1.
        fault: How it fails.
        seed: The same seed fails the same attempts.
        then: The answer to the others.
    """

    share: float
    fault: Answer = field(default_factory=Down)
    _: KW_ONLY
    seed: int = 0
    then: "Answer | None" = None

    def __post_init__(self) -> None:
        _checks.share("Flaky.share", self.share, zero=True)
        _checks.count("Flaky.seed", self.seed, minimum=0)
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        fails = memory.random.random() < self.share
        return await visit.ask(self.fault if fails else self.then)


@dataclass(eq=False)
class Outage(Fault):
    """Fails the attempts that arrive between two times.

    The times count from when the outermost fault was made, or its drill or simulation
    started. If no event loop was running then, they count from the first attempt.

    Attributes:
        start: Seconds until it begins.
        end: Seconds until it is over.
        fault: How it fails.
        then: The answer before and after.
    """

    start: float
    end: float
    fault: Answer = field(default_factory=Down)
    _: KW_ONLY
    then: "Answer | None" = None

    def __post_init__(self) -> None:
        _checks.number("Outage.start", self.start, zero=True)
        _checks.number("Outage.end", self.end)
        if self.end <= self.start:
            raise ValueError(
                f"Outage.end must be after {self.start!r}, not {self.end!r}"
            )
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        out = self.start <= visit.elapsed() < self.end
        return await visit.ask(self.fault if out else self.then)


@dataclass(eq=False)
class Capacity(Fault):
    """Serves only so many at once, in order, and so slows down under load.

    Like most servers, it goes on working for callers that have given up.

    Attributes:
        workers: How many attempts it serves at once.
        seconds: How long each takes.
        queue: How many may wait before it answers 503. `None` is any number.
        then: The answer.
    """

    workers: int
    seconds: float
    _: KW_ONLY
    queue: int | None = None
    then: "Answer | None" = None

    def __post_init__(self) -> None:
        _checks.count("Capacity.workers", self.workers)
        _checks.number("Capacity.seconds", self.seconds)
        if self.queue is not None:
            _checks.count("Capacity.queue", self.queue, minimum=0)
        super().__post_init__()

    async def _meet(self, visit: Visit, memory: Memory) -> httpx.Response:
        free_at, backlog = memory.free_at, memory.backlog
        start = now = round(asyncio.get_running_loop().time(), 6)
        while backlog and backlog[0] <= now:
            backlog.popleft()
        while free_at and free_at[0] <= now:
            heapq.heappop(free_at)
        if len(free_at) == self.workers:
            if len(backlog) == self.queue:
                return await visit.ask(503)
            start = heapq.heappop(free_at)
            backlog.append(start)
        done = round(start + self.seconds, 6)
        heapq.heappush(free_at, done)
        await visit.wait(done - now)
        return await visit.ask(self.then)
