"""What watching adds to a call, and what a crawl does to the metrics.

    python -m benchmarks.listeners

Calls go straight to the transport, over an inner one that does nothing. The rows take
turns, and each shows its quickest round of CPU time, the one least disturbed.
"""

import asyncio
import contextlib
import time

import httpx
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry, generate_latest

from benchmarks.nothing import Nothing, microseconds
from httpx_resilience import ResilientTransport, opentelemetry, prometheus

CALLS = 1000
ROUNDS = 60
HOSTS = 50_000


def plain(**settings):
    return ResilientTransport(transport=Nothing(), **settings)


def with_prometheus(**settings):
    return prometheus.instrument(plain(), registry=CollectorRegistry(), **settings)


def with_opentelemetry():
    provider = MeterProvider([InMemoryMetricReader()])
    return opentelemetry.instrument(plain(), meter_provider=provider)


async def costs():
    tracer = TracerProvider().get_tracer("benchmark")
    traced = "OpenTelemetry SDK, in a recording span"
    rows = {
        "No listener": plain(),
        "A listener that does nothing": plain(listeners=[lambda event: None]),
        "Prometheus": with_prometheus(),
        "Prometheus, past `max_partitions`": with_prometheus(max_partitions=0),
        "OpenTelemetry SDK": with_opentelemetry(),
        traced: with_opentelemetry(),
    }
    rounds = {name: [] for name in rows}
    for _ in range(ROUNDS):
        for name, transport in rows.items():
            span = tracer.start_as_current_span if name == traced else None
            with (span or contextlib.nullcontext)("round"):
                rounds[name].append(await microseconds(transport, CALLS))
    print("| Watched by | µs a call | Added |\n| --- | ---: | ---: |")
    for name, times in rounds.items():
        added = min(times) - min(rounds["No listener"])
        print(f"| {name} | {min(times):.1f} | {added:.1f} |")


async def crawl():
    registry = CollectorRegistry()
    print("| Hosts visited | Series | Scrape, KiB | Scrape, ms |")
    print("| ---: | ---: | ---: | ---: |")
    async with prometheus.instrument(plain(), registry=registry) as transport:
        for number in range(1, HOSTS + 1):
            request = httpx.Request("GET", f"http://host{number}.test/")
            await transport.handle_async_request(request)
            if number in (10, 1000, HOSTS):
                times = []
                for _ in range(5):
                    start = time.process_time()
                    text = generate_latest(registry)
                    times.append(time.process_time() - start)
                series = sum(not line.startswith(b"#") for line in text.splitlines())
                size, took = len(text) / 1024, min(times) * 1000
                print(f"| {number:,} | {series:,} | {size:.0f} | {took:.0f} |")


async def main():
    await costs()
    print()
    await crawl()


if __name__ == "__main__":
    asyncio.run(main())
