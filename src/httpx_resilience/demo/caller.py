"""The product page, in a process of its own so that neither client slows the other.

It prints a line when it is ready, starts on a line of input, and prints each result.
"""

import asyncio
import json
import logging
import os
import sys

import httpx

from .. import Breaker, Bulkhead, Policy, ResilientTransport, Static, degraded
from .story import END, RATE, STRAGGLERS, Result


def protected(recommendations: str) -> httpx.AsyncClient:
    policy = Policy(
        deadline=0.3,
        bulkhead=Bulkhead(limit=20, queue=20),
        breaker=Breaker(failures=3, cooldown=1),
        fallback=Static(json={"items": ["most", "popular", "items"]}),
    )
    transport = ResilientTransport(hosts={recommendations: policy}, trust_env=False)
    return httpx.AsyncClient(transport=transport)


async def play(client: httpx.AsyncClient, urls: dict[str, str]) -> None:
    loop = asyncio.get_running_loop()
    began = loop.time()

    async def call(upstream: str, due: float) -> None:
        try:
            response = await client.get(urls[upstream])
            outcome = "fallback" if degraded(response) else "answered"
        except httpx.HTTPError:
            outcome = "failed"
        result = Result(upstream, outcome, due, loop.time() - began - due)
        print(json.dumps(result), flush=True)

    calls = []
    for tick in range(END * RATE):
        await asyncio.sleep(began + tick / RATE - loop.time())
        calls += [asyncio.create_task(call(name, tick / RATE)) for name in urls]
    await asyncio.wait(calls, timeout=STRAGGLERS)


async def main(kind: str, checkout: str, recommendations: str) -> None:
    if kind == "protected":
        client = protected(recommendations)
    else:
        client = httpx.AsyncClient(trust_env=False)
    logging.disable()  # The circuit's warnings would break up the table.
    print("ready", flush=True)
    input()
    await play(client, {"checkout": checkout, "recommendations": recommendations})
    os._exit(0)  # A clogged stock pool can take many seconds to close.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
