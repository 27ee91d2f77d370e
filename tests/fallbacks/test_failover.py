import httpx
import pytest

from httpx_resilience import (
    Breaker,
    CircuitOpen,
    DeadlineExceeded,
    Failover,
    Outbox,
    Policy,
    Retry,
    Static,
    degraded,
)
from httpx_resilience.testing import Hung
from tests.support.clients import URL, now, protected, result_of, transport_of
from tests.support.mocks import Pieces, after, in_turn, streamed

pytestmark = pytest.mark.virtual_time

BACKUP = "https://backup.test:8443"
SECRETS = {"Authorization": "a", "Cookie": "b", "X-API-Key": "c", "x-csrf-token": "d"}


@pytest.fixture
def mocks(respx_mock):
    """Sets what the primary and the backup do, and returns their side effects."""

    def mock(primary, backup):
        effects = in_turn(primary), in_turn(backup)
        respx_mock.route(host="upstream.test").mock(side_effect=effects[0])
        respx_mock.route(host="backup.test").mock(side_effect=effects[1])
        return effects

    return mock


def failing_over(failover=None, **policy):
    fallback = failover or Failover(BACKUP.upper() + "/")
    return protected(hosts={URL: Policy(fallback=fallback, **policy)})


async def test_a_hung_primary_leaves_half_the_deadline_to_the_backup(mocks):
    mocks(Hung(), after(0.9, text="backup"))
    async with failing_over(
        deadline=2, breaker=Breaker(failures=1, cooldown=9)
    ) as client:
        response = await client.get("/")
        assert (response.text, now()) == ("backup", 1.9)
        assert isinstance(degraded(response).cause, DeadlineExceeded)

        response = await client.get("/")
        assert isinstance(degraded(response).cause, CircuitOpen) and now() == 2.8
        assert transport_of(client).snapshot()[BACKUP].successes == 2


async def test_a_body_that_was_handed_over_keeps_the_whole_deadline(mocks):
    mocks(streamed(b"a", 1.5, b"b", headers={"content-length": "2000000"}), 500)
    async with failing_over(deadline=2) as client:
        assert (await client.get("/")).content == b"ab"


async def test_a_hung_backup_is_left_after_the_grace(mocks):
    mocks(503, Hung())
    async with failing_over(deadline=2) as client:
        assert (await result_of(client.get("/")), now()) == (503, 2.25)


async def test_two_hosts_that_fail_over_to_each_other_do_not_loop(mocks):
    primary, backup = mocks(503, 502)
    hosts = {
        URL: Policy(fallback=Failover(BACKUP)),
        BACKUP: Policy(fallback=[Failover(URL), Static()]),
    }
    async with protected(hosts=hosts) as client:
        assert await result_of(client.get("/")) == 503
    assert len(primary.requests) == len(backup.requests) == 1


async def test_the_backup_gets_the_request_without_its_credentials(mocks):
    _, backup = mocks(503, 200)
    async with failing_over() as client:
        response = await client.get(
            "http://me:pw@upstream.test/a%2Fb?q=a+b%20c&api_key=1&access%5Ftoken=2&x",
            headers={**SECRETS, "Idempotency-Key": "k", "Accept-Language": "de"},
            extensions={"sni_hostname": "upstream.test"},
        )
    (seen,) = backup.requests
    assert seen.url == f"{BACKUP}/a%2Fb?q=a+b%20c&x"
    assert not any(name in seen.headers for name in SECRETS)
    kept = [
        seen.headers[name] for name in ("host", "idempotency-key", "accept-language")
    ]
    assert kept == ["backup.test:8443", "k", "de"]
    assert "sni_hostname" not in seen.extensions
    assert response.request.headers["host"] == "upstream.test"


async def test_parameters_that_only_look_like_credentials_stay(mocks):
    _, backup = mocks(503, 200)
    harmless = "keywords=a&author_id=1&pageToken=p&sort_key=price"
    async with failing_over() as client:
        await client.get(f"/?{harmless}&authorization=x&author_key=y&Password=z")
    assert backup.requests[0].url.query.decode() == harmless


