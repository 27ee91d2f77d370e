"""How letters are delivered: at what pace, with what credentials, and to what end."""

import asyncio
import sqlite3
from contextlib import closing

import httpx
import pytest
import respx
import uvloop

from httpx_resilience import (
    Breaker,
    Bulkhead,
    Outbox,
    Policy,
    Retry,
    deadline,
    time_left,
)
from httpx_resilience._fallbacks.outbox import database, delivery
from tests.outbox.support import (
    NEVER,
    are,
    eager,
    hang,
    leave,
    letters,
    receiving,
    settled,
    started,
)
from tests.support.clients import eventually, now, own, protected, transport_of

virtual = pytest.mark.virtual_time


async def backlog(path, count=1, **request):
    down = httpx.MockTransport(lambda request: httpx.Response(503))
    outbox = Outbox(path, backoff=NEVER, auth=id)
    async with protected(fallback=outbox, transport=down) as client:
        await started(client)
        await asyncio.gather(*(client.post("/", **request) for _ in range(count)))


@virtual
@pytest.mark.parametrize(
    "fate, results",
    [
        (None, [200, 204, 303]),
        ("dead", [301, 302, 307, 400, 403, 404, 422, httpx.LocalProtocolError]),
        ("waiting", [401, 408, 409, 429, 500, 501, 503, httpx.ReadTimeout]),
    ],
)
async def test_the_answer_decides_a_letters_fate(tmp_path, upstream, fate, results):
    for number, result in enumerate(results):
        await backlog(path := tmp_path / str(number))
        route = upstream.post("/")
        if isinstance(result, int):
            route.mock(httpx.Response(result))
        else:
            route.mock(side_effect=result)
        async with protected(fallback=Outbox(path, backoff=NEVER), retry=Retry()):
            await asyncio.sleep(3)
        assert route.call_count == number + 1
        assert [x.state for x in await letters(path)] == ([fate] if fate else [])


@virtual
async def test_what_is_failure_rejects_is_not_delivered(path, upstream):
    await backlog(path)
    upstream.post("/").respond(200, json={"ok": False})
    breaker = Breaker(is_failure=lambda response: not response.json()["ok"])
    async with protected(fallback=Outbox(path), breaker=breaker):
        await asyncio.sleep(3)
    assert [letter.error for letter in await letters(path)] == ["status 200"]


@virtual
async def test_an_upstream_too_slow_for_callers_gets_its_letter_once(path, upstream):
    async def slow(request):
        await asyncio.sleep(20)
        return httpx.Response(200)

    route = upstream.post("/").mock(side_effect=slow)
    settings = {"deadline": 0.3, "attempt_timeout": 0.2}
    async with protected(fallback=Outbox(path), **settings) as client:
        assert (await client.post("/")).status_code == 202
        assert now() < 1
        await asyncio.sleep(25)
    assert route.call_count == 1 and await letters(path) == []


@virtual
async def test_a_delivery_inherits_no_callers_deadline(path, upstream):
    left = []
    await backlog(path)
    upstream.post("/").mock(side_effect=lambda _: left.append(time_left()))
    with deadline(100):
        async with protected(fallback=Outbox(path)):
            await asyncio.sleep(0.1)
    assert left == [None]


@virtual
async def test_the_pace_grows_gently_up_to_the_concurrency(path, upstream):
    busy, seen = [0], []

    async def work(request):
        busy[0] += 1
        seen.append(busy[0])
        await asyncio.sleep(0.1)
        busy[0] -= 1
        return httpx.Response(200)

    await backlog(path, 60)
    upstream.post("/").mock(side_effect=work)
    async with protected(fallback=Outbox(path, concurrency=5)):
        await asyncio.sleep(3)
    assert len(seen) == 60 and seen[0] == 1
    assert max(seen[:5]) <= 3 and max(seen) == 5


@virtual
async def test_a_weak_upstream_is_not_knocked_over(path, upstream):
    busy, overloads = [0], []

    async def work(request):
        if busy[0] >= 3:
            overloads.append(now())
            return httpx.Response(503)
        busy[0] += 1
        await asyncio.sleep(0.1)
        busy[0] -= 1
        return httpx.Response(200)

    await backlog(path, 100)
    upstream.post("/").mock(side_effect=work)
    async with protected(fallback=Outbox(path)):
        await asyncio.sleep(12)
    assert await letters(path) == [] and len(overloads) < 25


@virtual
async def test_without_a_breaker_a_dead_upstream_is_tried_once_a_second(path, upstream):
    await backlog(path, 50)
    route = upstream.post("/").respond(503)
    async with protected(fallback=Outbox(path), breaker=None):
        await asyncio.sleep(9.5)
    assert route.call_count == 10


@virtual
async def test_an_open_circuit_rests_the_whole_backlog(path, upstream):
    await backlog(path, 50)
    route = upstream.post("/").respond(503)
    breaker = Breaker(failures=1, cooldown=20)
    async with protected(fallback=Outbox(path), breaker=breaker) as client:
        await asyncio.sleep(19)
        (record,) = transport_of(client).snapshot().values()
        assert (route.call_count, record.refusals) == (1, 1)
        assert sum(letter.attempts for letter in await letters(path)) == 1
        route.respond(200)
        await asyncio.sleep(4)
    assert await letters(path) == []


