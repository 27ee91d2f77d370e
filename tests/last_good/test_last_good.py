import asyncio
import gc
import gzip
import ssl
import tracemalloc

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from httpx_resilience import Breaker, LastGood, deadline, degraded
from tests.support.clients import own, protected, transport_of
from tests.support.servers import answer, serve


class Service:
    """Answers with the number of the request, or as it is told to."""

    def __init__(self):
        self.status, self.headers, self.body, self.count = 200, {}, None, 0
        self.transport = httpx.MockTransport(self.respond)

    def respond(self, request):
        self.count += 1
        body = self.body or b"%d" % self.count
        return httpx.Response(self.status, headers=self.headers, content=body)

    def client(self, provider=None, **settings):
        settings = {"breaker": None, "transport": self.transport, **settings}
        return protected(fallback=provider or LastGood(), **settings)


@pytest.fixture
def service():
    return Service()


@pytest.mark.looptime
async def test_the_last_answer_stands_in_until_it_is_too_old(service):
    async with service.client(LastGood(max_age=60)) as client:
        await client.get("/")
        await client.get("/")
        service.status = 503
        await asyncio.sleep(60)
        for _ in range(2):
            with deadline(0):
                response = await client.get("/")
            assert (response.text, degraded(response).age) == ("2", 60)
        await asyncio.sleep(1)
        assert (await client.get("/")).status_code == 503


async def test_a_real_answer_is_kept_as_it_came_but_for_its_cookies():
    async def script(peer):
        await peer.request()
        headers = ["Content-Encoding: gzip", "Set-Cookie: a=b", "ETag: 1"]
        await peer.send(answer(gzip.compress(b"hello"), 203, headers))

    async with serve(script) as server:
        client = protected(server.url, fallback=LastGood())
        await client.get("/")
    client.cookies.clear()
    response = await client.get("/")
    await client.aclose()
    assert (response.status_code, response.text) == (203, "hello")
    assert response.headers["etag"] == "1" and not client.cookies


TRAITS = {
    "method": st.sampled_from(["GET", "POST"]),
    "url": st.sampled_from(
        ["/", "/?key=a", "/?key=b", "http://u:a@upstream.test/", "//other.test/"]
    ),
    "headers": st.dictionaries(
        st.sampled_from(["Authorization", "Cookie", "X-Api-Key", "X-User"]),
        st.sampled_from(["a", "A", ""]),
        max_size=2,
    ),
    "content": st.sampled_from([b"", b"a", b"b"]),
    "label": st.sampled_from([None, "a", "b"]),
    "sni": st.sampled_from([None, "a"]),
}
users = st.fixed_dictionaries(TRAITS)


@given(users, users, st.sampled_from(list(TRAITS)))
def test_one_users_answer_never_goes_to_another(first, other, field):
    """The second user differs from the first in one thing at most."""
    second, service = {**first, field: other[field]}, Service()

    def ask(client, label, sni, url, **request):
        extensions = {**own(partition=label), "sni_hostname": sni}
        url = url.replace("//other", "http://other")
        return client.request(url=url, **request, extensions=extensions)

    async def story():
        async with service.client(LastGood(methods=["GET", "POST"])) as client:
            await ask(client, **first)
            service.status = 503
            return await ask(client, **second)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(story()).status_code == (200 if first == second else 503)


async def test_tracing_headers_and_the_order_of_headers_do_not_count(service):
    async with service.client() as client:
        await client.get("/", headers={"a": "1", "b": "2", "traceparent": "x"})
        service.status = 503
        headers = {"B": "2", "A": "1", "X-Request-ID": "y"}
        assert (await client.get("/", headers=headers)).text == "1"


@pytest.mark.parametrize("identity, status", [(None, 503), ("shop", 200)])
async def test_inner_transports_may_hold_different_credentials(identity, status):
    provider, first, second = LastGood(identity=identity), Service(), Service()
    second.status = 503
    async with first.client(provider) as one, second.client(provider) as another:
        await one.get("/")
        assert (await another.get("/")).status_code == status


