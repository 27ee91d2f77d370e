"""Which requests get a 202, and what the others get."""

import asyncio
import io
import sqlite3
import threading
import time
from contextlib import closing

import httpx
import pytest

from httpx_resilience import (
    CircuitOpen,
    Failover,
    Outbox,
    Retry,
    Static,
    Unconfirmed,
    deadline,
)
from httpx_resilience._fallbacks.outbox.database import Database
from tests.outbox.support import NEVER, eager, letters, receiving, settled
from tests.support.clients import URL, eventually, own, protected, transport_of


def refusing(fallback, **settings):
    client = protected(fallback=fallback, transport=httpx.MockTransport(id), **settings)
    transport_of(client).circuit(URL).force_open()
    return client


async def test_a_healthy_call_gets_a_key_and_is_not_stored(path, receiver):
    receiver.status = 201
    async with receiver.client(eager(path)) as client:
        request = client.build_request("POST", "/")
        assert (await client.send(request)).status_code == 201
        await client.send(request)
        await client.post("/", headers={"idempotency-key": "mine"})
    first, second, third = (x.headers["idempotency-key"] for x in receiver.requests)
    assert first != second and third == "mine"
    assert "idempotency-key" not in request.headers


async def test_its_key_permits_no_retry_or_failover(path, receiver):
    async with receiving() as backup:
        chain = [Outbox(path, backoff=NEVER, max_bytes=1), Failover(backup.url)]
        async with receiver.client(chain, retry=Retry()) as client:
            assert (await client.post("/")).status_code == 503
    assert len(receiver.requests) == 1 and not backup.requests


async def test_it_takes_only_post_unless_told_otherwise(path):
    async with refusing(Outbox(path)) as client:
        for extensions in {}, own(fallback=Outbox(path)):
            with pytest.raises(CircuitOpen):
                await client.put("/", extensions=extensions)
    async with refusing(Outbox(path, methods=["put"])) as client:
        assert (await client.put("/")).status_code == 202
        with pytest.raises(CircuitOpen):
            await client.post("/")


async def test_a_body_that_cannot_be_replayed_is_declined(path, receiver):
    async def body():
        yield b"once"

    async with receiver.client(eager(path)) as client:
        assert (await client.post("/", content=body())).status_code == 503


async def test_an_upload_is_stored_with_its_files(path, receiver):
    async with receiver.client(eager(path)) as client:
        with io.BytesIO(b"x" * 200_000) as file:
            await client.post("/", files={"photo": file}, data={"a": "b"})
        receiver.status = 200
        await settled(path)
    assert receiver.taken == receiver.requests[:1]


@pytest.mark.parametrize(
    "spoil, why", [(io.BytesIO.close, None), (io.BytesIO.truncate, "has changed")]
)
async def test_a_file_that_changed_is_declined(path, receiver, caplog, spoil, why):
    file = io.BytesIO(b"photo")
    receiver.status = lambda seen: (file.seek(0), spoil(file), 503)[-1]
    async with receiver.client(eager(path)) as client:
        assert (await client.post("/", files={"photo": file})).status_code == 503
    assert (why or "cannot be read again") in caplog.text


@pytest.mark.parametrize("form", ["content", "files"])
async def test_a_body_over_the_limit_is_declined(path, form):
    body = bytes(16 * 2**20 + 1)
    async with refusing(Outbox(path)) as client:
        with pytest.raises(CircuitOpen) as caught:
            await client.post("/", **{form: {"f": body} if form == "files" else body})
    assert "over 16 MiB" in caught.value.__notes__[0]


async def test_credentials_without_auth_are_declined_with_a_message(path, caplog):
    async with refusing(Outbox(path)) as client:
        for _ in range(2):
            with pytest.raises(CircuitOpen) as caught:
                await client.post("/", headers={"Authorization": "hush"})
    (note,) = caught.value.__notes__
    assert "Authorization" in note and "auth=" in note
    assert caplog.text.count(note) == 1 and "hush" not in caplog.text


async def test_callers_share_commits_which_are_durable(path, monkeypatch):
    modes, commit = [], Database._commit

    def watch(self, connection, durable):
        if durable:
            modes.append(connection.execute("PRAGMA synchronous").fetchone()[0])
            time.sleep(0.02)
        commit(self, connection, durable)

    monkeypatch.setattr(Database, "_commit", watch)
    async with refusing(Outbox(path)) as client:
        await asyncio.gather(*(client.post("/") for _ in range(600)))
    assert len(await letters(path)) == 600
    assert set(modes) == {2} and len(modes) < 60


