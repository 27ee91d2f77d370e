"""Sleeping until there is work."""

import asyncio
import contextlib


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until it is set or the time is up, and clear it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
