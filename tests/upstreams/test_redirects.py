"""What a call keeps, and loses, as httpx follows its redirects."""

import httpx
import pytest

from httpx_resilience import Failover, Policy, Static, degraded
from httpx_resilience.testing import Slow
from tests.support.clients import URL, own, protected, result_of

pytestmark = pytest.mark.virtual_time

OTHER = "http://other.test"


def redirect(router, source, target, status=302):
    return router.route(url=source).respond(status, headers={"location": target})


async def test_a_requests_own_fallback_stays_off_after_many_redirects(respx_mock):
    for hop in range(3):
        redirect(respx_mock, f"{URL}/{hop}", f"/{hop + 1}", 307)
    respx_mock.post(f"{URL}/3").respond(503)
    async with protected(follow_redirects=True) as client:
        assert (
            await result_of(client.post("/0", extensions=own(fallback=Static()))) == 503
        )


@pytest.mark.parametrize(
    "method, status, expected",
    [("POST", 301, 503), ("POST", 302, 503), ("POST", 303, 200), ("GET", 302, 200)],
)
async def test_a_write_that_became_a_get_does_not_look_done(
    respx_mock, method, status, expected
):
    redirect(respx_mock, f"{URL}/order", "/moved", status)
    redirect(respx_mock, f"{URL}/moved", "/maintenance")
    respx_mock.get(f"{URL}/maintenance").respond(503)
    async with protected(fallback=Static(), follow_redirects=True) as client:
        assert await result_of(client.request(method, "/order")) == expected


@pytest.mark.parametrize("first", [302, 503])
async def test_a_long_deadline_keeps_its_read_timeout_at_another_host(
    respx_mock, first
):
    redirect(respx_mock, f"{URL}/", OTHER, first)
    respx_mock.get(OTHER).mock(side_effect=Slow(60))
    hosts = {URL: Policy(deadline=180, fallback=Failover(OTHER))}
    async with protected(hosts=hosts, follow_redirects=True) as client:
        assert await result_of(client.get("/")) == 200


@pytest.mark.parametrize("forward", [False, True])
async def test_a_backups_redirects_do_not_bring_it_the_credentials(respx_mock, forward):
    respx_mock.get(f"{URL}/a").respond(503)
    hops = [
        redirect(respx_mock, f"{OTHER}/a", "/b?token=its-own"),
        redirect(respx_mock, f"{OTHER}/b?token=its-own", "/c"),
        redirect(respx_mock, f"{OTHER}/c", f"{URL}/home"),
        respx_mock.get(f"{URL}/home").respond(200),
    ]
    hosts = {URL: Policy(fallback=Failover(OTHER, forward_credentials=forward))}
    async with protected(hosts=hosts, follow_redirects=True) as client:
        response = await client.get("/a", headers={"X-API-Key": "secret"})
    seen = ["x-api-key" in hop.calls.last.request.headers for hop in hops]
    assert seen == [forward, forward, forward, True]
    assert isinstance(degraded(response).cause, httpx.HTTPStatusError)
