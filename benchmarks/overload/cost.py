"""The shedder's cost for an admitted request: python -m benchmarks.overload.cost"""

import asyncio
import time
from statistics import median
from typing import Any

from benchmarks.tables import print_table
from httpx_resilience import Adaptive, Priority
from httpx_resilience.asgi import LoadShedder

REQUESTS, ROUNDS = 20_000, 15
SCOPE = {
    "type": "http",
    "path": "/checkout/cart/42",
    "headers": [
        *((b"x-header-%d" % n, b"value") for n in range(9)),
        (b"x-request-timeout-ms", b"1500"),
    ],
}


async def app(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


async def discard(message: Any) -> None:
    pass


async def microseconds(app: Any) -> float:
    began = time.process_time()
    for _ in range(REQUESTS):
        await app(SCOPE, None, discard)
    return (time.process_time() - began) / REQUESTS * 1e6


async def main() -> None:
    everything = LoadShedder(
        app,
        reserved=10,
        adaptive=Adaptive(),
        priorities={"/checkout": Priority.CRITICAL, "/reviews": Priority.OPTIONAL},
        deadline=5,
        deadline_header="X-Request-Timeout-Ms",
        health="/health",
    )
    rows = []
    for name, shedder in ("Defaults", LoadShedder(app)), ("Every option", everything):
        added = [
            await microseconds(shedder) - await microseconds(app) for _ in range(ROUNDS)
        ]
        rows.append((name, f"{median(added):.1f} µs"))
    print_table(("Settings", "CPU added to a request"), rows)


if __name__ == "__main__":
    asyncio.run(main())
