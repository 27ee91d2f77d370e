"""The client's bulkhead under overload: python -m benchmarks.overload.bulkhead"""

import logging
from statistics import median

import httpx

from benchmarks.tables import print_table
from httpx_resilience import Bulkhead, Policy, ResilientTransport, StateChanged

from .load import completed, offer
from .models import Workers, on_virtual_time

WORKERS, SERVICE, DEADLINE = 20, 0.1, 1
CAPACITY = WORKERS / SERVICE
WARM, SECONDS = 3, 20


async def measure(bulkhead: Bulkhead | None, times: int) -> tuple[float, str, int]:
    events: list[object] = []
    transport = ResilientTransport(
        default=Policy(deadline=DEADLINE, bulkhead=bulkhead),
        listeners=[events.append],
        max_connections=10_000,
        transport=Workers(WORKERS, lambda random: SERVICE * random.uniform(0.5, 1.5)),
    )
    async with httpx.AsyncClient(transport=transport) as client:
        results = await offer(
            lambda: client.get("http://upstream.test"), times * CAPACITY, SECONDS
        )
    good = completed(results, WARM, SECONDS)
    took = f"{median(r.took for r in good) * 1000:.0f} ms" if good else "-"
    opened = sum(isinstance(e, StateChanged) and e.new == "open" for e in events)
    return len(good) / (SECONDS - WARM), took, opened


def main() -> None:
    logging.disable()
    rows = []
    for name, bulkhead in ("`limit=20`", Bulkhead(limit=WORKERS)), ("none", None):
        runs = {n: on_virtual_time(measure(bulkhead, n)) for n in (1, 2, 5)}
        for times, (rate, took, opened) in runs.items():
            share = f"{rate / runs[1][0]:.0%}"
            rows.append((name, f"{times}x", f"{rate:.0f}", share, took, opened))
    head = "Bulkhead", "Load", "In time, a second", "Of 1x", "Median", "Circuit opened"
    print_table(head, rows)


if __name__ == "__main__":
    main()
