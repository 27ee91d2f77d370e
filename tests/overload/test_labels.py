import httpx
import pytest

from httpx_resilience import Breaker, Bulkhead, CircuitOpen, RateLimit, RateLimited
from tests.overload.support import gated
from tests.support.clients import URL, own, protected, result_of, transport_of

pytestmark = pytest.mark.virtual_time


def get(client, tenant, path="/"):
    return result_of(client.get(path, extensions=own(partition=tenant)))


async def test_one_tenants_failures_open_only_that_tenants_circuit(upstream):
    upstream.get("/broken").respond(503)
    upstream.get("/").respond(200)
    async with protected(breaker=Breaker(failures=2)) as client:
        for _ in range(2):
            await get(client, "a", "/broken")
        assert [await get(client, t) for t in ("a", "b", None)] == [
            CircuitOpen,
            200,
            200,
        ]
        states = {k: v.state for k, v in transport_of(client).snapshot().items()}
    name = f"{URL}:80"
    assert states == {f"{name}#a": "open", f"{name}#b": "closed", name: "closed"}


async def test_one_tenants_load_fills_only_that_tenants_slots():
    async with gated(bulkhead=Bulkhead(limit=1)) as gate:
        await gate.start("a1", "a2", extensions=own(partition="a"))
        await gate.start("b1", extensions=own(partition="b"))
        assert gate.seen == ["a1", "b1"]


async def test_each_tenant_has_its_own_tokens_and_keeps_its_debt(upstream):
    upstream.get("/").respond(200)
    async with protected(
        rate_limit=RateLimit(rate=0.01, burst=1), max_hosts=2
    ) as client:
        assert [await get(client, tenant) for tenant in "abcd"] == [200] * 4
        assert await get(client, "a") == RateLimited


async def test_idle_tenants_are_dropped_beyond_max_hosts(upstream):
    upstream.get("/").respond(200)
    async with protected(max_hosts=5) as client:
        for tenant in range(20):
            await get(client, str(tenant))
        assert len(transport_of(client).snapshot()) == 5


async def test_a_label_follows_a_redirect(upstream):
    upstream.get("/old").respond(302, headers={"Location": "/"})
    upstream.get("/").respond(200)
    async with protected(follow_redirects=True) as client:
        await get(client, "a", "/old")
        (only,) = transport_of(client).snapshot().values()
        assert only.successes == 2


@pytest.mark.parametrize("label", ["a\r\nb", "a#b/c?d", "ünï", ""])
async def test_any_label_stays_plain_text(label):
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    async with protected(transport=transport) as client:
        await get(client, label)
        (name,) = transport_of(client).snapshot()
    assert name.isascii() and name.isprintable() and name.count("#") == 1
