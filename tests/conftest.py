import asyncio
import os

import pytest
import respx
from hypothesis import settings

from tests.support.clients import URL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_leftover_loop(request):
    """pytest-asyncio leaves an open loop behind, which `asyncio.run` would orphan."""
    leftover = asyncio.get_event_loop_policy()._local._loop
    if leftover is not None and "event_loop" not in request.fixturenames:
        leftover.close()
        asyncio.set_event_loop(None)


@pytest.fixture
def upstream():
    with respx.mock(base_url=URL, assert_all_called=False) as router:
        yield router
