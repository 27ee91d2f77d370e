import asyncio

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse

from benchmarks.overload.models import Wire
from httpx_resilience import (
    Adaptive,
    Bulkhead,
    CircuitOpen,
    DeadlineExceeded,
    Priority,
    RateLimited,
    time_left,
)
from httpx_resilience.asgi import LoadShedder
from tests.overload.support import gated, settle
from tests.support.clients import URL, now
from tests.support.mocks import steady

pytestmark = pytest.mark.virtual_time

HEADER = "X-Request-Timeout-Ms"
PRIORITIES = {"/buy": Priority.CRITICAL, "/browse": Priority.OPTIONAL}


def service(handle, **settings):
    """A client of a FastAPI application that gives every path to `handle`."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(LoadShedder, **settings)
    app.api_route("/{path:path}", methods=["GET", "POST"])(handle)
    return httpx.AsyncClient(transport=Wire(app, transit=0), base_url=URL)


async def take_a_second():
    began = now()
    await asyncio.sleep(1)
    return began


async def tell_time_left():
    return time_left()


async def in_order(client, *paths):
    """When each was admitted, or else its status."""
    calls = []
    for path in paths:
        calls.append(asyncio.create_task(client.get(path)))
        await settle()
    responses = await asyncio.gather(*calls)
    return [r.json() if r.is_success else r.status_code for r in responses]


async def test_the_excess_gets_503_with_retry_after_at_once():
    async with service(take_a_second, limit=2, queue=1, max_wait=5) as client:
        admitted = asyncio.create_task(in_order(client, "/", "/", "/"))
        await asyncio.sleep(0.5)
        refused = await client.get("/")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert int(refused.headers["Content-Length"]) == len(refused.content)
        assert now() == 0.5
        assert await admitted == [0, 0, 1]


@pytest.mark.parametrize(
    "settings, waited",
    [
        ({"max_wait": 0}, 0),
        ({"max_wait": 0.25}, 0.25),
        ({"max_wait": None, "deadline": 0.5}, 0.45),
        ({"max_wait": None, "deadline": 1.05}, 0.95),
    ],
)
async def test_a_wait_ends_at_max_wait_or_just_before_the_deadline(settings, waited):
    async with service(take_a_second, limit=1, **settings) as client:
        running = asyncio.create_task(client.get("/"))
        await settle()
        assert ((await client.get("/")).status_code, now()) == (503, waited)
        assert (await running).status_code == 200  # No deadline cancels a handler.


async def test_a_higher_priority_goes_first_and_displaces_a_lower():
    settings = {"limit": 1, "queue": 2, "max_wait": 5, "priorities": PRIORITIES}
    async with service(take_a_second, **settings) as client:
        assert await in_order(client, "/", "/browse", "/", "/buy") == [0, 503, 2, 1]


@pytest.mark.parametrize(
    "prefix, path, matches",
    [
        ("/buy", "/buy/1/2", True),
        ("/Buy/", "/bUY", True),
        ("buy", "/buy/", True),
        ("/", "/anything", True),
        ("/buy", "/buyer", False),
        ("/buy/now", "/buy", False),
        ("/", "/free/1", False),
    ],
)
async def test_reserved_slots_serve_the_longest_critical_prefix(prefix, path, matches):
    priorities = {prefix: Priority.CRITICAL, "/free": Priority.OPTIONAL}
    settings = {"limit": 2, "reserved": 1, "queue": 0, "priorities": priorities}
    async with service(take_a_second, **settings) as client:
        assert await in_order(client, "/free", path) == [0, 0 if matches else 503]


@pytest.mark.parametrize(
    "path, status", [("/health", 200), ("/Health/", 200), ("/health/deep", 503)]
)
async def test_the_health_path_answers_at_once_whatever_the_load(path, status):
    async with service(take_a_second, limit=1, queue=0, health="/health") as client:
        running = asyncio.create_task(client.get("/"))
        await settle()
        assert ((await client.get(path)).status_code, now()) == (status, 0)
        await running


@pytest.mark.parametrize(
    "values, left",
    [
        ([], 2),
        (["500"], 0.5),
        ([" 500 "], 0.5),
        (["9000"], 2),
        (["300", "soon", "700"], 0.3),
        *(([bad], 2) for bad in ("", "-1", "1.5", "1e3", "1_0", "nan", "9" * 5000)),
        (["²".encode("latin-1")], 2),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_well_formed_header_can_only_shorten_the_deadline(values, left):
    async with service(tell_time_left, deadline=2, deadline_header=HEADER) as client:
        response = await client.get("/", headers=[(HEADER, value) for value in values])
    assert response.json() == left


async def test_a_header_is_not_read_unless_it_was_named():
    async with service(tell_time_left) as client:
        assert (await client.get("/", headers={HEADER: "500"})).json() is None


async def test_a_request_with_no_time_left_is_not_handled():
    async with service(take_a_second, deadline_header=HEADER) as client:
        response = await client.get("/", headers={HEADER: "0"})
    assert (response.status_code, now()) == (504, 0)


async def test_the_wait_counts_towards_the_deadline():
    async def handle():
        await asyncio.sleep(0.5)
        return time_left()

    async with service(handle, limit=1, deadline=3) as client:
        assert await in_order(client, "/", "/") == [2.5, 2]


async def test_a_sync_handler_sees_the_deadline():
    def handle():
        return time_left() is not None

    async with service(handle, deadline=3) as client:
        assert (await client.get("/")).json() is True


async def test_the_deadline_cuts_an_outbound_call_and_becomes_504():
    async def handle():
        await gate.client.get("/hung")

    async with gated() as gate, service(handle, deadline_header=HEADER) as client:
        response = await client.get("/", headers={HEADER: "250"})
    assert (response.status_code, now()) == (504, 0.25)


async def test_outbound_calls_inherit_only_a_priority_that_a_path_was_given():
    async def handle(path: str):
        await gate.client.get(f"/{path}")

    priorities = {"/listed": Priority.NORMAL, "/buy": Priority.CRITICAL}
    async with gated(bulkhead=Bulkhead(limit=1), priority=Priority.OPTIONAL) as gate:
        async with service(handle, priorities=priorities) as client:
            await gate.start("running")
            served = asyncio.create_task(in_order(client, "/other", "/listed", "/buy"))
            await asyncio.sleep(0.1)
            assert await gate.drain() == ["running", "buy", "listed", "other"]
            await served


async def test_the_slot_and_the_deadline_end_before_background_tasks_run():
    left = []

    async def chore():
        left.append(time_left())
        await asyncio.sleep(1)

    async def handle(tasks: BackgroundTasks):
        tasks.add_task(chore)
        return now()

    async with service(handle, limit=1, queue=0, deadline=5) as client:
        assert await in_order(client, "/", "/") == [0, 0]
    assert left == [None, None]


async def test_a_slot_is_freed_just_once():
    async with service(take_a_second, limit=1, queue=0) as client:
        await client.get("/")
        assert await in_order(client, "/", "/") == [1, 503]


async def test_a_streamed_response_holds_its_slot_to_the_end():
    async def pieces():
        yield b"1"
        await asyncio.sleep(1)
        yield b"2"

    async def handle():
        return StreamingResponse(pieces())

    async with service(handle, limit=1, queue=0) as client:
        assert await in_order(client, "/", "/") == [12, 503]
        assert await in_order(client, "/") == [12]


async def test_a_body_reaches_the_handler_whole_after_a_wait():
    async def handle(request: Request):
        await asyncio.sleep(0.1)
        return (await request.body()).decode()

    async def upload():
        for number in range(40):
            yield b"%04d" % number * 1000

    async with service(handle, limit=1) as client:
        posts = (client.post("/", content=upload()) for _ in range(2))
        first, second = await asyncio.gather(*posts)
    assert first.json() == second.json() and len(second.json()) == 160_000


@pytest.mark.parametrize(
    "error, status, retry_after",
    [
        (CircuitOpen("secret", retry_after=2.2), 503, "3"),
        (RateLimited("secret"), 503, "1"),
        (DeadlineExceeded("secret"), 504, None),
        (ExceptionGroup("", [ExceptionGroup("", [DeadlineExceeded("")])]), 504, None),
    ],
)
async def test_an_unhandled_error_of_ours_becomes_a_status(error, status, retry_after):
    async def handle():
        raise error

    async with service(handle, limit=1, queue=0) as client:
        for _ in range(2):
            response = await client.get("/")
            assert response.status_code == status
            assert response.headers.get("Retry-After") == retry_after
            assert "upstream" in response.text and "secret" not in response.text


@pytest.mark.parametrize(
    "error", [KeyError(), ExceptionGroup("", [CircuitOpen(""), KeyError()])]
)
async def test_any_other_error_propagates_and_frees_the_slot(error):
    async def handle():
        raise error

    async with service(handle, limit=1, queue=0) as client:
        for _ in range(2):
            with pytest.raises(type(error)):
                await client.get("/")


async def test_an_error_after_the_response_has_begun_propagates():
    async def pieces():
        yield b"half"
        raise DeadlineExceeded("cut")

    async def handle():
        return StreamingResponse(pieces())

    async with service(handle) as client:
        with pytest.raises(DeadlineExceeded):
            await client.get("/")


def plain_service(workers, status=200, seconds=0.2, **settings):
    pool = asyncio.Semaphore(workers)

    async def app(scope, receive, send):
        async with pool:
            await asyncio.sleep(seconds)
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body"})

    shedder = LoadShedder(app, **settings)
    return shedder, httpx.AsyncClient(transport=Wire(shedder, 0), base_url=URL)


@pytest.mark.usefixtures("without_debug")
async def test_under_overload_the_newest_are_served_in_time():
    _, client = plain_service(4, limit=4, deadline=0.7)
    in_time = []

    async def call():
        began = now()
        response = await client.get("/")
        in_time.append(response.is_success and now() - began <= 0.7)
        return response

    async with client:
        assert set(await steady(call, rate=100, seconds=5)) == {200, 503}
    assert sum(in_time) >= 0.9 * 20 * 5


@pytest.mark.parametrize(
    "upstream, limits",
    [
        ({"workers": 4}, range(4, 9)),
        ({"workers": 100, "status": 500, "seconds": 1.5}, [2]),
        ({"workers": 100, "status": 503, "seconds": 0.01}, [16]),
    ],
    ids=["crowded", "failing slowly", "failing at once"],
)
@pytest.mark.usefixtures("without_debug")
async def test_an_adaptive_limit_follows_the_application(upstream, limits):
    settings = {"limit": 16, "queue": 0, "adaptive": Adaptive(minimum=2)}
    shedder, client = plain_service(**upstream, **settings)
    rate, seconds = (12, 40) if upstream.get("status") == 500 else (40, 14)
    async with client:
        await steady(lambda: client.get("/"), rate, seconds)
    assert repr(shedder) in [
        f"<LoadShedder limit={n} in_flight=0 queued=0>" for n in limits
    ]


@pytest.mark.parametrize(
    "settings, error, text",
    [
        ({"app": None}, TypeError, "ASGI application"),
        ({"limit": 0}, ValueError, "limit"),
        ({"limit": 5, "reserved": 5}, ValueError, "reserved"),
        ({"max_wait": "1"}, TypeError, "max_wait"),
        ({"deadline": -1}, ValueError, "deadline"),
        ({"deadline_header": "X Timeout"}, ValueError, "deadline_header"),
        ({"priorities": ["/buy"]}, TypeError, "priorities"),
        ({"priorities": {"/buy": "critical"}}, TypeError, "/buy"),
        ({"priorities": {"/buy/*": Priority.CRITICAL}}, ValueError, "plain path"),
        ({"priorities": {"/{id}": Priority.CRITICAL}}, ValueError, "plain path"),
        (
            {"priorities": dict.fromkeys(["/a", "/A/"], Priority.NORMAL)},
            ValueError,
            "repeats",
        ),
        ({"health": ""}, ValueError, "health"),
        ({"health": True}, TypeError, "health"),
    ],
)
async def test_a_bad_setting_is_named(settings, error, text):
    with pytest.raises(error, match=text):
        LoadShedder(**{"app": FastAPI(), **settings})
