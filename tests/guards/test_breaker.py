import asyncio
import errno
import random
import time

import httpx
import pytest

from httpx_resilience import (
    Backoff,
    Breaker,
    Bulkhead,
    CircuitOpen,
    DeadlineExceeded,
    Retry,
    StateChanged,
)
from tests.support.clients import now, own, protected, record, result_of
from tests.support.mocks import after, in_turn, steady, streamed
from tests.support.servers import answer, serve

virtual_time = pytest.mark.virtual_time
HUNG = after(1000)


async def results(client, count, **options):
    return [await result_of(client.get("/", **options)) for _ in range(count)]


def tally(client):
    counts = record(client)
    return counts.successes, counts.failures, counts.neutrals


@virtual_time
async def test_the_reference_trace(upstream):
    upstream.get("/").mock(
        side_effect=lambda _: httpx.Response(
            200 if now() in (3, 4, 6, 7, 8, 9) else 503
        )
    )
    trace = []
    async with protected(breaker=Breaker(failures=3, cooldown=3)) as client:
        for _ in range(10):
            trace.append((await result_of(client.get("/")), record(client).state))
            await asyncio.sleep(1)
    refused = (CircuitOpen, "open")
    assert trace == [
        *[(503, "closed"), (503, "closed"), (503, "open"), refused, refused],
        *[(503, "open"), refused, refused, (200, "closed"), (200, "closed")],
    ]


@virtual_time
@pytest.mark.parametrize("probes", [1, 3])
async def test_a_half_open_circuit_lets_exactly_its_probes_through(upstream, probes):
    route = upstream.get("/").mock(side_effect=in_turn(503, after(0.1)))
    async with protected(breaker=Breaker(failures=1, probes=probes)) as client:
        await client.get("/")
        await asyncio.sleep(1)
        got = await asyncio.gather(*(result_of(client.get("/")) for _ in range(200)))
        assert record(client).state == "closed"
    assert (got.count(200), got.count(CircuitOpen)) == (probes, 200 - probes)
    assert route.call_count == 1 + probes


@virtual_time
async def test_one_failed_probe_of_several_opens_the_circuit_again(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, 200, 503))
    async with protected(breaker=Breaker(failures=1, probes=2)) as client:
        await client.get("/")
        await asyncio.sleep(1)
        await client.get("/")
        assert record(client).state == "half_open"
        assert await results(client, 2) == [503, CircuitOpen]


@virtual_time
async def test_a_busy_upstream_opens_the_default_breaker_only_by_dying():
    chance, changes = random.Random(1), []

    async def respond(request):
        await asyncio.sleep(0.005)
        return httpx.Response(503 if now() >= 4 or chance.random() < 0.2 else 200)

    def note(event):
        if isinstance(event, StateChanged):
            changes.append((now(), event.new))

    asyncio.get_running_loop().set_debug(False)
    inner = httpx.MockTransport(respond)
    async with protected(transport=inner, listeners=[note]) as client:
        await steady(lambda: client.get("/"), rate=1000, seconds=5.5)
    ((when, state),) = changes
    assert state == "open" and 4.9 < when < 5.5


@virtual_time
async def test_a_burst_of_resets_does_not_open_the_default_breaker(upstream):
    upstream.get("/").mock(side_effect=after(0.01, 502))
    async with protected() as client:
        await asyncio.gather(*(client.get("/") for _ in range(30)))
        assert (record(client).state, record(client).failures) == ("closed", 30)


@virtual_time
async def test_calls_one_at_a_time_open_the_default_breaker_at_five(upstream):
    upstream.get("/").mock(side_effect=in_turn(*[503] * 4, 200, 503))
    async with protected() as client:
        assert await results(client, 11) == [*[503] * 4, 200, *[503] * 5, CircuitOpen]


@virtual_time
async def test_the_rate_counts_once_the_window_holds_enough_calls(upstream):
    upstream.get("/").mock(side_effect=in_turn(*[200, 503] * 10))
    async with protected(breaker=Breaker(failures=None, min_calls=6)) as client:
        assert await results(client, 7) == [*[200, 503] * 3, CircuitOpen]


@virtual_time
async def test_the_rate_forgets_what_is_older_than_the_window(upstream):
    upstream.get("/").mock(side_effect=in_turn(*[200] * 50, 503))
    async with protected(breaker=Breaker(failures=None, min_calls=4)) as client:
        await results(client, 53)
        await asyncio.sleep(12)
        assert await results(client, 5) == [*[503] * 4, CircuitOpen]


