"""How long `simulate` takes, and how close it comes to a run on real sockets.

The real servers are written here and share no code with the faults.
"""

import asyncio
import logging
import time

import httpx

from benchmarks.tables import print_table
from httpx_resilience import Breaker, Bulkhead, Policy, ResilientTransport, Static
from httpx_resilience.testing import Capacity, Hung, Outage, Slow, simulate
from httpx_resilience.testing._report import summarize
from httpx_resilience.testing._traffic import drive
from tests.support.servers import answer, serve

RATE, DURATION = 100, 20
START, END = 5, 12


def server_with_an_outage():
    began = time.monotonic()

    async def script(peer):
        while True:
            await peer.request()
            if START <= time.monotonic() - began < END:
                return await peer.hang()
            await asyncio.sleep(0.1)
            await peer.send(answer())

    return script


def server_with_ten_workers():
    workers = asyncio.Semaphore(10)

    async def script(peer):
        while True:
            await peer.request()
            async with workers:
                await asyncio.sleep(0.15)
            await peer.send(answer())

    return script


async def on_sockets(policy, make_script, outages):
    async with ResilientTransport(default=policy, trust_env=False) as transport:
        async with serve(make_script()) as server:
            url = httpx.URL(server.url)
            log = await drive(transport, url, RATE, DURATION, 0, httpx.Timeout(5))
    return summarize(log, outages)


def compare(name, policy, upstream, make_script, figures):
    simulated = simulate(policy, upstream, RATE, DURATION)
    real = asyncio.run(on_sockets(policy, make_script, simulated.outages))
    for figure in figures.split():
        ours, theirs = getattr(simulated, figure), getattr(real, figure)
        shown = [f"{x:,}" if type(x) is int else f"{x:.3f} s" for x in (ours, theirs)]
        yield [name, f"`{figure}`", *shown, f"{ours / theirs - 1:+.1%}"]


def speed():
    policy = Policy(deadline=0.5, fallback=Static(json={}))
    upstream = Outage(200, 320, Hung(), then=Slow(0.05, p99=0.3))
    began = time.perf_counter()
    report = simulate(policy, upstream, rate=100, duration=600)
    took = time.perf_counter() - began
    same = report == simulate(policy, upstream, rate=100, duration=600)
    row = ["600 s", f"{report.calls:,}", f"{took:.1f} s", "yes" if same else "no"]
    print_table(["Simulated", "Calls", "Took", "Same report twice"], [row])


def agreement():
    outage = compare(
        "hung for 7 s",
        Policy(deadline=0.5, breaker=Breaker(cooldown=2), fallback=Static(json={})),
        Outage(START, END, Hung(), then=Slow(0.1)),
        server_with_an_outage,
        "good fallbacks attempts p50 p99 time_to_open time_to_recover",
    )
    overload = compare(
        "overloaded",
        Policy(deadline=1, bulkhead=Bulkhead(limit=20, queue=10)),
        Capacity(workers=10, seconds=0.15),
        server_with_ten_workers,
        "good refusals attempts p50 p99",
    )
    head = ["Upstream", "Figure", "Simulated", "Real sockets", "Difference"]
    print_table(head, [*outage, *overload])


if __name__ == "__main__":
    logging.getLogger("httpx_resilience").setLevel(logging.ERROR)
    speed()
    agreement()
