import asyncio

import httpx
import pytest

from httpx_resilience import (
    Breaker,
    Bulkhead,
    CircuitOpen,
    LastGood,
    Policy,
    RateLimit,
    RateLimited,
    ResilientTransport,
    StateChanged,
    Static,
    degraded,
)
from tests.support.clients import URL, now, own, record, result_of, transport_of
from tests.watching.support import NAME, by_path, in_background, scripted


def new_loop():
    """Unlike `asyncio.run`, it leaves the loop of pytest-asyncio in its place."""
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


def one_call(transport, path="/200"):
    """Makes it on a loop of its own."""
    client = httpx.AsyncClient(transport=transport, base_url=URL)
    with new_loop() as runner:
        return runner.run(result_of(client.get(path)))


@pytest.fixture
def transport():
    return ResilientTransport(transport=httpx.MockTransport(by_path))


@pytest.mark.parametrize("breaker", [Breaker(), Breaker(enforce=False), None])
@pytest.mark.looptime
async def test_a_circuit_forced_open_stays_so_until_reset(breaker):
    async with scripted(breaker=breaker) as client:
        circuit = transport_of(client).circuit(URL)
        circuit.force_open()
        await asyncio.sleep(3600)
        with pytest.raises(CircuitOpen, match="forced open") as refusal:
            await client.get("/200")
        assert refusal.value.retry_after is None
        assert (record(client).state, record(client).forced) == ("open", True)
        circuit.reset()
        assert await result_of(client.get("/200")) == 200
        assert not record(client).forced


@pytest.mark.looptime
async def test_forcing_open_refuses_the_queue_and_lets_calls_in_flight_end():
    async with scripted(bulkhead=Bulkhead(limit=1)) as client:
        async with in_background(client, "/200/1", "/200") as (running, waiting):
            transport_of(client).circuit(URL).force_open()
            assert (await waiting, now()) == (CircuitOpen, 0)
        assert (running.result(), record(client).state) == (200, "open")


async def test_forcing_open_brings_out_the_fallback():
    async with scripted(fallback=Static(text="spare")) as client:
        transport_of(client).circuit(URL).force_open()
        response = await client.get("/200")
    assert (response.text, type(degraded(response).cause)) == ("spare", CircuitOpen)


async def test_a_circuit_forced_closed_lets_all_through_until_reset():
    async with scripted(breaker=Breaker(failures=1)) as client:
        await client.get("/503")
        circuit = transport_of(client).circuit(URL)
        circuit.force_closed()
        assert [await result_of(client.get("/503")) for _ in range(3)] == [503] * 3
        circuit.reset()
        assert [await result_of(client.get("/503")) for _ in range(2)] == [
            503,
            CircuitOpen,
        ]


async def test_each_move_by_hand_is_one_event():
    events = []
    async with scripted(listeners=[events.append]) as client:
        circuit = transport_of(client).circuit(URL)
        for move in circuit.force_open, circuit.force_closed, circuit.reset:
            move()
            move()
    assert events == [
        StateChanged(NAME, "closed", "open", forced=True),
        StateChanged(NAME, "open", "closed", forced=True),
        StateChanged(NAME, "closed", "closed", forced=False),
    ]


@pytest.mark.parametrize(
    "url", [NAME, "HTTP://UPSTREAM.test./", f"{URL}/any/path?x=1", httpx.URL(URL)]
)
async def test_a_circuit_is_found_however_its_url_is_spelt(url):
    async with scripted() as client:
        transport_of(client).circuit(url).force_open()
        assert await result_of(client.get("/200")) is CircuitOpen
        assert await result_of(client.get("https://upstream.test/200")) == 200


async def test_a_prefix_and_a_label_have_circuits_of_their_own():
    hosts = {"upstream.test/201": Policy(breaker=Breaker())}
    async with scripted(hosts=hosts) as client:
        transport_of(client).circuit(f"{URL}/201").force_open()
        transport_of(client).circuit(URL, partition="a").force_open()
        results = [
            await result_of(client.get(path, extensions=own(partition=label)))
            for path, label in [
                ("/201", None),
                ("/200", "a"),
                ("/200", "b"),
                ("", None),
            ]
        ]
    assert results == [CircuitOpen, CircuitOpen, 200, 200]


