"""What holds whichever store keeps the letters."""

import asyncio
import os

import httpx
import pytest

from httpx_resilience import LetterSettled, Outbox, degraded
from httpx_resilience._fallbacks.outbox import delivery
from tests.outbox.support import (
    NEVER,
    are,
    eager,
    hang,
    leave,
    letters,
    receiving,
    session,
    settled,
    started,
)
from tests.support.clients import eventually, own, transport_of


async def test_a_request_that_fails_is_accepted_and_delivered_as_it_was(
    place, receiver
):
    outbox, body, events = eager(place), os.urandom(100_000), []
    async with receiver.client(outbox, listeners=[events.append]) as client:
        headers = [(b"X-Name", b"Zo\xeb"), (b"X-Name", b"again")]
        response = await client.post("/a%2Fb?to=x+y&z", content=body, headers=headers)
        assert response.status_code == 202
        assert degraded(response).provider is outbox
        (letter,) = await settled(place, lambda found: found[0].attempts)
        assert (letter.id, letter.error) == (response.json()["outbox_id"], "status 503")
        receiver.status = 200
        await settled(place)

    (delivered,) = receiver.taken
    assert delivered == receiver.requests[0] and delivered.body == body
    assert delivered.headers["idempotency-key"] == response.json()["idempotency_key"]
    told = [event for event in events if isinstance(event, LetterSettled)]
    assert (told[0].outcome, told[-1].outcome) == ("postponed", "delivered")
    assert told[-1].partition == receiver.url and 0 < told[-1].age < 60


async def test_all_that_waits_is_due_at_once_after_a_restart(place, receiver):
    await leave(place, receiver, b"1", b"2", b"")
    receiver.status = 200
    async with receiver.client(Outbox(place, backoff=NEVER)):
        await settled(place)
    assert receiver.bodies == [b"", b"1", b"2"]


async def test_a_letter_waits_for_retry_after(place, receiver):
    await leave(place, receiver, b"first")
    receiver.headers = ["Retry-After: 100"]
    async with receiver.client(eager(place)) as client:
        await settled(place, lambda found: found[0].attempts)
        await client.post("/", content=b"second")
        receiver.status, receiver.headers = 200, []
        await asyncio.sleep(0.1)
        assert len(await letters(place)) == 2 and not receiver.taken


async def test_a_rejected_letter_is_dead_until_it_is_requeued(place, receiver, caplog):
    (name,) = await leave(place, receiver, b"1")
    receiver.status = 422
    async with receiver.client(eager(place)), session(place) as store:
        (letter,) = await settled(place, are("dead"))
        assert (letter.attempts, letter.error) == (1, "status 422")
        assert f"{name} for {receiver.url} is dead: status 422" in caplog.text
    receiver.status = 200
    async with receiver.client(eager(place)), session(place) as store:
        await asyncio.sleep(0.05)
        assert not receiver.taken
        assert await store.requeue([name, "unknown"]) == 1
        await settled(place)
    assert receiver.bodies == [b"1"]


async def test_an_old_letter_is_dead_and_requeueing_makes_it_young(place, receiver):
    (name,) = await leave(place, receiver, b"1")
    await asyncio.sleep(0.1)
    receiver.status = 200
    async with receiver.client(eager(place, max_age=0.1)):
        (old,) = await settled(place, are("dead"))
    async with session(place) as store:
        assert (await store.get(name)).age >= 0.1
        began = asyncio.get_running_loop().time()
        await store.requeue([name])
        young = await store.get(name)
    assert old.error == "expired after no attempt" and not receiver.taken
    assert young.age <= asyncio.get_running_loop().time() - began + 0.002
    assert (young.state, young.error) == ("waiting", None)


async def test_a_full_outbox_gives_the_original_answer_until_it_has_room(
    place, receiver, caplog
):
    async with receiver.client(eager(place, max_bytes=35_000)) as client:
        calls = [client.post("/", content=b"x" * 10_000) for _ in range(5)]
        statuses = sorted(r.status_code for r in await asyncio.gather(*calls))
        assert statuses == [202, 202, 202, 503, 503]
        assert (await client.post("/", content=b"x" * 10_000)).status_code == 503
        assert caplog.text.count("The outbox is full") == 1
        receiver.status = 200
        await settled(place)
        receiver.status = 503
        assert (await client.post("/", content=b"x" * 30_000)).status_code == 202


