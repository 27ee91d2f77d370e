"""How fast an outbox accepts requests, and how it drains a backlog.

    python -m benchmarks.outbox [--folder ON_THE_DISK_TO_MEASURE]
"""

import argparse
import asyncio
import contextlib
import logging
import tempfile
import time
from pathlib import Path

import httpx

from httpx_resilience import (
    LetterSettled,
    Outbox,
    Policy,
    ResilientTransport,
    StateChanged,
    Static,
    degraded,
)
from httpx_resilience._fallbacks.outbox.letter import Letter
from httpx_resilience._fallbacks.outbox.sqlite import SQLiteStore
from httpx_resilience._fallbacks.outbox.store import Deposit
from httpx_resilience.redis import Fleet, OutboxStore
from tests.support.redis import RedisServer
from tests.support.servers import answer, serve

BODY = b"x" * 500
CALLERS, SECONDS = 100, 3


def new_transport(fallback, **settings):
    return ResilientTransport(default=Policy(fallback=fallback), **settings)


async def accept(name, fallback):
    """Callers post to an open circuit, while a timer notes how late the loop is."""
    url, waits, lags = "http://127.0.0.1:9", [], []
    transport = new_transport(fallback)
    async with httpx.AsyncClient(transport=transport) as client:
        transport.circuit(url).force_open()
        await client.post(url, content=BODY)
        began, cpu = time.perf_counter(), time.process_time()

        async def caller():
            while (start := time.perf_counter()) < began + SECONDS:
                response = await client.post(url, content=BODY)
                assert response.status_code == 202 and degraded(response)
                waits.append(time.perf_counter() - start)

        async def timer():
            while (start := time.perf_counter()) < began + SECONDS:
                await asyncio.sleep(0.001)
                lags.append(time.perf_counter() - start - 0.001)

        await asyncio.gather(timer(), *(caller() for _ in range(CALLERS)))
        rate = len(waits) / (time.perf_counter() - began)
        each = cpu_since(cpu, len(waits))
    print(f"| {name} | {rate:,.0f} | {each} | {p99(waits)} | {p99(lags)} |")


def cpu_since(start, count):
    return f"{(time.process_time() - start) / count * 1e6:.0f} µs"


def p99(seconds):
    return f"{sorted(seconds)[int(len(seconds) * 0.99)] * 1000:.0f} ms"


class Recovering:
    """Takes 1 ms a request. It bears one at a time at first, and 4 more each second."""

    def __init__(self):
        self.began = time.perf_counter()
        self.busy = self.peak = self.overloads = self.served = 0

    async def script(self, peer):
        while True:
            await peer.request()
            if self.busy + 1 > 1 + 4 * (time.perf_counter() - self.began):
                self.overloads += 1
                await peer.send(answer(status=503))
                continue
            self.busy += 1
            self.peak = max(self.peak, self.busy)
            await asyncio.sleep(0.001)
            self.busy -= 1
            self.served += 1
            peer.server.requests.clear()
            await peer.send(answer())


async def fill(outbox, url, count):
    """Straight into the store, which is quicker than through a client."""
    request = httpx.Request("POST", url, content=BODY)
    path = outbox.path
    store = SQLiteStore(path) if isinstance(path, Path) else path._open_outbox(None)
    async with contextlib.aclosing(store):
        for _ in range(count // 500):
            letters = [Letter.of(request, BODY, [], url) for _ in range(500)]
            deposits = [Deposit(letter, 0, outbox.max_bytes) for letter in letters]
            assert all(await store.add(deposits.copy))


async def drain(name, outbox, count):
    upstream, done = Recovering(), asyncio.Event()
    delivered = openings = 0

    def listen(event):
        nonlocal delivered, openings
        openings += isinstance(event, StateChanged) and event.new == "open"
        delivered += isinstance(event, LetterSettled) and event.outcome == "delivered"
        if delivered == count:
            done.set()

    async with serve(upstream.script) as server:
        await fill(outbox, server.url, count)
        upstream.began, cpu = time.perf_counter(), time.process_time()
        async with new_transport(outbox, listeners=[listen]):
            await done.wait()
            seconds = time.perf_counter() - upstream.began
    print(
        f"| {name} | {count:,} | {seconds:.1f} s | {cpu_since(cpu, count)}"
        f" | {upstream.peak} | {upstream.overloads} | {openings}"
        f" | {upstream.served - count} |"
    )


async def main(folder, fleet, largest):
    print(
        "| Store | Accepted a second | CPU for each | p99 wait for the 202"
        " | p99 lag of the loop |"
    )
    print("| --- " * 5 + "|")
    await accept("None (`Static`)", Static(status_code=202, methods="POST"))
    await accept("SQLite", Outbox(folder / "accept.db"))
    await accept("Redis", Outbox(OutboxStore(fleet, "accept")))

    print(
        "\n| Store | Backlog | Time | CPU for each | Most at once | Overloads"
        " | Circuit openings | Repeats |"
    )
    print("| --- " * 8 + "|")
    for count in largest // 10, largest:
        await drain("SQLite", Outbox(folder / f"{count}.db"), count)
    await drain("Redis", Outbox(OutboxStore(fleet, "drain")), largest // 10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="/tmp may be in memory")
    parser.add_argument("--backlog", type=int, default=100_000)
    arguments = parser.parse_args()
    logging.getLogger("httpx_resilience").setLevel(logging.ERROR)
    durable = "--appendonly", "yes", "--appendfsync", "always"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        with RedisServer(name, *durable) as redis:
            asyncio.run(main(Path(name).resolve(), Fleet(redis.url), arguments.backlog))
