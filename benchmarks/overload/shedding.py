"""`LoadShedder` on uvicorn, over loopback: python -m benchmarks.overload.shedding"""

import asyncio
import resource
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from statistics import median

import httpx
import uvloop

from benchmarks.tables import print_table
from examples.shop.upstreams import NAMES
from httpx_resilience import Policy, ResilientTransport
from tests.support.programs import running
from tests.support.servers import free_port

from .load import Result, completed, offer
from .service import HEADER, SERVICE, WORKERS

CAPACITY = WORKERS / SERVICE
WARM, SECONDS = 2, 6
SERVER = "benchmarks.overload.service"


@asynccontextmanager
async def client_of(*command: str) -> AsyncIterator[httpx.AsyncClient]:
    """A new server, and a client that holds nothing back and gives up after 1 s."""
    port = free_port()
    policy = Policy(deadline=1, deadline_header=HEADER, bulkhead=None, breaker=None)
    transport = ResilientTransport(
        default=policy, max_connections=10_000, trust_env=False
    )
    words = [sys.executable, "-m", *command, port]
    with running(words, port, stderr=subprocess.DEVNULL) as server:
        url = f"http://127.0.0.1:{port}"
        async with httpx.AsyncClient(transport=transport, base_url=url) as client:
            yield client
        if server.poll() is not None:
            raise RuntimeError(f"The server exited early, with {server.returncode}")
        if SERVER in command:
            server.kill()  # Or it would work through its backlog first.


async def throughput() -> None:
    rows = []
    for name, flags in ("with", ["--shed"]), ("without", []):
        rates = {}
        for times in 1, 2, 5:
            async with client_of(SERVER, *flags, "--port") as client:
                results = await offer(
                    partial(client.get, "/work"), times * CAPACITY, SECONDS
                )
            good = completed(results, WARM, SECONDS)
            rates[times] = rate = len(good) / (SECONDS - WARM)
            shed = sum(r.status == 503 and r.retry_after for r in results)
            lost = sum(r.status != 200 for r in results) - shed
            took = f"{median(r.took for r in good) * 1000:.0f} ms" if good else "-"
            share = f"{rate / rates[1]:.0%}"
            rows.append((name, f"{times}x", f"{rate:.0f}", share, took, shed, lost))
    head = "Shedder", "Load", "In time, a second", "Of 1x", "Median"
    print_table((*head, "503 with `Retry-After`", "Timed out or failed"), rows)


def _row(name: str, results: list[Result]) -> tuple[object, ...]:
    good = [r.took for r in results if r.status == 200]
    took = f"{median(good) * 1000:.0f} ms" if good else "-"
    return name, len(results), f"{len(good) / len(results):.2%}", took


async def priorities() -> None:
    async with client_of(SERVER, "--shed", "--port") as client:
        critical, optional, health = await asyncio.gather(
            offer(partial(client.get, "/buy"), CAPACITY / 2, 22),
            offer(partial(client.get, "/browse"), CAPACITY * 5, 22),
            offer(partial(client.get, "/health"), 20, 22),
        )
    async with client_of("examples.shop", "--port") as client:
        for name in NAMES:
            (await client.put(f"/upstreams/{name}/hung")).raise_for_status()
        pages, _, shop_health = await asyncio.gather(
            offer(partial(client.get, "/products/1"), 100, 6),
            offer(partial(client.post, "/checkout/1"), 20, 6),
            offer(partial(client.get, "/health"), 20, 6),
        )
    rows = [
        _row("Critical, at 0.5x", critical),
        _row("Optional, at 5x", optional),
        _row("Health, meanwhile", health),
        _row("The shop's pages, every upstream hung", pages),
        _row("The shop's health, meanwhile", shop_health),
    ]
    print_table(("Requests", "Sent", "Answered 200", "Median"), rows)


def main() -> None:
    # Without the shedder, hundreds of sockets are open at once.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(throughput())
        runner.run(priorities())


if __name__ == "__main__":
    main()
