import asyncio
import dataclasses
import json

import pytest

from httpx_resilience import (
    Breaker,
    Bulkhead,
    Policy,
    RateLimit,
    ResilientTransport,
    Snapshot,
)
from tests.support.clients import own, protected, record, transport_of
from tests.support.servers import serve
from tests.watching.support import NAME, a_bad_day, in_background, scripted


def test_a_new_transport_has_no_partitions():
    assert ResilientTransport(verify=False).snapshot() == {}


@pytest.mark.looptime
async def test_a_snapshot_counts_what_happened():
    async with scripted() as client:
        await a_bad_day(client)
        assert dataclasses.replace(record(client), latency=None) == Snapshot(
            state="closed",
            forced=False,
            in_flight=0,
            queued=0,
            limit=100,
            connections=0,
            successes=4,
            failures=3,
            neutrals=1,
            refusals=4,
            retries=2,
            hedges=1,
            fallbacks=1,
            latency=None,
        )


@pytest.mark.looptime
async def test_a_snapshot_shows_one_moment():
    async with scripted(bulkhead=Bulkhead(limit=2)) as client:
        async with in_background(client, *["/200/1"] * 5):
            busy = record(client)
            assert "partitions=1 open=0 in_flight=2 queued=3" in repr(client._transport)
        done = record(client)
    assert (busy.in_flight, busy.queued, busy.limit, busy.latency) == (2, 3, 2, None)
    assert (done.in_flight, done.queued, done.latency) == (0, 0, 1)


@pytest.mark.looptime
async def test_calls_that_wait_for_a_token_are_queued_too():
    async with scripted(rate_limit=RateLimit(rate=1, burst=1), bulkhead=None) as client:
        async with in_background(client, *["/200"] * 3):
            assert (record(client).queued, record(client).limit) == (2, None)


async def test_idle_connections_count():
    async with serve() as server, protected(server.url) as client:
        await asyncio.gather(*(client.get("/") for _ in range(3)))
        assert record(client).connections == server.accepted == 3


async def test_partitions_are_named_by_origin_prefix_and_label():
    hosts = {"upstream.test/200": Policy(breaker=Breaker(failures=9))}
    async with scripted(hosts=hosts) as client:
        for url in "HTTP://Upstream.Test.:80/404", "/200/0", "https://[::1]/404":
            await client.get(url)
        await client.get("/404", extensions=own(partition='a "b"\nc'))
        assert list(transport_of(client).snapshot()) == [
            NAME,
            f"{NAME}/200",
            "https://[::1]:443",
            f"{NAME}#a%20%22b%22%0Ac",
        ]


@pytest.mark.looptime
async def test_looking_moves_no_circuit():
    async with scripted(breaker=Breaker(failures=1, cooldown=1)) as client:
        await client.get("/503")
        await asyncio.sleep(2)
        assert record(client).state == "open"
        async with in_background(client, "/200/1"):
            assert record(client).state == "half_open"
        assert record(client).state == "closed"


async def test_a_record_can_be_served_as_json():
    async with scripted() as client:
        await client.get("/200")
        text = json.dumps(dataclasses.asdict(record(client)), allow_nan=False)
    assert json.loads(text)["successes"] == 1
