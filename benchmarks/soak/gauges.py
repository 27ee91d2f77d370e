"""What the client holds between rounds, and whether that stays flat."""

import asyncio
import gc
import sys
from typing import NamedTuple

import psutil

# Freed buffers leave holes in the heap, of a few MiB.
_RSS_GROWTH = 16 * 2**20
_BLOCK_GROWTH = 10_000  # Idle connections come and go, with about 60 blocks each.


class Sample(NamedTuple):
    checked: int
    rss: int
    blocks: int  # Python's live allocations: finer than `rss`, and they do shrink.
    descriptors: int  # Other than those of pooled connections.
    connections: int
    tasks: int
    held: int  # Slots, and places in queues.


async def sample(transport, checked):
    await asyncio.sleep(0.05)  # Sockets that were aborted close in a later turn.
    gc.collect()
    process, records = psutil.Process(), transport.snapshot().values()
    connections = sum(record.connections for record in records)
    return Sample(
        checked,
        process.memory_info().rss,
        sys.getallocatedblocks(),
        process.num_fds() - connections,
        connections,
        len(asyncio.all_tasks()),
        sum(record.in_flight + record.queued for record in records),
    )


def leaks(samples):
    """The first sample is from before any call, and the last from after closing."""
    before, warm, *later = samples
    for now in (warm, *later):
        when = f"after {now.checked:,} responses"
        if now.descriptors > before.descriptors:
            yield f"Descriptors grew by {now.descriptors - before.descriptors} {when}"
        if now.tasks > before.tasks:
            yield f"Tasks grew by {now.tasks - before.tasks} {when}"
        if now.held:
            yield f"Slots or places in queues were still held {when}"
        if now.rss - warm.rss > _RSS_GROWTH:
            yield f"Memory grew by {(now.rss - warm.rss) / 2**20:.0f} MiB {when}"
        if now.blocks - warm.blocks > _BLOCK_GROWTH:
            yield f"Python's blocks grew by {now.blocks - warm.blocks:,} {when}"
    if samples[-1].connections:
        yield "Connections outlived the client"
