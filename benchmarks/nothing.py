"""Timing our transport alone, over an inner one that does nothing."""

import time

import httpx


class Nothing(httpx.AsyncBaseTransport):
    async def handle_async_request(self, request):
        return httpx.Response(200, stream=httpx.ByteStream(b""))


async def microseconds(transport, calls):
    """The CPU for each of so many calls."""
    request = httpx.Request("GET", "http://upstream.test/")
    start = time.process_time()
    for _ in range(calls):
        await transport.handle_async_request(request)
    return (time.process_time() - start) / calls * 1e6
