"""Processes that use an outbox, and print the body of each request that got a 202."""

import asyncio
import contextlib
import itertools
import os
import random
import resource
import signal
import sys
import time
import traceback

import httpx

from httpx_resilience import Backoff, Outbox
from httpx_resilience._fallbacks.outbox import delivery

story, url, place, *name = sys.argv[1:]
if name:
    from httpx_resilience.redis import Fleet, OutboxStore

    place = OutboxStore(Fleet(place, timeout=5), name[-1])


def new_client(pause=0.01):
    from tests.support.clients import protected

    outbox = Outbox(place, backoff=Backoff(initial=pause, maximum=pause))
    return protected(url, fallback=outbox, breaker=None)


async def post(client, body):
    if (await client.post("/", content=body)).status_code == 202:
        os.write(1, f"{body}\n".encode())


def fork(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        asyncio.run(work(*arguments))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def killed():
    """Fifty workers, two at a time, each killed as it accepts and delivers."""
    delivery.LEASE = 0.2
    client, chance = new_client(), random.Random(1)

    async def caller(name):
        for number in itertools.count():
            await post(client, f"{name}-{number}")

    async def work(life):
        await asyncio.gather(*(caller(f"{life}-{n}") for n in range(3)))

    for turn in range(25):
        for pid in [fork(work, f"{turn}{side}") for side in "ab"]:
            time.sleep(chance.uniform(0, 0.07))
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL


def together():
    """Four workers start at once on a new outbox, and stay until it is empty."""

    async def work(name):
        async with new_client() as client:
            await asyncio.gather(*(post(client, f"{name}-{n}") for n in range(50)))
            while (await client.get("/finished")).status_code != 200:
                await asyncio.sleep(0.02)

    for pid in [fork(work, name) for name in "abcd"]:
        assert os.waitpid(pid, 0)[1] == 0


def forked():
    """A child goes on with the transport after its parent has closed it, and dies."""
    client, loop = new_client(1000), asyncio.new_event_loop()
    loop.run_until_complete(post(client, "before"))
    (started, start), (closed, close) = os.pipe(), os.pipe()

    async def child():
        await post(client, "child-1")
        os.write(start, b".")
        await asyncio.to_thread(os.read, closed, 1)
        await post(client, "child-2")
        os.kill(os.getpid(), signal.SIGKILL)

    pid = fork(child)
    os.close(start)
    os.read(started, 1)
    loop.run_until_complete(post(client, "after"))
    loop.run_until_complete(client.aclose())
    os.write(close, b".")
    os.waitpid(pid, 0)


def full():
    """No file may pass 200 kB, until the last request."""

    async def work():
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
        async with new_client(1000) as client:
            for number in range(60):
                with contextlib.suppress(httpx.ConnectError):
                    await post(client, f"{number}-{'x' * 3000}")
            resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
            await post(client, "room again")

    asyncio.run(work())


globals()[story]()
