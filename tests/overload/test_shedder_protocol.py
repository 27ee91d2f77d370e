"""What the shedder does with ASGI's messages, played here as a server would."""

import asyncio
import socket

import pytest
from fastapi import FastAPI

from examples.shop.run import serving
from httpx_resilience.asgi import LoadShedder
from tests.overload.support import block, settle
from tests.support.clients import eventually, protected

HANG_UP = {"type": "http.disconnect"}


def piece(body=b"", more=False):
    return {"type": "http.request", "body": body, "more_body": more}


class Caller:
    def __init__(self, shedder, *messages, headers=()):
        self.unread, self.sent = asyncio.Queue(), []
        for message in messages:
            self.unread.put_nowait(message)
        scope = {"type": "http", "path": "/", "headers": list(headers)}
        self.task = asyncio.create_task(shedder(scope, self._receive, self._send))

    async def _receive(self):
        message = await self.unread.get()
        if isinstance(message, Exception):
            raise message
        return message

    async def _send(self, message):
        self.sent.append(message)

    async def status(self):
        await self.task
        return self.sent[0]["status"]


async def echo(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})


@pytest.fixture
async def busy():
    """A shedder whose only slot is held until `busy.free()`."""
    shedder = LoadShedder(echo, limit=1, queue=1, deadline_header="left")
    holder = Caller(shedder)
    shedder.free = lambda: holder.unread.put_nowait(piece())
    await settle()
    yield shedder
    shedder.free()
    await holder.task
    await settle()
    assert repr(shedder) == "<LoadShedder limit=1 in_flight=0 queued=0>"
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.virtual_time
async def test_a_client_that_hangs_up_while_waiting_frees_its_place(busy):
    gone = Caller(busy, piece(b"a", more=True), piece(b"b"), HANG_UP)
    await settle()
    patient = Caller(busy, piece())
    await settle()
    busy.free()
    assert (await gone.status(), await patient.status()) == (503, 200)
    assert gone.task.cancelling() == 0


@pytest.mark.virtual_time
@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("how", ["hang up", "cancel"])
async def test_leaving_just_as_the_slot_comes_leaks_nothing(busy, turns, how):
    caller = Caller(busy, piece(more=True))
    await settle()
    busy.free()
    for _ in range(turns):
        await asyncio.sleep(0)
    if how == "cancel":
        caller.task.cancel()
    else:
        caller.unread.put_nowait(HANG_UP | {"body": b"", "more_body": False})
    await asyncio.wait([caller.task])
    assert caller.task.cancelled() == (how == "cancel")
    assert await Caller(busy, piece()).status() == 200


@pytest.mark.virtual_time
async def test_a_read_that_spans_the_admission_loses_nothing(busy):
    caller = Caller(busy, piece(b"a", more=True))
    await settle()
    busy.free()
    await settle()
    caller.unread.put_nowait(piece(b"b", more=True))
    caller.unread.put_nowait(piece(b"c"))
    await caller.task
    assert caller.sent[1]["body"] == b"abc"


@pytest.mark.virtual_time
@pytest.mark.parametrize("size, read", [(40_000, 2), (0, 257)])
async def test_only_a_little_is_read_ahead(busy, size, read):
    caller = Caller(busy, *[piece(bytes(size), more=True)] * 1000)
    assert await caller.status() == 503
    assert caller.unread.qsize() == 1000 - read


@pytest.mark.virtual_time
async def test_a_body_that_awaits_permission_is_not_asked_for_in_the_queue(busy):
    caller = Caller(busy, piece(b"body"), headers=[(b"expect", b"100-continue")])
    await settle()
    assert caller.unread.qsize() == 1
    busy.free()
    assert await caller.status() == 200


@pytest.mark.virtual_time
async def test_an_error_met_while_reading_ahead_reaches_the_application(busy):
    caller = Caller(busy, OverflowError("the body is too large"))
    await settle()
    busy.free()
    with pytest.raises(OverflowError):
        await caller.task


@pytest.mark.virtual_time
async def test_a_request_whose_time_runs_out_as_it_gets_its_slot_is_not_handled(busy):
    caller = Caller(busy, piece(), headers=[(b"left", b"500")])
    await settle()
    busy.free()
    await asyncio.sleep(0)
    block(asyncio.get_running_loop(), 0.6)
    assert await caller.status() == 503


@pytest.mark.virtual_time
@pytest.mark.parametrize("kind", ["lifespan", "websocket"])
async def test_other_scopes_pass_through_even_when_full(busy, kind):
    async def app(*arguments):
        seen.append(arguments)

    seen, busy.app = [], app
    arguments = {"type": kind}, object(), object()
    await busy(*arguments)
    assert seen == [arguments]


async def test_a_hang_up_is_noticed_on_uvicorn():
    app, finish = FastAPI(), asyncio.Event()

    @app.get("/")
    async def handle():
        await finish.wait()

    shedder = LoadShedder(app, limit=1, max_wait=60)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with serving(shedder, listener), protected(url, timeout=30) as client:
            try:
                running = asyncio.create_task(client.get("/"))
                await eventually(lambda: "in_flight=1" in repr(shedder))
                waiting = asyncio.create_task(client.get("/"))
                await eventually(lambda: "queued=1" in repr(shedder))
                waiting.cancel()
                await eventually(lambda: "queued=0" in repr(shedder))
            finally:
                finish.set()
            assert (await running).status_code == 200
