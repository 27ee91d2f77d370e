"""Mocked upstreams and traffic, for tests on virtual time."""

import asyncio

import httpx

from tests.support.clients import now, result_of


def after(seconds, status=200, **response):
    """A respx side effect that answers after a while."""

    async def respond(request):
        await asyncio.sleep(seconds)
        return httpx.Response(status, **response)

    return respond


def in_turn(*steps):
    """A side effect that takes each step once, and the last one ever after.

    A step is a status, a response, an exception's class or another side effect.
    """
    steps = list(steps)

    async def respond(request):
        respond.times.append(now())
        respond.requests.append(request)
        step = steps.pop(0) if len(steps) > 1 else steps[0]
        if isinstance(step, type):
            raise step("mocked")
        if callable(step):
            return await step(request)
        return httpx.Response(step) if isinstance(step, int) else step

    respond.times, respond.requests = [], []
    return respond


class Pieces(httpx.AsyncByteStream):
    """A body that yields each bytes, sleeps for each number and raises each error."""

    def __init__(self, *steps):
        self.steps = steps
        self.closed = False

    async def __aiter__(self):
        for step in self.steps:
            if isinstance(step, bytes):
                yield step
            elif isinstance(step, type):
                raise step("mocked")
            else:
                await asyncio.sleep(step)

    async def aclose(self):
        self.closed = True


def streamed(*steps, status=200, headers=None):
    """A side effect that answers at once, with a body of `Pieces`."""

    async def respond(request):
        return httpx.Response(status, headers=headers, stream=Pieces(*steps))

    return respond


async def steady(call, rate, seconds):
    """Start `call()` at a fixed rate, whatever becomes of earlier ones."""
    began, calls = now(), []
    for tick in range(round(rate * seconds)):
        await asyncio.sleep(round(began + tick / rate - now(), 6))
        calls.append(asyncio.create_task(result_of(call())))
    return await asyncio.gather(*calls)
