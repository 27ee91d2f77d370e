"""Real processes that share an outbox, fork, fill the disk and are killed."""

import random

from httpx_resilience._fallbacks.outbox import delivery
from tests.outbox.support import eager, letters, run_workers, session, settled
from tests.support.servers import free_port


async def stored_bodies(place):
    async with session(place) as store:
        return [(await store.get(x.id)).body for x in await store.page("")]


def refuse_first(receiver, then):
    """Each request fails once, so that all go through the outbox."""
    known = set()

    def status(seen):
        first = seen.body not in known
        known.add(seen.body)
        return 503 if first else then(seen)

    receiver.status = status


async def test_fifty_kills_lose_no_accepted_request(
    place, address, receiver, monkeypatch
):
    chance = random.Random(1)
    refuse_first(receiver, lambda seen: chance.choice([200, 200, 200, 503]))
    accepted = await run_workers("killed", receiver.url, *address)
    assert receiver.taken and await letters(place)  # Killed amid both kinds of work.

    monkeypatch.setattr(delivery, "LEASE", 0.2)
    receiver.status = 200
    async with receiver.client(eager(place)):
        await settled(place)
    assert accepted and set(accepted) <= set(receiver.bodies)


async def test_processes_that_share_it_deliver_everything_once(address, receiver):
    def then(seen):
        return 200 if seen.body or len(receiver.taken) >= 200 else 404

    refuse_first(receiver, then)
    accepted = await run_workers("together", receiver.url, *address)
    assert len(accepted) == 200
    assert [body for body in receiver.bodies if body] == sorted(accepted)


async def test_a_forked_child_outlives_its_parents_connection(place, address):
    accepted = await run_workers("forked", f"http://127.0.0.1:{free_port()}", *address)
    assert accepted == [b"before", b"child-1", b"after", b"child-2"]
    assert await stored_bodies(place) == accepted


async def test_a_full_disk_gives_the_original_error_until_there_is_room(path):
    accepted = await run_workers("full", f"http://127.0.0.1:{free_port()}", path)
    assert 1 < len(accepted) < 60 and accepted[-1] == b"room again"
    assert await stored_bodies(path) == accepted