async def test_a_name_from_the_snapshot_finds_its_circuit():
    async with scripted() as client:
        await client.get("/200", extensions=own(partition="tenant 7"))
        (name,) = transport_of(client).snapshot()
        transport_of(client).circuit(name).force_open()
        assert transport_of(client).snapshot()[name].state == "open"
        assert await result_of(client.get("/200")) == 200


@pytest.mark.parametrize("url", ["upstream.test", "/path", "", "ftp://upstream.test"])
def test_a_circuit_needs_a_whole_url(transport, url):
    with pytest.raises(ValueError, match="whole URL"):
        transport.circuit(url)


async def test_a_forced_circuit_outlasts_a_crawl_and_a_new_policy():
    async with scripted(max_hosts=2) as client:
        transport_of(client).circuit(URL).force_open()
        for number in range(10):
            await client.get(f"http://host{number}.test/200")
        transport_of(client).configure(default=Policy(breaker=None))
        assert await result_of(client.get("/200")) is CircuitOpen


def test_a_circuit_can_be_forced_before_any_loop_runs(transport):
    transport.circuit(URL).force_open()
    assert transport.snapshot()[NAME].forced
    assert one_call(transport) is CircuitOpen


def test_a_circuit_can_be_forced_between_two_loops(transport):
    circuit = transport.circuit(URL)
    assert one_call(transport) == 200
    circuit.force_open()
    assert one_call(transport) is CircuitOpen


def test_a_policy_given_before_any_loop_holds_on_every_loop(transport):
    transport.reset()
    transport.configure(default=Policy(fallback=Static(status_code=203)))
    assert [one_call(transport, "/503") for _ in range(2)] == [203, 203]


def test_a_new_loop_starts_clean(transport):
    transport.configure(default=Policy(breaker=Breaker(failures=1, cooldown=60)))
    assert one_call(transport, "/503") == 503
    assert one_call(transport) == 200


async def test_another_thread_can_steer():
    async with scripted(bulkhead=Bulkhead(limit=1)) as client:
        transport = transport_of(client)
        paths = "/200/60", "/200", "/200/60", "/200"
        async with in_background(client, *paths) as calls:
            wider = Policy(bulkhead=Bulkhead(limit=2))
            await asyncio.to_thread(transport.configure, default=wider)
            assert await calls[1] == 200
            await asyncio.to_thread(transport.circuit(URL).force_open)
            assert await calls[3] is CircuitOpen
            await asyncio.to_thread(transport.reset)
            seen = (await asyncio.to_thread(transport.snapshot))[NAME]
            assert (seen.state, seen.in_flight, seen.refusals) == ("closed", 2, 0)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            calls.clear()


def test_waiters_on_a_paused_loop_can_be_steered(transport):
    async def start():
        calls = [asyncio.create_task(client.get("/200")) for _ in range(2)]
        await asyncio.sleep(0)
        return calls[1]

    transport.configure(default=Policy(rate_limit=RateLimit(rate=0.5, burst=1)))
    client = httpx.AsyncClient(transport=transport, base_url=URL)
    with new_loop() as runner:
        waiting = runner.run(start())
        transport.configure(default=Policy(rate_limit=RateLimit(rate=1000, burst=1)))
        runner.run(asyncio.wait([waiting], timeout=1))
        assert waiting.result().status_code == 200


async def test_reset_clears_circuits_tokens_and_stored_answers():
    settings = {
        "breaker": Breaker(failures=1, cooldown=60),
        "rate_limit": RateLimit(rate=0.001, burst=2),
        "fallback": LastGood(),
    }
    async with scripted(**settings) as client:
        transport = transport_of(client)
        await client.get("/200")
        await client.get("/503")
        transport.circuit("http://other.test").force_open()
        assert degraded(await client.get("/200"))
        transport.reset()
        assert transport.snapshot() == {}
        results = [await result_of(client.get("/404")) for _ in range(2)]
        assert results + [await result_of(client.get("/200"))] == [
            404,
            404,
            RateLimited,
        ]


@pytest.mark.looptime
async def test_reset_leaves_calls_their_slots_and_places():
    async with scripted(bulkhead=Bulkhead(limit=1)) as client:
        async with in_background(client, *["/200/1"] * 3) as calls:
            transport_of(client).reset()
            assert (record(client).in_flight, record(client).queued) == (1, 2)
    assert ([call.result() for call in calls], now()) == ([200] * 3, 3)
