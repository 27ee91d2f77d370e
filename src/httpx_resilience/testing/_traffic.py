"""Sending calls at a rate, and writing down what came of each."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import httpx

from .._engines.interface import Engine, Watch
from .._errors import Rejected
from .._events import Event, State, StateChanged
from .._fallbacks.chain import degraded
from .._messages import UNWELL
from .._timers import whole_microseconds
from .._transport import ResilientTransport

Result = Literal["good", "fallbacks", "refusals", "errors"]

# How long the last calls get to end. Without any timeout, a hung one never would.
_AFTERMATH = 3600


class Called(NamedTuple):
    at: float
    latency: float
    result: Result
    in_flight: int  # This and `queued` are as the call found them.
    queued: int


@dataclass
class Log:
    duration: float
    calls: list[Called] = field(default_factory=list)
    attempts: list[float] = field(default_factory=list)  # When each was sent.
    states: list[tuple[float, State]] = field(default_factory=list)


async def drive(
    transport: ResilientTransport,
    url: httpx.URL,
    rate: float,
    duration: float,
    seed: int,
    timeout: httpx.Timeout,
) -> Log:
    """Times in the log count from now. The transport must be a new one."""
    loop, log = asyncio.get_running_loop(), Log(duration)
    began, arrivals = loop.time(), random.Random(f"arrivals {seed}")
    extensions = {"timeout": timeout.as_dict()}
    registry = transport._keeper.runtime.registry
    place = registry.place(url)
    partition = registry.partition(place, (), place.root.plan.partition, began)

    def listen(event: Event) -> None:
        if isinstance(event, StateChanged) and event.partition == partition.name:
            log.states.append((loop.time() - began, event.new))

    def count(watch: Watch) -> None:
        if watch.origin == place.origin:  # Not the target of a failover.
            log.attempts.append(loop.time() - began)

    async def call() -> None:
        at, slots = loop.time(), partition.slots
        load = slots.in_flight, slots.line.size
        result: Result = "errors"
        try:
            result = await _get(
                transport, httpx.Request("GET", url, extensions=extensions)
            )
        finally:
            log.calls.append(Called(at - began, loop.time() - at, result, *load))

    transport.add_listener(listen)
    transport._keeper.set_drills((lambda engine: _Counted(engine, count),))
    try:
        async with asyncio.timeout(duration + _AFTERMATH), asyncio.TaskGroup() as calls:
            at = 0.0
            while (at := at + arrivals.expovariate(rate)) < duration:
                await asyncio.sleep(whole_microseconds(began + at - loop.time()))
                calls.create_task(call())
    except TimeoutError:
        pass
    except ExceptionGroup as bugs:  # In the user's own functions, so all much alike.
        raise bugs.exceptions[0] from bugs.exceptions[0].__cause__
    return log


class _Counted:
    def __init__(self, engine: Engine, count: Callable[[Watch], None]) -> None:
        self._engine = engine
        self._count = count

    async def send(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        self._count(watch)
        return await self._engine.send(request, watch)

    async def aclose(self) -> None:
        await self._engine.aclose()


async def _get(transport: ResilientTransport, request: httpx.Request) -> Result:
    # No client: it would add nothing to the result, and double the running time.
    try:
        response = await transport.handle_async_request(request)
        try:
            await response.aread()
        finally:
            await response.aclose()
    except Rejected:
        return "refusals"
    except httpx.HTTPError:
        return "errors"
    if degraded(response):
        return "fallbacks"
    return "errors" if UNWELL in response.extensions else "good"