@virtual_time
async def test_on_a_busy_upstream_the_rate_must_last_for_the_grace(upstream):
    steps = [after(0.05), after(0.05, 503), after(0.05, 503)] * 100
    upstream.get("/").mock(side_effect=in_turn(*steps))
    async with protected(breaker=Breaker(cooldown=10)) as client:
        got = await steady(lambda: client.get("/"), rate=100, seconds=2)
    assert got.index(CircuitOpen) == pytest.approx(125, abs=3)


@virtual_time
async def test_with_both_rules_off_nothing_opens_it(upstream):
    upstream.get("/").respond(503)
    async with protected(breaker=Breaker(failures=None, failure_rate=None)) as client:
        assert set(await results(client, 40)) == {503}


@virtual_time
async def test_a_backoff_grows_while_probes_fail_and_starts_over_after(upstream):
    effect = in_turn(*[503] * 6, 200, 503)
    upstream.get("/").mock(side_effect=effect)
    breaker = Breaker(failures=1, cooldown=Backoff(initial=1, maximum=8))
    async with protected(breaker=breaker) as client:
        while len(effect.times) < 9:
            try:
                await client.get("/")
            except CircuitOpen as refusal:
                await asyncio.sleep(round(refusal.retry_after, 6))
    pauses = [b - a for a, b in zip(effect.times, effect.times[1:], strict=False)]
    for pause, full in zip(pauses[:6], [1, 2, 4, 8, 8, 8], strict=True):
        assert full / 2 <= pause <= full
    assert len(set(pauses[3:6])) == 3
    assert pauses[6:] == [0, pytest.approx(1)]


@virtual_time
@pytest.mark.parametrize(
    "step, expected",
    [(status, (1, 0, 0)) for status in (200, 304, 400, 404, 501, 505, 525)]
    + [(status, (0, 1, 0)) for status in (500, 502, 503, 504, 520, 524, 529)]
    + [
        (429, (0, 0, 1)),
        (httpx.ConnectError, (0, 1, 0)),
        (httpx.ReadTimeout, (0, 1, 0)),
        (httpx.RemoteProtocolError, (0, 1, 0)),
        (httpx.LocalProtocolError, (0, 0, 1)),
        (httpx.PoolTimeout, (0, 0, 1)),
        (streamed(b"a", httpx.ReadError, headers={"content-length": "2"}), (0, 1, 0)),
        (streamed(b"a", httpx.ReadError), (1, 0, 0)),
    ],
)
async def test_each_attempt_has_one_outcome(upstream, step, expected):
    upstream.get("/").mock(side_effect=in_turn(step))
    async with protected() as client:
        await result_of(client.get("/"))
        assert tally(client) == expected


@virtual_time
async def test_running_out_of_descriptors_is_not_the_upstreams_fault(upstream):
    def no_descriptor(request):
        raise httpx.ConnectError("") from OSError(errno.EMFILE, "Too many open files")

    async with protected(transport=httpx.MockTransport(no_descriptor)) as client:
        await result_of(client.get("/"))
        assert tally(client) == (0, 0, 1)


@virtual_time
async def test_a_slow_call_is_returned_but_counts_as_a_failure(upstream):
    upstream.get("/").mock(side_effect=in_turn(after(0.5), after(0.6)))
    async with protected(breaker=Breaker(failures=1, slow_call=0.5)) as client:
        assert await results(client, 2) == [200, 200]
        with pytest.raises(CircuitOpen, match="a slow 200"):
            await client.get("/")


@virtual_time
async def test_is_failure_replaces_the_status_rule_and_sees_the_body(upstream):
    fine, broken = (httpx.Response(s, json={"error": s == 200}) for s in (503, 200))
    upstream.get("/").mock(side_effect=in_turn(fine, broken))
    breaker = Breaker(is_failure=lambda response: response.json()["error"])
    async with protected(breaker=breaker) as client:
        await client.get("/")
        assert tally(client) == (1, 0, 0)
        assert (await client.get("/")).json() == {"error": True}
        assert tally(client) == (1, 1, 0)


@virtual_time
async def test_is_failure_leaves_a_body_it_cannot_see_to_the_status(upstream):
    upstream.get("/").mock(side_effect=in_turn(streamed(b"{}"), streamed(status=503)))
    breaker = Breaker(is_failure=lambda response: response.json())
    async with protected(breaker=breaker, streaming=True) as client:
        assert await results(client, 2) == [200, 503]
        assert tally(client) == (1, 1, 0)


