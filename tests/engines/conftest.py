import asyncio
import contextlib
import logging
import os
import stat

import httpx
import pytest
import uvloop

from tests.engines.certificates import Certificates
from tests.support.clients import eventually


@pytest.fixture
def event_loop(request):
    wanted = getattr(request, "param", "asyncio")
    loop = (uvloop if wanted == "uvloop" else asyncio).new_event_loop()
    yield loop
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


def open_sockets():
    count = 0
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(name)).st_mode)
    return count


@pytest.fixture(autouse=True)
async def nothing_is_left_behind(caplog):
    """No socket, no task, and no error that only the loop got to hear of."""
    before = open_sockets()
    yield
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    await eventually(lambda: open_sockets() <= before)
    records = caplog.get_records("call") + caplog.records
    errors = [r for r in records if r.name == "asyncio" and r.levelno >= logging.ERROR]
    # In debug mode, the test's server reports each handshake that a client gave up.
    assert not [r.message for r in errors if "incoming connection" not in r.message]


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def instrument(monkeypatch):
    """Call it to wrap httpx's transport as tracers do. It returns what they see."""

    def instrument():
        seen, original = [], httpx.AsyncHTTPTransport.handle_async_request

        async def traced(self, request):
            seen.append(request.url.path)
            return await original(self, request)

        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", traced)
        return seen

    return instrument


@pytest.fixture(params=["native", "httpcore"])
def engine(request, instrument):
    if request.param == "httpcore":
        instrument()
    return request.param