@virtual
async def test_retry_after_rests_the_whole_backlog(path, upstream):
    await backlog(path, 5)
    route = upstream.post("/").respond(429, headers={"Retry-After": "10"})
    async with protected(fallback=Outbox(path)):
        await asyncio.sleep(9)
        assert route.call_count == 1
        route.respond(200)
        await asyncio.sleep(3)
    assert await letters(path) == []


@virtual
async def test_callers_go_before_deliveries(path, upstream):
    order = []

    async def work(request):
        order.append(request.method)
        await asyncio.sleep(2)
        return httpx.Response(200)

    upstream.route().mock(side_effect=work)
    await backlog(path)
    async with protected(bulkhead=Bulkhead(limit=1)) as client:
        first = asyncio.create_task(client.get("/"))
        await asyncio.sleep(0.1)
        transport_of(client).configure(
            default=Policy(bulkhead=Bulkhead(limit=1), fallback=Outbox(path))
        )
        await asyncio.sleep(0.5)
        await asyncio.gather(first, client.get("/"), asyncio.sleep(6))
    assert order == ["GET", "GET", "POST"]


@virtual
async def test_a_label_and_a_server_name_stay_with_the_letter(path, upstream):
    extensions = {**own(partition="tenant-7"), "sni_hostname": "inner.test"}
    await backlog(path, extensions=extensions)
    route = upstream.post("/").respond(200)
    async with protected(fallback=Outbox(path)) as client:
        await asyncio.sleep(1)
        (name,) = transport_of(client).snapshot()
    assert "tenant-7" in name
    assert route.calls.last.request.extensions["sni_hostname"] == "inner.test"


async def returning(request):
    return httpx.Request("POST", request.url, headers={"Authorization": "right"})


class SecondTry(httpx.Auth):
    def auth_flow(self, request):
        response = yield request
        request.headers["Authorization"] = response.headers["X-Challenge"]
        yield request


@virtual
@pytest.mark.parametrize("auth", [returning, SecondTry()])
async def test_auth_takes_what_httpx_users_have(path, upstream, auth):
    await backlog(path, headers={"Authorization": "old"})
    upstream.post("/", headers={"Authorization": "right"}).respond(200)
    upstream.post("/").respond(401, headers={"X-Challenge": "right"})
    async with protected(fallback=Outbox(path, auth=auth)):
        await asyncio.sleep(0.1)
    assert await letters(path) == []


async def forever(request):
    await asyncio.Event().wait()


@virtual
@pytest.mark.parametrize(
    "auth, error",
    [
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: "token", "TypeError"),
        (forever, "TimeoutError"),
    ],
)
async def test_a_broken_auth_is_logged_and_loses_nothing(
    path, upstream, caplog, auth, error
):
    await backlog(path, headers={"Authorization": "old"})
    async with protected(fallback=Outbox(path, auth=auth, deadline=1)):
        await asyncio.sleep(5)
    assert [(x.state, x.error) for x in await letters(path)] == [("waiting", error)]
    assert caplog.text.count(f"raised {error}") == 1


@virtual
async def test_a_letter_is_not_sent_without_the_credentials_it_had(path, upstream):
    await backlog(path, headers={"Authorization": "old"})
    route = upstream.post("/").respond(200)
    async with protected(fallback=Outbox(path)):
        await asyncio.sleep(1)
    assert not route.called and "auth=" in (await letters(path))[0].error


def bearer(token):
    return lambda request: request.headers.update({"Authorization": token})


async def test_upstreams_that_share_a_file_never_get_each_others_credentials(
    path, receiver
):
    async with receiving() as second, receiving() as stranger:
        for each in receiver, second, stranger:
            async with each.client(Outbox(path, backoff=NEVER, auth=id)) as client:
                await started(client)
                await client.post("/", headers={"Authorization": "old"})
        receiver.status = second.status = stranger.status = 200
        hosts = {
            receiver.url: Policy(fallback=eager(path, auth=bearer("first"))),
            second.url: Policy(
                fallback=[
                    eager(path, auth=bearer("for puts"), methods="PUT"),
                    eager(path.with_name("other"), auth=bearer("other file")),
                    eager(path, auth=bearer("second")),
                ]
            ),
        }
        async with protected(hosts=hosts):
            await eventually(lambda: receiver.taken and second.taken)
            await asyncio.sleep(0.1)
    tokens = [x.taken[0].headers.get("authorization") for x in (receiver, second)]
    assert tokens == ["first", "second"]
    assert not stranger.taken


async def test_a_requests_own_outbox_cannot_have_auth(path, receiver):
    async with receiver.client(None) as client:
        with pytest.raises(ValueError, match="default= or hosts="):
            await client.post(
                "/", extensions=own(fallback=eager(path, auth=bearer("a")))
            )


async def test_a_second_auth_for_one_upstream_and_file_is_declined(
    path, receiver, caplog
):
    async with receiver.client([eager(path), eager(path, auth=bearer("a"))]) as client:
        response = await client.post("/", headers={"Authorization": "old"})
    assert response.status_code == 503 and "another auth=" in caplog.text