async def test_credentials_go_along_when_the_user_says_so(mocks):
    _, backup = mocks(503, 200)
    async with failing_over(Failover(BACKUP, forward_credentials=True)) as client:
        await client.get("/?key=1", headers=SECRETS)
    (seen,) = backup.requests
    assert seen.url.query == b"key=1" and all(name in seen.headers for name in SECRETS)


@pytest.mark.parametrize("location", ["../next", f"{BACKUP}/next"])
async def test_the_backups_answer_cannot_pass_for_the_primarys(mocks, location):
    mocks(503, httpx.Response(302, headers={"set-cookie": "a=1", "location": location}))
    async with failing_over() as client:
        response = await client.get("/a/b")
        assert not client.cookies
    assert response.next_request.url == f"{BACKUP}/next"


async def test_a_location_that_is_no_url_is_passed_on_as_it_is(mocks):
    mocks(503, httpx.Response(201, headers={"location": "http://x:port"}))
    async with failing_over() as client:
        assert (await client.get("/")).headers["location"] == "http://x:port"


@pytest.mark.parametrize(
    "primary, methods, expected",
    [
        (httpx.ConnectError, None, 200),
        (httpx.ReadError, None, httpx.ReadError),
        (503, None, 503),
        (503, ["put"], 200),
    ],
)
async def test_a_write_goes_over_only_if_it_was_not_sent_or_is_named(
    mocks, primary, methods, expected
):
    _, backup = mocks(primary, 200)
    async with failing_over(Failover(BACKUP, methods=methods)) as client:
        call = client.put("/", content=b"body", headers={"Idempotency-Key": "k"})
        assert await result_of(call) == expected
    assert [seen.content for seen in backup.requests] == [b"body"] * (expected == 200)


async def test_a_body_that_cannot_be_replayed_does_not_go_over(mocks):
    _, backup = mocks(503, 200)
    async with failing_over(Failover(BACKUP, methods="POST")) as client:
        assert await result_of(client.post("/", content=aiter(Pieces(b"once")))) == 503
    assert not backup.requests


@pytest.mark.parametrize("outcome", [httpx.ReadTimeout, 500])
async def test_a_write_that_the_backup_saw_is_not_reported_as_unsent(mocks, outcome):
    _, backup = mocks(200, outcome)
    async with failing_over([Failover(BACKUP), Failover(BACKUP)]) as client:
        transport_of(client).circuit(URL).force_open()
        assert await result_of(client.post("/")) == outcome
    assert len(backup.requests) == 1


async def test_a_later_provider_frees_the_slot_of_the_backups_failure(mocks):
    mocks(httpx.ConnectError, streamed(100, status=500))
    fallback = [Failover(BACKUP), Static(methods=["GET", "POST"])]
    async with protected(fallback=fallback, streaming=True) as client:
        for method in "GET", "POST":
            assert await result_of(client.request(method, "/")) == 200
            assert transport_of(client).snapshot()[BACKUP].in_flight == 0


async def test_an_outboxs_key_does_not_let_the_backup_be_retried(respx_mock, tmp_path):
    respx_mock.route(host="upstream.test").mock(side_effect=httpx.ConnectError)
    backup = respx_mock.route(host="backup.test").respond(503)
    fallback = [Failover(BACKUP), Static(methods="POST"), Outbox(tmp_path / "outbox")]
    async with protected(fallback=fallback, retry=Retry()) as client:
        await client.post("/")
    assert backup.call_count == 1
    assert "idempotency-key" in backup.calls.last.request.headers


async def test_is_failure_sees_the_url_that_answered(mocks):
    seen = []

    def is_failure(response):
        seen.append((str(response.url), response.status_code))
        return response.is_server_error

    mocks(httpx.Response(503), httpx.Response(200))
    settings = {"breaker": Breaker(is_failure=is_failure), "fallback": Failover(BACKUP)}
    async with protected(**settings) as client:
        await client.get("/a")
    assert seen == [(URL + "/a", 503), (BACKUP + "/a", 200)]
