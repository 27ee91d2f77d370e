"""The plugin as users meet it: in a pytest run of their own."""

import asyncio
import os
import subprocess
import sys

import pytest
import uvloop

from httpx_resilience import Breaker, CircuitOpen, ResilientTransport
from httpx_resilience.redis import Fleet
from httpx_resilience.testing._fixtures import recording, reset_all
from httpx_resilience.testing._virtual import make_virtual
from tests.support.clients import URL, now, protected, result_of
from tests.support.servers import free_port

OURS = "pytest_httpx_resilience"


def run_pytest(folder, source, *plugins):
    """Each test's outcome by name, and the whole output."""
    (folder / "test_theirs.py").write_text(source)
    options = [word for plugin in (*plugins, OURS) for word in ("-p", plugin)]
    # Nothing of this run's own settings, its coverage included.
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("COV", "PYTEST"))
    }
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-rA", "--strict-markers", *options],
        cwd=folder,
        env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout
    lines = [
        line.split() for line in output.splitlines() if " test_theirs.py::" in line
    ]
    return {words[1].partition("::")[2]: words[0] for words in lines}, output


def test_without_the_extra_only_the_tests_that_ask_are_touched(tmp_path):
    source = """
import sys, pytest
sys.modules["pytest_asyncio"] = None

def test_plain(request):
    assert not {"httpx", "httpx_resilience", "looptime"} & set(sys.modules)
    assert request.fixturenames == ["request"]

@pytest.mark.virtual_time
async def test_asks():
    pass
"""
    outcomes, output = run_pytest(tmp_path, source)
    assert outcomes == {"test_plain": "PASSED", "test_asks": "ERROR"}
    assert "install httpx-resilience[testing]" in output


def test_the_marker_is_all_that_a_test_needs(tmp_path):
    source = """
import asyncio, time, pytest, pytest_asyncio
from httpx_resilience._timers import jitter
draws = set()

@pytest_asyncio.fixture
async def began():
    return asyncio.get_running_loop().time()

@pytest.mark.parametrize("virtual", [
    pytest.param(True, marks=pytest.mark.virtual_time, id="a"),
    pytest.param(False, marks=pytest.mark.asyncio, id="b"),
    pytest.param(True, marks=pytest.mark.virtual_time, id="c"),
])
async def test_clock(began, virtual):
    assert (began == 0) is virtual
    draws.add(jitter.random())

def test_only_the_marked_ones_drew_the_same():
    assert len(draws) == 2
"""
    outcomes, output = run_pytest(tmp_path, source, "pytest_asyncio.plugin")
    assert list(outcomes.values()) == ["PASSED"] * 4, output


def test_a_shared_loop_needs_the_reset_and_is_never_made_virtual(tmp_path):
    source = """
import asyncio, httpx, pytest
from httpx_resilience import *

statuses = iter([200, 503, 503, 503])
inner = httpx.MockTransport(lambda request: httpx.Response(next(statuses)))
policy = Policy(breaker=Breaker(failures=1, cooldown=600), fallback=LastGood())
transport = ResilientTransport(default=policy, transport=inner)
client = httpx.AsyncClient(transport=transport)
pytestmark = pytest.mark.asyncio

@pytest.fixture(scope="module")
def event_loop():
    loop = asyncio.new_event_loop()
    yield loop
    loop.close()

async def test_opens():
    await client.get("http://a.test")
    assert degraded(await client.get("http://a.test"))

async def test_inherits():
    assert type(degraded(await client.get("http://a.test")).cause) is CircuitOpen

async def test_clean(reset_resilience):
    assert (await client.get("http://a.test")).status_code == 503

@pytest.mark.virtual_time
async def test_virtual():
    pass

async def test_left_clean():
    assert (await client.get("http://a.test")).status_code == 503
    assert asyncio.get_running_loop().time() > 1
"""
    outcomes, output = run_pytest(tmp_path, source, "pytest_asyncio.plugin")
    assert outcomes.pop("test_virtual") == "ERROR"
    assert "event_loop is shared" in output
    assert list(outcomes.values()) == ["PASSED"] * 4, output


MODULE_LEVEL = protected(breaker=Breaker(failures=1, cooldown=600))


@pytest.mark.parametrize("turn", range(2))
async def test_a_module_level_circuit_is_clean_in_each_test_unasked(upstream, turn):
    upstream.get("/").respond(503)
    results = [await result_of(MODULE_LEVEL.get("/")) for _ in range(2)]
    assert results == [503, CircuitOpen]


@pytest.mark.virtual_time
async def test_the_marker_brings_the_reset(request):
    assert "reset_resilience" in request.fixturenames


@pytest.mark.virtual_time
async def test_a_timer_between_two_microseconds_fires():
    await asyncio.sleep(600.0000003)
    assert now() == pytest.approx(600)


def test_uvloop_is_refused_by_name():
    loop = uvloop.new_event_loop()
    with pytest.raises(TypeError, match="asyncio's own event loop, not <uvloop"):
        make_virtual(loop)
    loop.close()


def test_a_recording_hears_old_and_new_transports_until_it_ends():
    old = ResilientTransport(verify=False)
    with recording() as events:
        new = ResilientTransport(verify=False)
        for transport in old, new:
            transport.circuit(URL).force_open()
    for transport in old, new, ResilientTransport(verify=False):
        transport.circuit(URL).force_closed()
    assert events.states() == ["open", "open"]


def test_a_fleet_is_not_reset_behind_its_owners_back():
    alone = ResilientTransport(verify=False)
    member = ResilientTransport(
        verify=False, fleet=Fleet(f"redis://127.0.0.1:{free_port()}")
    )
    for transport in alone, member:
        transport.circuit(URL).force_open()
    reset_all()
    assert (len(alone.snapshot()), len(member.snapshot())) == (0, 1)
