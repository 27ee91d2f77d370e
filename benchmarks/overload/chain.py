"""A deadline across three services: python -m benchmarks.overload.chain"""

import asyncio
import random
from contextlib import AsyncExitStack
from typing import Any

import httpx

from benchmarks.tables import print_table
from httpx_resilience import Policy, ResilientTransport
from httpx_resilience.asgi import LoadShedder

from .load import offer
from .models import Wire, on_virtual_time

DEADLINE, TRANSIT, SERVICES = 0.3, 0.002, 3


async def lateness(header: str | None, rate: float, seconds: float) -> list[float]:
    """For each call that a service starts: seconds past the first caller's deadline."""
    time, work = asyncio.get_running_loop().time, random.Random(0)
    late: list[float] = []
    wires: list[Wire] = []

    class Watched(Wire):
        async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
            if request.url.host != "first.test":
                late.append(time() - float(request.url.params["due"]))
            return await super().handle_async_request(request)

    def client_of(app: Any, deadline: float | None) -> httpx.AsyncClient:
        wires.insert(0, Watched(LoadShedder(app, deadline_header=header), TRANSIT))
        policy = Policy(deadline=deadline, deadline_header=header, breaker=None)
        transport = ResilientTransport(default=policy, transport=wires[0])
        client = httpx.AsyncClient(transport=transport)
        stack.push_async_callback(client.aclose)
        return client

    def service(client: httpx.AsyncClient | None) -> Any:
        async def app(scope: Any, receive: Any, send: Any) -> None:
            if client is not None:
                await asyncio.sleep(work.randrange(250_000) / 1e6)
                await client.get(f"http://next.test?{scope['query_string'].decode()}")
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})

        return app

    async with AsyncExitStack() as stack:
        app = service(None)  # What the last service calls.
        for _ in range(SERVICES):
            app = service(client_of(app, None))
        first = client_of(app, DEADLINE)
        await offer(
            lambda: first.get(f"http://first.test?due={time() + DEADLINE}"),
            rate,
            seconds,
        )
        for wire in wires:
            await asyncio.gather(*wire.handlers)
    return late


def main() -> None:
    rows = []
    for name, header in ("on", "X-Request-Timeout-Ms"), ("off", None):
        late = on_virtual_time(lateness(header, rate=100, seconds=20))
        beyond = sum(seconds > SERVICES * TRANSIT for seconds in late)
        rows.append((name, len(late), beyond, f"{max(late) * 1000:+.1f} ms"))
    head = "Header", "Calls by services", "Later than deadline plus transit", "Latest"
    print_table(head, rows)


if __name__ == "__main__":
    main()
