import asyncio
from collections import Counter

import pytest

from httpx_resilience import Bulkhead, BulkheadFull, Policy
from tests.overload.support import gated, settle
from tests.support.clients import now, own, protected, transport_of
from tests.support.servers import serve


async def flood(gate, host, calls, **options):
    await gate.start(*(f"{host}-{n}" for n in range(calls)), host=host, **options)


def sent(gate):
    return Counter(name.split("-")[0] for name in gate.seen)


@pytest.mark.virtual_time
async def test_a_host_grows_only_while_it_holds_fewer_than_remain_free():
    async with gated(max_connections=24) as gate:  # 8 are kept, and 16 are lent.
        for host in "abcde":
            await flood(gate, host, 12)
        assert sent(gate) == {"a": 8, "b": 4, "c": 2, "d": 1, "e": 1}


@pytest.mark.virtual_time
@pytest.mark.usefixtures("without_debug")
async def test_hundreds_of_hung_hosts_do_not_shut_out_a_healthy_one():
    async with gated() as gate:
        for number in range(300):
            await flood(gate, f"hung{number}", 4)
        assert 512 < len(gate.seen) < 768
        await flood(gate, "healthy", 3)
        for number in range(3):
            await gate.answer(f"healthy-{number}")
            assert gate.calls[f"healthy-{number}"].result().status_code == 200
        assert now() == 0


@pytest.mark.virtual_time
async def test_the_cap_is_hard_and_its_wait_ends_like_any_other():
    async with gated(max_connections=3, bulkhead=Bulkhead(max_wait=1)) as gate:
        for host in "abc":
            await flood(gate, host, 1)
        with pytest.raises(BulkheadFull):
            await gate.client.get("http://d/d-0")
        assert now() == 1
        await flood(gate, "e", 1)
        await gate.answer("a-0")
        assert gate.seen == ["a-0", "b-0", "c-0", "e-0"]


@pytest.mark.virtual_time
async def test_a_freed_slot_goes_to_the_waiter_whose_host_holds_fewest():
    async with gated(max_connections=24) as gate:
        await flood(gate, "a", 12)
        await flood(gate, "b", 12)
        await gate.answer("a-0")
        assert sent(gate) == {"a": 8, "b": 5}
        await gate.drain()
        assert sent(gate) == {"a": 12, "b": 12}


@pytest.mark.virtual_time
async def test_hosts_that_hold_nothing_take_turns():
    async with gated(max_connections=1) as gate:
        for host in "abc":
            await flood(gate, host, 2)
        assert await gate.drain() == ["a-0", "b-0", "c-0", "a-1", "b-1", "c-1"]


@pytest.mark.virtual_time
async def test_a_host_that_was_given_a_bulkhead_by_name_has_its_whole_limit():
    hosts = {"named": Policy(bulkhead=Bulkhead(limit=5))}
    async with gated(max_connections=1, hosts=hosts) as gate:
        await flood(gate, "other", 2)
        await flood(gate, "named", 7)
        assert sent(gate) == {"other": 1, "named": 5}


@pytest.mark.virtual_time
async def test_a_wildcard_and_a_label_borrow():
    wide = Policy(bulkhead=Bulkhead(limit=50))
    async with gated(max_connections=24, hosts={"*.test": wide, "named": wide}) as gate:
        await flood(gate, "any.test", 12)
        await flood(gate, "named", 12, extensions=own(partition="tenant"))
        assert sent(gate) == {"any.test": 8, "named": 4}


@pytest.mark.virtual_time
@pytest.mark.usefixtures("without_debug")
async def test_the_default_cap_lets_a_lone_host_reach_a_large_limit():
    async with gated(bulkhead=Bulkhead(limit=300)) as gate:
        await flood(gate, "a", 301)
        assert sent(gate) == {"a": 300}


@pytest.mark.virtual_time
async def test_a_host_takes_its_slots_along_when_it_is_named_and_unnamed():
    async with gated(max_connections=1) as gate:
        await flood(gate, "a", 2)
        await flood(gate, "b", 1)
        transport_of(gate.client).configure(hosts={"a": Policy(bulkhead=Bulkhead())})
        await settle()
        assert sent(gate) == {"a": 2, "b": 1}
        transport_of(gate.client).configure(hosts={})
        await flood(gate, "c", 1)
        for name in "b-0", "a-0":
            await gate.answer(name)
            assert "c-0" not in gate.seen
        await gate.answer("a-1")
        assert "c-0" in gate.seen


async def test_the_limit_bounds_the_connections():
    async with serve() as server:
        async with protected(server.url, bulkhead=Bulkhead(limit=3)) as client:
            await asyncio.gather(*(client.get("/") for _ in range(30)))
        assert (server.accepted, len(server.requests)) == (3, 30)
