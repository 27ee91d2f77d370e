import asyncio

import pytest

from httpx_resilience import Breaker, Policy
from tests.support.clients import protected, record, transport_of
from tests.support.mocks import in_turn


@pytest.mark.looptime
async def test_asking_for_fewer_probes_than_have_passed_closes_the_circuit(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, 200))
    async with protected(breaker=Breaker(failures=1, cooldown=1, probes=2)) as client:
        await client.get("/")
        await asyncio.sleep(1)
        await client.get("/")
        transport_of(client).configure(default=Policy(breaker=Breaker(probes=1)))
        assert (await client.get("/")).status_code == 200
        assert record(client).state == "closed"
