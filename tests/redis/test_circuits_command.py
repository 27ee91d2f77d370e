import asyncio
import json

import pytest

from httpx_resilience import CircuitOpen, Policy
from httpx_resilience._cli import main
from httpx_resilience.redis import Fleet, _seat
from tests.redis.workers import NAME, become, in_step
from tests.support.clients import URL, eventually, own, result_of


@pytest.fixture
def circuits(redis_server, capsys):
    async def circuits(*words, status=0):
        argv = ["circuits", redis_server.url, *words]
        assert await asyncio.to_thread(main, argv) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return circuits


async def test_it_shows_the_fleets_circuits(hire, circuits):
    worker = await hire()
    assert await circuits() == "Every circuit is closed. Workers connected: 1.\n"
    await worker.trip()
    worker.transport.circuit("https://other.test").force_closed()
    await in_step(worker)
    head, opened, forced, _ = (await circuits()).splitlines()
    assert opened.split()[:2] == [NAME, "open"]
    assert opened.index("status 503") == head.index("LAST FAILURE")
    assert forced.split()[:3] == ["https://other.test:443", "closed", "(forced)"]
    row = json.loads((await circuits("list", "--json")).splitlines()[0])
    assert (row["partition"], row["state"], row["forced"]) == (NAME, "open", False)
    assert 50 < row["next_probe"] <= 60


async def test_a_probe_shows_as_half_open_until_its_worker_goes_silent(
    hire, circuits, monkeypatch
):
    worker = await hire(cooldown=0)
    await worker.trip()
    await in_step(worker)
    probe = await worker.hang_a_probe()
    assert "half_open" in await circuits()
    monkeypatch.setattr(_seat, "LEASE", 0)
    await eventually(lambda: worker.peers._known[NAME].record.wait_again == 0)
    assert "half_open" not in await circuits()
    probe.cancel()


async def test_orders_reach_the_workers_however_the_url_is_spelt(hire, circuits):
    worker = await hire()
    printed = await circuits("force-open", "HTTP://me:pw@Upstream.Test.:80/?key=1")
    assert printed == f"{NAME} is forced open. Workers connected: 1.\n"
    await become("open", worker)
    await circuits("force-closed", URL)
    await become("closed", worker)
    await circuits("reset", NAME)
    await eventually(lambda: not worker.record.forced)


async def test_prefixes_and_labels(hire, circuits, redis_server):
    worker = await hire(Fleet(redis_server.url, prefix="shop"))
    await circuits("force-open", URL, "--partition", "tenant 7", "--prefix", "shop")
    await in_step(worker)
    assert await worker.call(extensions=own(partition="tenant 7")) is CircuitOpen
    await circuits("--prefix", "shop", "reset", f"{NAME}#tenant%207")
    await in_step(worker)
    assert await worker.call(extensions=own(partition="tenant 7")) == 200


async def test_a_path_is_taken_only_if_it_has_a_circuit(hire, circuits):
    worker = await hire(hosts={"upstream.test/search": Policy(breaker=None)})
    assert f"share the circuit {NAME}" in await circuits(
        "force-open", f"{URL}/search", status=1
    )
    await circuits("force-open", f"{URL}/Search/", "--path")
    await in_step(worker)
    assert await result_of(worker.client.get("/search/1")) is CircuitOpen
    assert "is reset" in await circuits("reset", f"{URL}/search")


async def test_mistakes_and_outages_get_one_line(circuits, redis_server, caplog):
    assert "whole URL" in await circuits("reset", "upstream.test", status=1)
    redis_server.kill()
    assert (await circuits(status=1)).startswith("error: Redis at 127.0.0.1")
    assert not caplog.records