@virtual_time
async def test_a_bug_in_is_failure_reaches_the_caller_and_loses_no_slot(upstream):
    upstream.get("/").respond(200)
    async with protected(breaker=Breaker(is_failure=lambda r: 1 / 0)) as client:
        with pytest.raises(ZeroDivisionError):
            await client.get("/")
        assert (record(client).in_flight, tally(client)) == (0, (0, 0, 1))


@virtual_time
async def test_an_unenforced_breaker_reports_but_refuses_nothing(upstream):
    upstream.get("/").mock(side_effect=in_turn(*[503] * 5, 200))
    async with protected(breaker=Breaker(failures=1, enforce=False)) as client:
        assert await results(client, 6) == [*[503] * 5, 200]
        assert record(client).state == "open"
        await asyncio.sleep(1)
        await client.get("/")
        assert record(client).state == "closed"


@virtual_time
async def test_an_impatient_caller_does_not_open_the_circuit(upstream):
    upstream.get("/").mock(side_effect=after(0.5))
    async with protected(breaker=Breaker(failures=1)) as client:
        await client.get("/")
        got = await results(client, 3, extensions=own(deadline=0.2))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await client.get("/")
        assert (got, tally(client)) == ([DeadlineExceeded] * 3, (1, 0, 4))


@virtual_time
async def test_a_short_httpx_timeout_is_impatience_too(upstream):
    upstream.get("/").mock(side_effect=httpx.ReadTimeout)
    async with protected(timeout=0.05) as client:
        await result_of(client.get("/"))
        assert tally(client) == (0, 0, 1)


@virtual_time
@pytest.mark.parametrize(
    "policy, patience",
    [({}, 1), ({"deadline": 0.4}, 0.2), ({"attempt_timeout": 0.05}, 0.051)],
)
async def test_a_hung_upstream_opens_it_once_it_had_fair_time(
    upstream, policy, patience
):
    upstream.get("/").mock(side_effect=HUNG)
    async with protected(breaker=Breaker(failures=1), **policy) as client:
        for wait, state in (patience * 0.8, "closed"), (patience, "open"):
            call = asyncio.create_task(client.get("/"))
            await asyncio.sleep(round(wait, 6))
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
            assert record(client).state == state


@virtual_time
async def test_fair_time_follows_the_latency(upstream):
    upstream.get("/").mock(side_effect=in_turn(after(0.01), HUNG))
    async with protected() as client:
        await client.get("/")
        await result_of(client.get("/", extensions=own(deadline=0.09)))
        await result_of(client.get("/", extensions=own(deadline=0.1)))
        assert tally(client) == (1, 1, 1)


@virtual_time
async def test_a_result_from_before_the_last_change_is_ignored(upstream):
    steps = after(1.5), after(3, 503), 503, after(1)
    upstream.get("/").mock(side_effect=in_turn(*steps))
    async with protected(breaker=Breaker(failures=1, cooldown=1)) as client:
        success, failure = (asyncio.create_task(client.get("/")) for _ in range(2))
        await asyncio.sleep(0.01)
        await client.get("/")
        await asyncio.sleep(1)
        probe = asyncio.create_task(client.get("/"))
        await success
        assert record(client).state == "half_open"
        await asyncio.gather(probe, failure)
        assert record(client).state == "closed"


@virtual_time
async def test_a_neutral_probe_is_handed_back(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, 429, 200))
    async with protected(breaker=Breaker(failures=1)) as client:
        await client.get("/")
        await asyncio.sleep(1)
        assert await results(client, 2) == [429, 200]
        assert record(client).state == "closed"


@virtual_time
async def test_a_probe_that_outlasts_its_lease_lets_in_another_and_counts(upstream):
    upstream.get("/").mock(side_effect=in_turn(503, after(40), 429))
    async with protected(breaker=Breaker(failures=1), timeout=None) as client:
        await client.get("/")
        await asyncio.sleep(1)
        probe = asyncio.create_task(client.get("/"))
        await asyncio.sleep(29)
        assert await results(client, 1) == [CircuitOpen]
        await asyncio.sleep(2)
        assert await results(client, 1) == [429]
        await probe
        assert record(client).state == "closed"


@virtual_time
async def test_an_endless_healthy_probe_closes_the_circuit_at_its_headers(upstream):
    events = streamed(
        b"data: 1\n\n", 1000, headers={"content-type": "text/event-stream"}
    )
    upstream.get("/").mock(side_effect=in_turn(503, events))
    async with protected(breaker=Breaker(failures=1)) as client:
        await client.get("/")
        await asyncio.sleep(1)
        async with client.stream("GET", "/"):
            assert (record(client).state, record(client).in_flight) == ("closed", 1)


