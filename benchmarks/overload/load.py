"""Poisson arrivals, and their results."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import httpx


class Result(NamedTuple):
    began: float  # Seconds after the load did.
    took: float
    status: int | None
    retry_after: bool


async def offer(
    call: Callable[[], Awaitable[httpx.Response]], rate: float, seconds: float
) -> list[Result]:
    """Time counts from when a call was due, so a generator that lags hides nothing."""
    loop, arrivals = asyncio.get_running_loop(), random.Random(rate)
    start, due = loop.time(), 0.0
    results: list[Result] = []

    async def one(due: float) -> None:
        try:
            response = await call()
            answer = response.status_code, "retry-after" in response.headers
        except httpx.TransportError:
            results.append(Result(due, loop.time() - start - due, None, False))
        else:
            results.append(Result(due, loop.time() - start - due, *answer))

    async with asyncio.TaskGroup() as calls:
        while (due := due + arrivals.expovariate(rate)) < seconds:
            if (pause := start + due - loop.time()) > 0:
                await asyncio.sleep(pause)
            calls.create_task(one(due))
    return results


def completed(results: Iterable[Result], start: float, end: float) -> list[Result]:
    """The successes that came in between two times."""
    return [r for r in results if r.status == 200 and start <= r.began + r.took < end]
