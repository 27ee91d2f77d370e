import asyncio

import httpx
import pytest
import respx

from httpx_resilience import (
    Breaker,
    Bulkhead,
    CircuitOpen,
    DeadlineExceeded,
    Policy,
    RateLimit,
    ResilientTransport,
)
from tests.support.clients import own, protected, result_of, transport_of
from tests.support.mocks import after

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def anywhere():
    with respx.mock(assert_all_called=False) as router:
        yield router.route()


async def deadline_of(client, url, **options):
    with pytest.raises(DeadlineExceeded) as caught:
        await client.get(url, **options)
    return caught.value.budget


async def test_the_strongest_policy_wins(anywhere):
    anywhere.mock(side_effect=after(100))
    patterns = {
        "api.example.test/v1/slow": 8,
        "*.example.test/v1": 7,
        "https://api.example.test": 6,
        "api.example.test:8080": 5,
        "api.example.test": 4,
        "*.eu.example.test": 3,
        "*.example.test": 2,
    }
    hosts = {pattern: Policy(deadline=n) for pattern, n in patterns.items()}
    expected = {
        "http://other.test": 1,
        "http://example.test": 1,
        "http://badexample.test": 1,
        "http://a.b.example.test": 2,
        "http://a.eu.example.test": 3,
        "http://api.example.test/v10": 4,
        "https://api.example.test:8443": 4,
        "http://api.example.test:8080": 5,
        "https://api.example.test": 6,
        "https://api.example.test/v1?q=/slow": 7,
        "https://api.example.test/v1/slower": 7,
        "https://api.example.test/v1/slow/a/b": 8,
    }
    async with protected(deadline=1, breaker=None, hosts=hosts) as client:
        assert {url: await deadline_of(client, url) for url in expected} == expected
        url = "https://api.example.test/v1/slow"
        assert await deadline_of(client, url, extensions=own(deadline=9)) == 9


@pytest.mark.parametrize(
    "pattern, url",
    [
        ("API.Example.TEST", "http://api.example.test"),
        (" api.test ", "http://API.test./"),
        ("api.test.", "http://api.test"),
        ("HTTPS://api.test:443/", "https://api.test"),
        ("https://api.test", "https://api.test:443"),
        ("api.test:80", "http://api.test"),
        ("api.test/V1/", "http://api.test/v1"),
        ("api.test/caf%C3%A9", "http://api.test/café/menu"),
        ("bücher.test", "http://xn--bcher-kva.test"),
        ("*.BÜCHER.test", "http://www.bücher.test"),
        ("my_service:8000", "http://my_service:8000"),
        ("::1", "http://[::1]:8000"),
        ("[0:0:0:0:0:0:0:1]:8000", "http://[::1]:8000"),
    ],
)
async def test_spelling_makes_no_difference(anywhere, pattern, url):
    anywhere.mock(side_effect=after(100))
    async with protected(deadline=1, hosts={pattern: Policy(deadline=2)}) as client:
        assert await deadline_of(client, url) == 2


@pytest.mark.parametrize(
    "pattern",
    ["", "*", "a.*.test", "*a.test", "a.test/v1/*", "ftp://a.test", "://a.test"]
    + ["a.test:http", "a.test:0", "a.test:70000", "a b", "a..test", "[::1", "/v1"],
)
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match="Bad host pattern"):
        ResilientTransport(hosts={pattern: Policy()})


@pytest.mark.parametrize("pattern", ["me:hunter2@a.test", "a.test/?key=hunter2"])
def test_a_pattern_with_a_secret_is_refused_without_quoting_it(pattern):
    with pytest.raises(ValueError, match="no userinfo, query") as caught:
        ResilientTransport(hosts={pattern: Policy()})
    assert "hunter2" not in str(caught.value)


def test_two_spellings_of_one_pattern_are_refused():
    with pytest.raises(ValueError, match="repeats"):
        ResilientTransport(
            hosts={"https://a.test": Policy(), "https://A.test:443/": Policy()}
        )


async def test_none_switches_off_what_would_be_inherited(anywhere):
    anywhere.mock(side_effect=after(100))
    async with protected(deadline=1, hosts={"a.test": Policy(deadline=None)}) as client:
        assert await result_of(client.get("http://a.test")) == 200


async def test_partitions_follow_the_origin_and_the_prefixes_that_ask(anywhere):
    anywhere.respond(200)
    hosts = {
        "*.test": Policy(bulkhead=Bulkhead(limit=7)),
        "a.test/shared": Policy(deadline=1),
        "a.test/own": Policy(breaker=Breaker(failures=1)),
        "a.test/own/deeper": Policy(deadline=1),
    }
    async with protected(hosts=hosts) as client:
        for url in "a.test", "a.test./shared", "a.test/own", "a.test/own/deeper":
            await client.get(f"http://{url}")
        await client.get("https://a.test")
        await client.get("http://b.test:81")
    records = transport_of(client).snapshot()
    assert {name: (r.successes, r.limit) for name, r in records.items()} == {
        "http://a.test:80": (2, 7),
        "http://a.test:80/own": (2, 7),
        "https://a.test:443": (1, 7),
        "http://b.test:81": (1, 7),
    }


async def test_a_request_cannot_set_what_belongs_to_the_partition(anywhere):
    async with protected() as client:
        with pytest.raises(ValueError, match="cannot set breaker and bulkhead"):
            await client.get("/", extensions=own(bulkhead=Bulkhead(), breaker=None))
        with pytest.raises(TypeError, match="must be a Policy"):
            await client.get("/", extensions={"resilience": {"deadline": 1}})
        with pytest.raises(ValueError, match="not 'resilence'"):
            await client.get("/", extensions={"resilence": Policy(deadline=1)})
    assert not anywhere.called


async def test_the_least_recently_used_partition_is_dropped(anywhere):
    anywhere.respond(200)
    async with protected(max_hosts=2) as client:
        for host in "abacdcefgc":
            await client.get(f"http://{host}.test")
            assert len(transport_of(client).snapshot()) <= 2
        await client.get("http://g.test")
        await client.get("http://h.test")
    assert set(transport_of(client).snapshot()) == {
        "http://g.test:80",
        "http://h.test:80",
    }


async def test_a_partition_with_something_to_remember_is_kept(anywhere):
    async def respond(request):
        await asyncio.sleep(10 if request.url.host == "busy.test" else 0)
        return httpx.Response(503 if request.url.host == "down.test" else 200)

    anywhere.mock(side_effect=respond)
    hosts = {
        "down.test": Policy(breaker=Breaker(failures=1, cooldown=5)),
        "limited.test": Policy(rate_limit=RateLimit(rate=0.2, burst=1)),
    }
    async with protected(max_hosts=1, hosts=hosts) as client:
        transport = transport_of(client)
        transport.circuit("http://forced.test").force_open()
        busy = asyncio.create_task(client.get("http://busy.test"))
        for host in "down", "limited", "a", "b", "c":
            await client.get(f"http://{host}.test")
        assert len(transport.snapshot()) == 5
        assert await result_of(client.get("http://down.test")) is CircuitOpen

        await busy
        await client.get("http://d.test")
        assert set(transport.snapshot()) == {
            "http://forced.test:80",
            "http://d.test:80",
        }