async def test_so_may_ssl_contexts(upstream):
    upstream.get("/").side_effect = [httpx.Response(s) for s in (200, 503, 503)]
    provider, statuses = LastGood(), []
    first, second = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2))
    for context in first, second, first:
        async with protected(fallback=provider, verify=context) as client:
            statuses.append((await client.get("/")).status_code)
    assert statuses == [200, 503, 200]


@pytest.mark.parametrize(
    "change, kept",
    [
        *(({"status": status}, False) for status in (401, 403, 404, 410)),
        *(({"status": status}, True) for status in (304, 400, 429, 500)),
        ({"headers": {"Cache-Control": "private, No-Store"}}, False),
        ({"body": bytes(20_000)}, False),
    ],
)
async def test_some_answers_withdraw_the_one_before(service, change, kept):
    async with service.client(LastGood(max_bytes=10_000)) as client:
        await client.get("/")
        vars(service).update(change)
        await client.get("/")
        service.status = 503
        response = await client.get("/")
    assert (response.status_code, response.text == "1") == (200 if kept else 503, kept)


async def test_a_request_can_forbid_storing(service):
    async with service.client(headers={"Cache-Control": "no-store"}) as client:
        await client.get("/")
        service.status = 503
        assert (await client.get("/")).status_code == 503


async def test_a_streamed_answer_is_not_stored():
    async def script(peer):
        await peer.request()
        await peer.send(answer(bytes(2**21)))

    async with serve(script) as server:
        client = protected(server.url, fallback=LastGood())
        await client.get("/")
    with pytest.raises(httpx.TransportError):
        await client.get("/")
    await client.aclose()


async def test_what_is_failure_rejects_is_never_stored(service):
    breaker = Breaker(is_failure=lambda response: response.text != "1")
    async with service.client(breaker=breaker) as client:
        assert [(await client.get("/")).text for _ in range(3)] == ["1", "1", "1"]


async def test_a_write_is_answered_only_on_request(service):
    async def stream():
        yield b"query"

    async with service.client() as client:
        mine = own(fallback=LastGood())
        for status in 200, 503:
            service.status = status
            plain = await client.post("/")
            query = await client.post("/", extensions=mine)
            streamed = await client.post("/", content=stream(), extensions=mine)
    assert [r.status_code for r in (plain, query, streamed)] == [503, 200, 503]


async def test_the_least_recently_used_goes_first_and_reset_forgets_all(service):
    service.body = bytes(10_000)
    async with service.client(LastGood(max_bytes=25_000)) as client:
        for status, url in (200, "/a"), (200, "/b"), (503, "/a"), (200, "/c"):
            service.status = status
            await client.get(url)
        service.status = 503
        statuses = [(await client.get(url)).status_code for url in ("/a", "/b", "/c")]
        assert statuses == [200, 503, 200]
        transport_of(client).reset()
        assert (await client.get("/a")).status_code == 503


@pytest.mark.parametrize("size, headers", [(1, 0), (1, 20), (5000, 3)])
async def test_it_stays_inside_max_bytes(size, headers):
    def respond(request):
        fields = {f"x-{n}": str(request.url) for n in range(headers)}
        return httpx.Response(200, headers=fields, content=bytes(size))

    provider = LastGood(max_bytes=50_000)
    async with protected(
        fallback=provider, transport=httpx.MockTransport(respond)
    ) as c:
        tracemalloc.start()
        try:
            for number in range(150):
                await c.get(f"/{number}")
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
            provider.reset()
            gc.collect()
            held -= tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert 25_000 < held <= 50_000


@pytest.mark.parametrize(
    "field, value",
    [("max_age", -1), ("max_bytes", "1"), ("identity", 1), ("store", "redis://:hush@")],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises((TypeError, ValueError), match=f"LastGood.{field}") as caught:
        LastGood(**{field: value})
    assert "hush" not in str(caught.value)


async def test_an_answer_does_not_cross_proxy_logins(upstream):
    upstream.get("/").mock(side_effect=[httpx.Response(s) for s in (200, 503, 503)])
    provider, statuses = LastGood(), []
    for user in "ann", "bob", "ann":
        proxy = f"http://{user}:pw@proxy.test"
        async with protected(fallback=provider, proxy=proxy) as client:
            statuses.append((await client.get("/")).status_code)
    assert statuses == [200, 503, 200]
