"""An upstream that answers only when told to, and a way to start calls in order."""

import asyncio
import contextlib

import httpx

from tests.support.clients import protected


async def settle():
    """Let every task go as far as it can while no time passes."""
    for _ in range(10):
        await asyncio.sleep(0)


def block(loop, seconds):
    """Virtual time passes while the loop runs nothing, as in a `time.sleep`."""
    loop._LoopTimeEventLoop__now += round(seconds * 1e6)


class Gate(httpx.AsyncBaseTransport):
    """Holds each request, known by its path, until `answer` is called for it."""

    def __init__(self):
        self.seen = []
        self.calls = {}
        self._held = {}

    async def handle_async_request(self, request):
        name = request.url.path[1:]
        self.seen.append(name)
        self._held[name] = asyncio.get_running_loop().create_future()
        return await self._held[name]

    async def start(self, *names, host="upstream.test", **options):
        for name in names:
            call = self.client.get(f"http://{host}/{name}", **options)
            self.calls[name] = asyncio.create_task(call)
        await settle()
        return self.calls[names[-1]]

    def release(self, name, answer=200):
        if isinstance(answer, Exception):
            self._held[name].set_exception(answer)
        else:
            is_status = isinstance(answer, int)
            self._held[name].set_result(httpx.Response(answer) if is_status else answer)

    async def answer(self, name, answer=200):
        self.release(name, answer)
        await settle()

    async def drain(self):
        """Answer the requests one by one, and give the order in which they came."""
        for name in self.seen:
            if not self._held[name].done():
                await self.answer(name)
        return self.seen


@contextlib.asynccontextmanager
async def gated(**settings):
    gate = Gate()
    async with protected(transport=gate, **settings) as gate.client:
        try:
            yield gate
        finally:
            for call in gate.calls.values():
                call.cancel()
            await asyncio.gather(*gate.calls.values(), return_exceptions=True)
