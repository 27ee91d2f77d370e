import asyncio

import pytest

from httpx_resilience import (
    Bulkhead,
    BulkheadFull,
    Policy,
    Priority,
    deadline,
    priority,
)
from tests.overload.support import gated
from tests.support.clients import own, record

pytestmark = pytest.mark.virtual_time

ONE = Bulkhead(limit=1)
CRITICAL = own(priority=Priority.CRITICAL)
OPTIONAL = own(priority=Priority.OPTIONAL)


async def test_a_higher_priority_goes_first_and_equals_keep_their_order():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("running")
        await gate.start("o1", "o2", extensions=OPTIONAL)
        await gate.start("n1", "n2")
        await gate.start("c1", "c2", extensions=CRITICAL)
        assert await gate.drain() == ["running", "c1", "c2", "n1", "n2", "o1", "o2"]


async def test_a_full_queue_loses_the_newest_of_its_lowest_waiters():
    async with gated(bulkhead=Bulkhead(limit=1, queue=3)) as gate:
        await gate.start("running")
        displaced = await gate.start("o1", "o2", extensions=OPTIONAL)
        await gate.start("normal")
        await gate.start("critical", extensions=CRITICAL)
        with pytest.raises(BulkheadFull, match="higher priority took"):
            displaced.result()
        assert await gate.drain() == ["running", "critical", "normal", "o1"]


@pytest.mark.parametrize("level", [Priority.OPTIONAL, Priority.NORMAL])
async def test_no_call_displaces_its_equal_or_its_better(level):
    async with gated(bulkhead=Bulkhead(limit=1, queue=1)) as gate:
        await gate.start("running", "waiting")
        with pytest.raises(BulkheadFull, match="full queue of 1"):
            await gate.client.get("/late", extensions=own(priority=level))
        assert await gate.drain() == ["running", "waiting"]


async def test_reserved_slots_serve_only_critical_calls():
    async with gated(bulkhead=Bulkhead(limit=3, reserved=1)) as gate:
        await gate.start("n1", "n2", "n3")
        assert gate.seen == ["n1", "n2"]
        await gate.start("c1", "c2", extensions=CRITICAL)
        assert gate.seen == ["n1", "n2", "c1"]
        await gate.answer("c1")
        await gate.answer("c2")
        assert (gate.seen[3:], record(gate.client).queued) == (["c2"], 1)
        await gate.answer("n1")
        assert gate.seen[4:] == ["n3"]


async def test_a_request_beats_a_block_which_beats_the_policy():
    async with gated(bulkhead=ONE, priority=Priority.OPTIONAL) as gate:
        await gate.start("running", "policy")
        with priority(Priority.CRITICAL):
            await gate.start("request", extensions=own(priority=Priority.NORMAL))
            with deadline(100):
                await gate.start("block")
        assert await gate.drain() == ["running", "block", "request", "policy"]


async def test_the_innermost_block_decides():
    async with gated(bulkhead=ONE) as gate:
        await gate.start("running")
        with priority(Priority.CRITICAL), priority(Priority.OPTIONAL):
            await gate.start("inner")
        await gate.start("plain")
        assert await gate.drain() == ["running", "plain", "inner"]


async def test_a_task_that_outlives_its_block_loses_the_priority():
    async def later():
        await asyncio.sleep(1)
        with deadline(100):
            await gate.start("later")

    async with gated(bulkhead=ONE) as gate:
        await gate.start("running", "plain")
        with priority(Priority.CRITICAL):
            task = asyncio.create_task(later())
        await task
        assert await gate.drain() == ["running", "plain", "later"]


async def test_a_prefix_with_a_priority_shares_its_hosts_queue():
    hosts = {"upstream.test/login": Policy(priority=Priority.CRITICAL)}
    async with gated(bulkhead=ONE, hosts=hosts) as gate:
        await gate.start("running", "plain", "login")
        assert await gate.drain() == ["running", "login", "plain"]


async def test_a_block_in_a_generator_can_be_closed_by_another_task():
    async def pages():
        with priority(Priority.CRITICAL):
            yield

    async with gated(bulkhead=ONE) as gate:
        await gate.start("running", "plain")
        await anext(generator := pages())
        await asyncio.ensure_future(generator.aclose())
        await gate.start("after")
        assert await gate.drain() == ["running", "plain", "after"]


async def test_a_priority_must_be_a_priority():
    with pytest.raises(TypeError, match="priority must be of type Priority, not 2"):
        with priority(2):
            pass
