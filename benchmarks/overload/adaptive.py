"""An adaptive limit on a changing upstream: python -m benchmarks.overload.adaptive"""

import asyncio
import random
from statistics import fmean
from typing import NamedTuple

import httpx

from benchmarks.tables import print_table
from httpx_resilience import Adaptive, Bulkhead, Policy, ResilientTransport

from .load import Result, completed, offer
from .models import Workers, on_virtual_time

RATE = 1100


class Phase(NamedTuple):
    name: str
    seconds: int
    workers: int
    unloaded: float = 0.1
    noisy: bool = False

    def service_time(self, random: random.Random) -> float:
        noise = (
            random.lognormvariate(-0.5, 1) if self.noisy else random.uniform(0.9, 1.1)
        )
        return self.unloaded * noise

    def good(
        self, results: list[Result], start: float, end: float
    ) -> tuple[float, float]:
        """Throughput as a share of the possible, and latency over the unloaded."""
        took = [r.took for r in completed(results, start, end)]
        possible = self.workers / self.unloaded * (end - start)
        return len(took) / possible, fmean(took or [0]) / self.unloaded


STORIES = [
    [
        Phase("100 workers", 5, 100),
        Phase("then 20", 15, 20),
        Phase("then 100 again", 10, 100),
        Phase("then 3 times as slow", 15, 100, unloaded=0.3),
    ],
    [Phase("20 workers from the start", 15, 20)],
    [Phase("100 workers, heavy tail", 20, 100, noisy=True)],
]


async def play(story: list[Phase]) -> list[tuple[object, ...]]:
    upstream = Workers(story[0].workers, story[0].service_time)
    bulkhead = Bulkhead(limit=100, max_wait=0.02, adaptive=Adaptive())
    policy = Policy(deadline=5, bulkhead=bulkhead)
    transport = ResilientTransport(default=policy, transport=upstream)
    async with httpx.AsyncClient(transport=transport) as client:
        seconds = sum(phase.seconds for phase in story)
        load = asyncio.create_task(
            offer(lambda: client.get("http://upstream.test"), RATE, seconds)
        )
        limits = []
        for phase in story:
            upstream.count, upstream.seconds = phase.workers, phase.service_time
            await asyncio.sleep(phase.seconds)
            limits.append(next(iter(transport.snapshot().values())).limit)
        results = await load

    rows: list[tuple[object, ...]] = []
    start = 0
    for phase, limit in zip(story, limits, strict=True):
        end, settled = start + phase.seconds, "never"
        throughput, latency = phase.good(results, start, end)
        # The first second from which the next one, and all the rest, meet the aim.
        for second in range(start, end):
            spans = [phase.good(results, second, until) for until in (second + 1, end)]
            if all(share >= 0.9 and times <= 2 for share, times in spans):
                settled, (throughput, latency) = f"{second - start} s", spans[1]
                break
        rows.append(
            (phase.name, settled, f"{throughput:.0%}", f"{latency:.2f}x", limit)
        )
        start = end
    return rows


def main() -> None:
    head = "Upstream", "Settled after", "Throughput", "Latency", "Limit at the end"
    print_table(head, [row for s in STORIES for row in on_virtual_time(play(s))])


if __name__ == "__main__":
    main()
