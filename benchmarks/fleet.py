"""Eight workers and one Redis, through outages of the upstream and of Redis.

    python -m benchmarks.fleet

Needs `redis-server`. Everything runs on loopback, on this machine.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import tempfile
import time

from benchmarks.nothing import Nothing, microseconds
from httpx_resilience import RateLimit, ResilientTransport
from httpx_resilience.redis import Fleet
from httpx_resilience.redis._board import Record, Write
from httpx_resilience.redis._shares import Bid, divide
from tests.support.fleet import (
    FLAT_OUT,
    Crew,
    rates_seen,
    redis_outage,
    upstream_outage,
)
from tests.support.redis import RedisServer

WORKERS = 8
LOADS = {
    "even: each calls flat out": [FLAT_OUT] * WORKERS,
    "uneven: one flat out, seven idle": [FLAT_OUT] + [0] * 7,
    "uneven: one flat out, seven at 15 a second": [FLAT_OUT] + [15] * 7,
    "uneven: 400, 100, 20, 10, 5, 2, 1 and 0 a second": [400, 100, 20, 10, 5, 2, 1, 0],
}
CALLS = 500
ROUNDS = 40


@contextlib.contextmanager
def redis():
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        yield server


def circuits():
    with redis() as server:
        outage = upstream_outage(server, WORKERS, cooldown=1, cooldowns=10)
    yield "From the first opening to the last", f"{outage.spread * 1000:.0f} ms"
    yield "Probes in 10 s, with a cooldown of 1 s", outage.probes
    yield "Least time between two probes", f"{outage.closest:.2f} s"
    yield "From killing the prober until all close", f"{outage.recovery:.2f} s"


def rates():
    for name, loads in LOADS.items():
        with redis() as server:
            (rate,) = rates_seen(server, loads, 4)
        yield f"A limit of 200 a second, {name}", f"{rate:.0f} a second"


def without_redis():
    with redis() as server:
        phases, rejoined = redis_outage(server, WORKERS, load=50, seconds=4)
    for name, (calls, failed, p99) in phases.items():
        outcome = f"{failed} of {calls + failed:,} calls failed"
        yield f"Redis {name}", f"{outcome}, p99 {p99 * 1000:.1f} ms"
    yield "Workers that rejoined", rejoined


def traffic():
    limits = {"circuits": None, "circuits and a rate limit": RateLimit(rate=10**6)}
    for name, limit in limits.items():
        for load in (10, 200):
            with redis() as server, Crew(
                server, [load] * WORKERS, rate_limit=limit
            ) as crew:
                crew.watch(0.5)
                before = server.statistics("evalsha")["calls"]
                began, ended = crew.watch(2)
                scripts = server.statistics("evalsha")["calls"] - before
            what = f"Scripts run for {name}, at {load * WORKERS:,} calls a second"
            yield what, f"{scripts / (ended - began):.0f} a second"


async def cpu(server):
    """The transports take turns, and the quickest round is the least disturbed."""
    fleet = Fleet(server.url)
    alone = ResilientTransport(transport=Nothing())
    shared = ResilientTransport(transport=Nothing(), fleet=fleet)
    best = dict.fromkeys((alone, shared), float("inf"))
    async with alone:
        async with shared:
            for transport in [alone, shared] * ROUNDS:
                await asyncio.sleep(0.001)
                cost = await microseconds(transport, CALLS)
                best[transport] = min(best[transport], cost)
            began = time.process_time()
            await asyncio.sleep(3)
            background = (time.process_time() - began) / 3
    without, within = best.values()
    return [
        (
            "CPU of a call, without and with a fleet",
            f"{without:.1f} and {within:.1f} µs",
        ),
        ("CPU in the background, of one core", f"{background:.2%}"),
    ]


async def at_scale(server):
    """Redis's own time for its part in a fleet of 1,000 workers and 100 upstreams."""
    fleet, workers = Fleet(server.url, timeout=10), 1000
    bids = [Bid(f"limit:{number}", 0.002, 1, 0) for number in range(100)]

    def spent():
        return server.statistics("evalsha")["usec"]

    async with contextlib.aclosing(fleet._connect()) as link:
        for worker in range(workers):
            await divide(link, f"worker:{worker}", "", 10, bids)
        began = redis_cpu(server)
        for worker in range(workers):
            await divide(link, f"worker:{worker}", "", 10, bids)
        bid = (redis_cpu(server) - began) * 1e6 / workers / len(bids)

        with contextlib.ExitStack() as stack:
            for _ in range(workers):
                peer = stack.enter_context(
                    socket.create_connection(("127.0.0.1", server.port))
                )
                peer.sendall(f"SUBSCRIBE {fleet._channel}\r\n".encode())
                peer.recv(1024)
            board, write = fleet._board(link), Write(Record("open", "worker"), None)
            began = redis_cpu(server)
            for number in range(100):
                await board.write({f"https://upstream-{number}.test:443": write})
            news = (redis_cpu(server) - began) / 100
        await board.read()  # Loads the script.
        before = spent()
        await board.read()
    return [
        ("Redis's CPU for one bid, among 1,000 workers", f"{bid:.0f} µs"),
        ("Redis's CPU to tell 1,000 workers of a change", f"{news * 1000:.1f} ms"),
        ("Redis's CPU to read 100 circuits", f"{spent() - before} µs"),
    ]


def redis_cpu(server):
    used = server.client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def costs():
    for measure in cpu, at_scale:
        with redis() as server:
            yield from asyncio.run(measure(server))


def main():
    logging.getLogger("httpx_resilience").setLevel(logging.ERROR)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # For 1,000 subscribers.
    print("| Measure | Result |\n| --- | --- |")
    for trial in circuits, rates, without_redis, traffic, costs:
        for what, result in trial():
            print(f"| {what} | {result} |", flush=True)


if __name__ == "__main__":
    main()