@pytest.fixture
def slow_commit(monkeypatch):
    """`begun` is set when a durable commit starts, which then waits for `go_on`."""
    begun, go_on, commit = threading.Event(), threading.Event(), Database._commit

    def slow(self, connection, durable):
        if durable:
            begun.set()
            go_on.wait(30)
        commit(self, connection, durable)

    monkeypatch.setattr(Database, "_commit", slow)
    yield begun, go_on
    go_on.set()


async def test_a_commit_that_has_begun_is_awaited_past_the_deadline(path, slow_commit):
    begun, go_on = slow_commit
    async with refusing(Outbox(path), deadline=0.25) as client:
        first = asyncio.create_task(client.post("/"))
        await eventually(begun.is_set)
        with pytest.raises(CircuitOpen) as caught:
            await client.post("/")
        assert "busy until" in caught.value.__notes__[0] and not first.done()
        go_on.set()
        assert (await first).status_code == 202
    assert len(await letters(path)) == 1


async def test_a_caller_who_cancels_in_time_stores_nothing(path, slow_commit):
    begun, go_on = slow_commit
    async with refusing(Outbox(path)) as client:
        calls = [asyncio.create_task(client.post("/"))]
        await eventually(begun.is_set)
        calls.append(asyncio.create_task(client.post("/")))
        await asyncio.sleep(0.02)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        go_on.set()
    assert all(call.cancelled() for call in calls)
    assert len(await letters(path)) == 1


async def test_closing_waits_for_the_commit(path, slow_commit):
    begun, go_on = slow_commit
    async with refusing(Outbox(path)) as client:
        calls = [asyncio.create_task(client.post("/"))]
        await eventually(begun.is_set)
        calls.append(asyncio.create_task(client.post("/")))
        await asyncio.sleep(0.01)
        asyncio.get_running_loop().call_later(0.02, go_on.set)
    assert [r.status_code for r in await asyncio.gather(*calls)] == [202, 202]


async def test_a_locked_file_gives_the_original_error_in_time(path):
    async with refusing(Outbox(path)) as client:
        await client.post("/")
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with deadline(0.05), pytest.raises(CircuitOpen):
                await client.post("/")
    assert len(await letters(path)) == 1


@pytest.fixture
def failing_commit(monkeypatch):
    """Makes SQLite's durable commits fail with a code."""

    def fail_with(code):
        class Failing(sqlite3.Connection):
            def commit(self):
                inserted = self.execute("SELECT count(*) FROM letters").fetchone()[0]
                if not inserted:
                    return super().commit()
                error = sqlite3.OperationalError("disk trouble")
                error.sqlite_errorcode = code
                raise error

        connect = sqlite3.connect
        monkeypatch.setattr(
            sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Failing)
        )

    return fail_with


async def test_a_commit_that_surely_failed_gives_the_original_error(
    path, failing_commit
):
    failing_commit(sqlite3.SQLITE_FULL)
    async with refusing(Outbox(path)) as client:
        with pytest.raises(CircuitOpen):
            await client.post("/")
    assert await letters(path) == []


async def test_a_commit_in_doubt_never_claims_that_nothing_is_sent(
    path, failing_commit
):
    failing_commit(sqlite3.SQLITE_IOERR_FSYNC)
    async with refusing([Outbox(path), Static(methods=["POST"])]) as client:
        with pytest.raises(Unconfirmed, match="may or may not") as caught:
            await client.post("/")
    assert isinstance(caught.value.__cause__, CircuitOpen)


@pytest.mark.parametrize(
    "arguments, error, text",
    [
        ({"path": ":memory:"}, ValueError, "must name a file"),
        ({"path": ""}, ValueError, "must name a file"),
        ({"path": "redis://:hush@localhost"}, ValueError, "OutboxStore"),
        ({"path": None}, TypeError, "Outbox.path"),
        ({"auth": ("me", "hush")}, TypeError, "Outbox.auth"),
        ({"max_age": 0}, ValueError, "Outbox.max_age"),
        ({"max_bytes": 1.5}, TypeError, "Outbox.max_bytes"),
        ({"deadline": None}, TypeError, "Outbox.deadline"),
        ({"backoff": 1}, TypeError, "Outbox.backoff"),
        ({"concurrency": 0}, ValueError, "Outbox.concurrency"),
    ],
)
def test_a_bad_setting_is_named(arguments, error, text):
    with pytest.raises(error, match=text) as caught:
        Outbox(**{"path": "outbox.db", **arguments})
    assert "hush" not in str(caught.value)