async def test_a_letter_that_had_no_credentials_is_given_none(path, receiver):
    await leave(path, receiver, b"anonymous")
    receiver.status = 200
    async with receiver.client(eager(path, auth=bearer("ours"))):
        await settled(path)
    assert "authorization" not in receiver.taken[0].headers


async def test_what_was_accepted_under_respx_never_reaches_the_network(path, receiver):
    receiver.status, events = 200, []
    async with receiver.client(eager(path), listeners=[events.append]) as client:
        with respx.mock:
            respx.post(receiver.url).respond(503)
            assert (await client.post("/")).status_code == 202
        await asyncio.sleep(0.05)
        await settled(path, are("waiting"))
        events.clear()
        await asyncio.sleep(0.05)
        assert not events
    assert not receiver.requests


async def test_nor_does_a_delivery_that_was_queued_as_respx_ended(path, receiver):
    async def hold(request):
        await asyncio.Event().wait()

    receiver.status = 200
    async with receiver.client(eager(path), bulkhead=Bulkhead(limit=1)) as client:
        with respx.mock:
            respx.post(receiver.url).respond(503)
            respx.get(receiver.url).mock(side_effect=hold)
            await client.post("/")
            holder = asyncio.create_task(client.get("/"))
            await asyncio.sleep(0.01)
            await eventually(
                lambda: transport_of(client).snapshot().popitem()[1].queued
            )
        holder.cancel()
        await settled(path, lambda found: found[0].error == "Rejected")
    assert not receiver.requests


async def test_tracing_patches_do_not_hold_letters_back(path, receiver, monkeypatch):
    plain = httpx.AsyncHTTPTransport.handle_async_request

    async def traced(self, request):
        return await plain(self, request)

    with monkeypatch.context() as patch:
        patch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", traced)
        await leave(path, receiver, b"1")
    receiver.status = 200
    async with receiver.client(eager(path)):
        await settled(path)
    assert receiver.bodies == [b"1"]


@pytest.mark.parametrize(
    "old, new", [("{", "["), ("http:", "ftp:"), ("url", "x"), ("http://", "")]
)
async def test_an_unreadable_letter_is_dead_and_blocks_no_other(
    path, receiver, old, new
):
    spoilt, _ = await leave(path, receiver, b"1", b"2")
    with closing(sqlite3.connect(path)) as db, db:
        spoil = "UPDATE letters SET head = replace(head, ?, ?) WHERE id = ?"
        db.execute(spoil, (old, new, spoilt))
    receiver.status = 200
    async with receiver.client(eager(path)):
        (letter,) = await settled(path, are("dead"))
    assert letter.id == spoilt and receiver.bodies == [b"2"]


async def test_a_store_that_stalls_repeats_no_delivery(
    path, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(database, "_LOCK_WAIT", 0.02)
    monkeypatch.setattr(delivery, "LEASE", 0.01)
    await leave(path, receiver, b"1")
    with closing(sqlite3.connect(path, timeout=20)) as other:
        receiver.status = lambda seen: other.execute("BEGIN IMMEDIATE") and 200
        async with receiver.client(eager(path)):
            await eventually(lambda: "Deliveries are held up" in caplog.text)
            await asyncio.sleep(0.05)
            other.rollback()
            await eventually(
                lambda: not other.execute("SELECT 1 FROM letters").fetchall()
            )
    assert receiver.bodies == [b"1"]


async def test_closing_records_a_delivery_that_could_not_be_recorded_before(
    path, receiver, monkeypatch, caplog
):
    monkeypatch.setattr(database, "_LOCK_WAIT", 0.02)
    await leave(path, receiver, b"1")
    with closing(sqlite3.connect(path, timeout=20)) as other:
        receiver.status = lambda seen: other.execute("BEGIN IMMEDIATE") and 200
        async with receiver.client(Outbox(path)):
            await eventually(lambda: "Deliveries are held up" in caplog.text)
            other.rollback()
    assert await letters(path) == []


async def test_a_process_whose_lease_lapsed_does_not_race_itself(
    path, receiver, monkeypatch
):
    monkeypatch.setattr(delivery, "LEASE", 0)
    await leave(path, receiver, b"quick", b"slow")
    receiver.requests.clear()
    receiver.status = lambda seen: hang(seen) if receiver.taken else 200
    async with receiver.client(eager(path)):
        await eventually(lambda: len(receiver.requests) > 1)
        await asyncio.sleep(0.1)
    assert len(receiver.requests) == 2


def test_it_runs_on_uvloop_and_ends_with_a_loop_that_nobody_closed_it_on(path):
    statuses = iter([503, 200])
    inner = httpx.MockTransport(lambda request: httpx.Response(next(statuses)))
    client = protected(transport=inner, fallback=Outbox(path, backoff=NEVER))

    async def accept():
        await started(await client.__aenter__())
        return (await client.post("/")).status_code

    async def resume():
        await transport_of(client).__aenter__()
        return await settled(path)

    for story, result in (accept, 202), (resume, []):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            assert runner.run(story()) == result
