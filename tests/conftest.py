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


@pytest.fixture
def upstream():
    with respx.mock(base_url=URL, assert_all_called=False) as router:
        yield router
