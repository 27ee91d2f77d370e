"""Members of a fleet inside the test's own process, each with a mocked upstream."""

import asyncio
import logging

import httpx

from httpx_resilience import Breaker
from httpx_resilience.redis import Fleet
from tests.support.clients import URL, eventually, protected, result_of, transport_of

NAME = f"{URL}:80"
CIRCUITS = "httpx-resilience:circuits:v1"
CHANNEL = "httpx-resilience:news:v1:0"


class Worker:
    """`status` is what the upstream answers this worker, once `gate` is set."""

    def __init__(self, fleet, cooldown=60, **settings):
        settings.setdefault("breaker", Breaker(failures=2, cooldown=cooldown))
        self.status, self.sent, self.gate = 200, 0, asyncio.Event()
        self.gate.set()
        self.client = protected(
            fleet=Fleet(fleet) if isinstance(fleet, str) else fleet,
            transport=httpx.MockTransport(self._respond),
            **settings,
        )
        self.transport = transport_of(self.client)
        self.circuit = self.transport.circuit(URL)

    async def _respond(self, request):
        self.sent += 1
        await self.gate.wait()
        return httpx.Response(self.status)

    @property
    def record(self):
        return self.transport.snapshot()[NAME]

    @property
    def peers(self):
        return self.transport._keeper.runtime.registry.peers

    def call(self, **options):
        return result_of(self.client.get("/", **options))

    async def trip(self):
        self.status = 503
        assert [await self.call(), await self.call()] == [503, 503]

    async def probe(self):
        """Call until one call gets through to the upstream."""
        async with asyncio.timeout(10):
            while not isinstance(result := await self.call(), int):
                await asyncio.sleep(0.005)
        return result

    async def hang_a_probe(self):
        self.gate.clear()
        sent, probe = self.sent, asyncio.create_task(self.probe())
        await eventually(lambda: self.sent > sent)
        return probe


async def become(state, *workers):
    await eventually(lambda: all(worker.record.state == state for worker in workers))


async def in_step(*workers):
    """Wait until each has told Redis all it had to, and heard all that Redis holds."""
    for worker in workers:
        await eventually(lambda peers=worker.peers: peers._link.up)
        await worker.peers.tell()
    for worker in workers:
        await worker.peers.catch_up()


def said(caplog, text, level=logging.WARNING):
    records = caplog.records
    return sum(text in r.getMessage() and r.levelno == level for r in records)
