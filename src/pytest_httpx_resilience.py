"""The pytest plugin of httpx-resilience.

pytest loads this in every run. It stands outside the package so that httpx and the
library are imported only by the tests that ask for something here.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from httpx_resilience.testing import Recorder


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "virtual_time: run this async test on a clock that jumps instead of waiting, "
        "with seeded jitter and every ResilientTransport reset.",
    )


def pytest_itemcollected(item: pytest.Item) -> None:
    if not isinstance(item, pytest.Function):
        return
    # A whole module may be marked, and some of its tests be sync.
    function = getattr(item.obj, "hypothesis", None)
    function = getattr(function, "inner_test", item.obj)
    if item.get_closest_marker("virtual_time") and inspect.iscoroutinefunction(
        function
    ):
        if "pytest_asyncio.plugin" in sys.modules:  # Or the mark would be unknown.
            item.add_marker("asyncio")
        # First, so that no other fixture sets a timer on the real clock. The list is
        # shared with the function's other parameters, which may not be marked.
        item.fixturenames = ["_virtual_time", *item.fixturenames]


@pytest.fixture
def _virtual_time(request: pytest.FixtureRequest) -> Iterator[None]:
    from httpx_resilience._extras import needs
    from httpx_resilience.testing import _fixtures, _virtual

    with needs("testing"):
        import pytest_asyncio  # noqa: F401
    loop = request.getfixturevalue("event_loop")
    if request._fixture_defs["event_loop"].scope != "function":
        pytest.fail(
            "virtual_time needs an event loop for each test, but event_loop is shared. "
            "Override it in this module with a fixture of function scope.",
            pytrace=False,
        )
    _virtual.make_virtual(loop)
    request.getfixturevalue("reset_resilience")
    with _virtual.seeded_jitter(0):
        yield
    _fixtures.stop_all_on(loop)


@pytest.fixture
def reset_resilience() -> Iterator[None]:
    """Reset every ResilientTransport before and after the test."""
    from httpx_resilience.testing._fixtures import reset_all

    reset_all()
    yield
    reset_all()


@pytest.fixture
def resilience_events() -> Iterator[Recorder]:
    """A Recorder of the events of every ResilientTransport during the test."""
    from httpx_resilience.testing._fixtures import recording

    with recording() as recorder:
        yield recorder