async def test_a_crowd_of_callers_is_accepted_and_delivered_once(place, receiver):
    bodies = sorted(b"%d" % number for number in range(200))
    async with receiver.client(Outbox(place, backoff=NEVER)) as client:
        transport_of(client).circuit(receiver.url).force_open()
        await started(client)
        await asyncio.gather(*(client.post("/", content=body) for body in bodies))
    receiver.status = 200
    async with receiver.client(eager(place)), receiver.client(eager(place)):
        await eventually(lambda: len(receiver.taken) >= 200, within=30)
        await settled(place)
    assert receiver.bodies == bodies


async def test_closing_gives_back_what_was_claimed(place, receiver):
    await leave(place, receiver, b"1")
    receiver.status = hang
    async with receiver.client(eager(place)):
        await settled(place, are("claimed"))
    assert [letter.state for letter in await letters(place)] == ["waiting"]


async def test_a_slow_delivery_keeps_its_claim(place, receiver, monkeypatch):
    monkeypatch.setattr(delivery, "LEASE", 0.5)
    (name,) = await leave(place, receiver, b"1")
    receiver.status = hang
    receiver.requests.clear()
    async with receiver.client(eager(place)), receiver.client(eager(place)):
        await eventually(lambda: receiver.requests)
        await asyncio.sleep(0.7)
        async with session(place) as store:
            assert await store.requeue([name]) == 0
    assert len(receiver.requests) == 1


async def test_a_lapsed_claim_passes_to_another_and_its_verdict_is_void(
    place, receiver
):
    await leave(place, receiver, b"1")
    wanted = {receiver.url: 5}
    async with session(place) as stalled, session(place) as other:
        await stalled.hasten()
        (letter,) = await stalled.claim(wanted, 0.01)
        await asyncio.sleep(0.02)
        assert len(await other.claim(wanted, 0.01)) == 1
        await other.renew([letter], 100)
        await stalled.renew([letter], 0)
        await stalled.settle([delivery.Verdict(letter, "dead")])
        await stalled.release()
        await stalled.hasten()
        assert await stalled.claim(wanted, 100) == []
        assert (await other.get(letter.id)).state == "claimed"


async def test_a_letter_that_is_dropped_in_flight_stays_dropped(place, receiver):
    (name,) = await leave(place, receiver, b"1")
    go_on, events = asyncio.Event(), []

    async def status(seen):
        await go_on.wait()
        return 503

    receiver.status = status
    async with receiver.client(eager(place), listeners=[events.append]):
        await settled(place, are("claimed"))
        async with session(place) as store:
            assert await store.drop([name, name]) == 1
        go_on.set()
        await eventually(lambda: any(isinstance(e, LetterSettled) for e in events))
    assert await letters(place) == []


async def test_a_dead_upstream_holds_up_no_other(place, receiver):
    await leave(place, receiver, *[b"stuck"] * 20)
    async with receiving() as other:
        await leave(place, other, b"1")
        receiver.status, other.status = hang, 200
        async with receiver.client(eager(place)):
            await eventually(lambda: other.taken)


async def test_an_outbox_made_for_each_request_starts_nothing_more(place, receiver):
    async def post():
        policy = own(fallback=Outbox(place, backoff=NEVER))
        assert (await client.post("/", extensions=policy)).status_code == 202
        return len(transport_of(client)._keeper.runtime._services)

    async with receiver.client(None) as client:
        assert await post() == await post() == await post()


async def test_credentials_are_restored_and_never_stored(place, receiver, caplog):
    def auth(request):
        request.headers["Authorization"] = "Bearer fresh"

    async with receiver.client(eager(place, auth=auth)) as client:
        headers = {"Cookie": "hush", "X-Api-Key": "hush"}
        url = httpx.URL(receiver.url, userinfo=b"me:hush", query=b"token=hush&page=2")
        response = await client.post(url, headers=headers)
        async with session(place) as store:
            letter = await store.get(response.json()["outbox_id"])
        assert b"hush" not in letter.head and b"Basic" not in letter.head
        receiver.status = 200
        await settled(place)
    (seen,) = receiver.taken
    assert (seen.path, seen.headers["authorization"]) == ("/?page=2", "Bearer fresh")
    assert "without ['Cookie', 'X-Api-Key', 'token']" in caplog.text


@pytest.mark.parametrize("size", [2**20, 16 * 2**20])
async def test_a_large_body_arrives_whole(place, receiver, size):
    body = os.urandom(size)
    await leave(place, receiver, body)
    receiver.status = 200
    async with receiver.client(eager(place)):
        await settled(place)
    assert receiver.bodies == [body]
