import contextlib
import logging

import pytest

from httpx_resilience.redis import Fleet
from tests.redis.workers import Worker
from tests.support.clients import eventually
from tests.support.redis import RedisServer


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def hire(redis_server, caplog, monkeypatch):
    """Starts a worker that has joined the fleet, and has made one good call."""
    caplog.set_level(logging.INFO, "httpx_resilience")
    # Retries come sooner, and a loaded machine is not mistaken for a slow Redis.
    monkeypatch.setattr("httpx_resilience.redis._link._PAUSE", 0.03)
    monkeypatch.setattr("httpx_resilience.redis._member._RECONNECT", 0.03)
    monkeypatch.setattr("httpx_resilience.redis._circuits._LONGEST_ASK", 5)

    async def hire(fleet=None, *, first_call=200, **settings):
        worker = Worker(fleet or Fleet(redis_server.url, timeout=5), **settings)
        await stack.enter_async_context(worker.client)
        await eventually(lambda: worker.peers._epoch is not None)
        assert await worker.call() == first_call
        worker.sent = 0
        return worker

    async with contextlib.AsyncExitStack() as stack:
        yield hire
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