@virtual_time
async def test_opening_refuses_the_queue_at_once(upstream):
    route = upstream.get("/").mock(side_effect=after(1, 503))
    limits = {"breaker": Breaker(failures=1), "bulkhead": Bulkhead(limit=1)}
    async with protected(**limits) as client:
        got = await asyncio.gather(*(result_of(client.get("/")) for _ in range(4)))
    assert (got, now(), route.call_count) == ([503, *[CircuitOpen] * 3], 1, 1)


@virtual_time
async def test_a_slot_granted_just_before_the_opening_is_not_used(upstream):
    gate = asyncio.Event()

    def at_the_gate(status):
        async def respond(request):
            await gate.wait()
            return httpx.Response(status)

        return respond

    effect = in_turn(at_the_gate(200), at_the_gate(503))
    limits = {"breaker": Breaker(failures=1), "bulkhead": Bulkhead(limit=2)}
    async with protected(transport=httpx.MockTransport(effect), **limits) as client:
        calls = asyncio.gather(*(result_of(client.get("/")) for _ in range(3)))
        await asyncio.sleep(1)
        gate.set()
        assert await calls == [200, 503, CircuitOpen]
        assert record(client).in_flight == 0


@pytest.mark.parametrize("answers", [True, False])
async def test_a_blocked_loop_is_not_the_upstreams_fault(answers):
    blocked = asyncio.Event()

    async def script(peer):
        await peer.request()
        if len(peer.server.requests) == 10:
            time.sleep(1)
            blocked.set()
        await blocked.wait()
        await (peer.send(answer()) if answers else peer.hang())

    async with serve(script) as server:
        policy = {"deadline": 0.3, "breaker": Breaker(failures=1)}
        async with protected(server.url, **policy) as client:
            await asyncio.gather(*(result_of(client.get("/")) for _ in range(10)))
            assert (record(client).state, record(client).failures) == ("closed", 0)


@virtual_time
async def test_a_success_from_before_a_reset_does_not_break_a_run(upstream):
    upstream.get("/").mock(side_effect=in_turn(after(1), 503))
    async with protected(breaker=Breaker(failures=2)) as client:
        early = asyncio.create_task(client.get("/"))
        await asyncio.sleep(0.1)
        client._transport.circuit(client.base_url).reset()
        await client.get("/")
        await early
        assert await results(client, 2) == [503, CircuitOpen]


@virtual_time
async def test_fair_time_allows_for_the_spread_of_the_latency(upstream):
    upstream.get("/").mock(side_effect=in_turn(after(1), HUNG))
    async with protected() as client:
        await client.get("/")
        for seconds in 2.9, 3:
            await result_of(client.get("/", extensions=own(deadline=seconds)))
        assert tally(client) == (1, 1, 1)


@virtual_time
async def test_a_failure_status_counts_before_its_body_has_come(upstream):
    small = streamed(100, b"x", status=503, headers={"content-length": "1"})
    upstream.get("/").mock(side_effect=small)
    async with protected(breaker=Breaker(failures=1)) as client:
        async with client.stream("GET", "/"):
            assert record(client).state == "open"


async def test_an_answer_that_came_while_the_loop_was_blocked_is_no_failure():
    async def script(peer):
        await peer.request()
        await asyncio.sleep(0.2)
        await peer.send(answer())
        time.sleep(0.31)
        await peer.hang()

    async with serve(script) as server, protected(server.url, deadline=0.5) as client:
        await result_of(client.get("/"))
        assert record(client).failures == 0 and sum(tally(client)) == 1


@virtual_time
@pytest.mark.parametrize("ahead", [{}, {"retry": Retry()}])
@pytest.mark.parametrize("pause, expected", [(0.01, (1, 0, 2)), (9, (1, 2, 0))])
async def test_cutting_a_body_is_a_failure_only_if_it_had_stalled(
    upstream, ahead, pause, expected
):
    body = streamed(*[b"x", pause] * 1000, headers={"content-length": "1000"})
    upstream.get("/").mock(side_effect=in_turn(200, body))
    async with protected(**ahead) as client:
        await client.get("/")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1.005):
                await client.get("/")
        await result_of(client.get("/", extensions=own(deadline=1.005)))
        assert tally(client) == expected


@virtual_time
@pytest.mark.parametrize("policy", [{}, {"deadline": 1.005}])
async def test_a_body_that_drips_past_its_hosts_deadline_is_a_failure(upstream, policy):
    body = streamed(*[b"x", 0.07] * 1000, headers={"content-length": "1000"})
    upstream.get("/").mock(side_effect=body)
    async with protected(**policy) as client:
        await result_of(client.get("/"))
        assert tally(client) == (0, 1, 0)
