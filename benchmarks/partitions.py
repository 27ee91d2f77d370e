"""The memory that partitions take, and that it stays flat however many hosts are met.

    python -m benchmarks.partitions

Each host gets one call. Memory is what tracemalloc sees after a collection.
"""

import asyncio
import gc
import tracemalloc

import httpx

from httpx_resilience import ResilientTransport

KIB = 1024


def held():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def measure(counts):
    """For each count of hosts: the partitions kept, and the bytes held."""
    inner = httpx.MockTransport(lambda request: httpx.Response(200))
    transport = ResilientTransport(transport=inner)
    rows, visited = [], 0
    async with httpx.AsyncClient(transport=transport) as client:
        await client.get("http://first.test")
        tracemalloc.start()
        try:
            before = held()
            for count in counts:
                for host in range(visited, count):
                    await client.get(f"http://host-{host}.test")
                visited = count
                rows.append((count, len(transport.snapshot()), held() - before))
        finally:
            tracemalloc.stop()
    return rows


def main():
    print("| Hosts visited | Partitions | Memory, KiB | KiB for each partition |")
    print("| ---: | ---: | ---: | ---: |")
    for hosts, kept, size in asyncio.run(measure([1_000, 10_000, 30_000, 50_000])):
        print(f"| {hosts:,} | {kept:,} | {size / KIB:,.0f} | {size / KIB / kept:.1f} |")


if __name__ == "__main__":
    main()
