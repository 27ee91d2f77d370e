"""An upstream to deliver to, and a look into an outbox."""

import asyncio
import contextlib
import inspect
import os
import sys
from pathlib import Path

from httpx_resilience import Backoff, Outbox
from httpx_resilience._fallbacks.outbox.provider import locate
from tests.support.clients import eventually, protected, transport_of
from tests.support.servers import answer, serve

AT_ONCE = Backoff(initial=0.01, maximum=0.01)
NEVER = Backoff(initial=1000, maximum=1000)


def eager(place, **settings):
    return Outbox(place, **{"backoff": AT_ONCE, **settings})


class Receiver:
    """Answers with `status`: a number, or a function of the request."""

    def __init__(self):
        self.status = 503
        self.headers = []
        self.taken = []

    async def script(self, peer):
        while True:
            seen = await peer.request()
            status = self.status(seen) if callable(self.status) else self.status
            if inspect.isawaitable(status):
                status = await status
            if status < 300:
                self.taken.append(seen)
            await peer.send(answer(status=status, headers=self.headers))

    def client(self, outbox, **settings):
        return protected(self.url, fallback=outbox, **{"breaker": None, **settings})

    @property
    def bodies(self):
        return sorted(seen.body for seen in self.taken)


@contextlib.asynccontextmanager
async def receiving():
    receiver = Receiver()
    async with serve(receiver.script) as server:
        receiver.url, receiver.requests = server.url, server.requests
        yield receiver


async def hang(seen):
    await asyncio.Event().wait()


def session(place):
    return contextlib.aclosing(locate(place)._open_outbox(None))


async def letters(place):
    async with session(place) as store:
        return await store.page("")


async def settled(place, condition=lambda found: not found):
    """The letters, once they meet a condition: by default, that there are none."""
    async with asyncio.timeout(20), session(place) as store:
        while not condition(found := await store.page("")):
            await asyncio.sleep(0.005 + len(found) / 1000)
        return found


def are(state):
    return lambda found: found and all(letter.state == state for letter in found)


async def started(client):
    """Wait until its outbox has made all that it found due."""
    *_, office = transport_of(client)._keeper.runtime._services.values()
    await eventually(lambda: office.delivery._hastened)


async def leave(place, receiver, *bodies, **settings):
    """Have requests accepted by a process that ends before it delivers any."""
    before, receiver.status = receiver.status, 503
    async with receiver.client(Outbox(place, backoff=NEVER, **settings)) as client:
        await started(client)
        responses = [await client.post("/notify", content=body) for body in bodies]
    receiver.status = before
    return [response.json()["outbox_id"] for response in responses]


async def run_workers(*arguments):
    """The lines that `workers.py` prints."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.outbox.workers", *map(str, arguments)),
        cwd=Path(__file__).parents[2],
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
    assert process.returncode == 0
    return output.splitlines()
