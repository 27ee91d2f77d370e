"""No mix of retry, hedge, failover and connection reuse repeats a write unsafely."""

import asyncio

import httpx
from hypothesis import example, given, settings
from hypothesis import strategies as st

from httpx_resilience import Failover, Hedge, Retry
from tests.support.clients import own, protected, result_of
from tests.support.mocks import Pieces
from tests.support.servers import answer, free_port, serve

BODY = b"the whole body"
FATES = st.sampled_from([200, 408, 429, 500, 503, 529, "close", "cut", "slow"])


@settings(max_examples=200)
@given(
    method=st.sampled_from(["POST", "PATCH", "PUT"]),
    body=st.sampled_from(["bytes", "file", "generator"]),
    keyed=st.booleans(),
    retry=st.sampled_from([None, Retry(backoff=0), Retry(backoff=0, methods="PATCH")]),
    failover=st.sampled_from(["none", "plain", "named"]),
    primary=st.sampled_from(["cold", "warm", "down"]),
    fates=st.lists(FATES, min_size=1, max_size=4),
)
@example("POST", "bytes", False, Retry(backoff=0), "plain", "warm", ["close"])
@example("POST", "bytes", True, None, "plain", "warm", ["close", "close"])
@example("PUT", "generator", True, Retry(backoff=0), "named", "warm", [408])
def test_a_write_is_resent_only_by_the_rule(
    method, body, keyed, retry, failover, primary, fates
):
    arrivals = []

    def script(name):
        async def run(peer):
            while (seen := await peer.request()).path == "/warm":
                await peer.send(answer())
            fate = fates[min(len(arrivals), len(fates) - 1)]
            arrivals.append((name, seen.body, fate))
            if fate == "slow":
                await asyncio.sleep(0.005)
            if fate != "close":
                reply = answer(status=fate if isinstance(fate, int) else 200)
                await peer.send(reply[:-1] if fate == "cut" else reply)
            if fate not in ("close", "cut", 408):
                await run(peer)

        return run

    async def play():
        async with serve(script("primary")) as first, serve(script("backup")) as second:
            url = f"http://127.0.0.1:{free_port()}" if primary == "down" else first.url
            methods = [method] if failover == "named" else None
            fallback = (
                None if failover == "none" else Failover(second.url, methods=methods)
            )
            options = {
                "bytes": {"content": BODY},
                "file": {"files": {"file": BODY}},
                "generator": {"content": aiter(Pieces(BODY[:4], BODY[4:]))},
            }[body]
            async with protected(url) as client:
                if primary == "warm":
                    await client.get("/warm")
                call = client.request(
                    method,
                    "/",
                    headers={"Idempotency-Key": "k"} if keyed else {},
                    extensions=own(
                        retry=retry, hedge=Hedge(after=0), fallback=fallback
                    ),
                    **options,
                )
                return await result_of(call)

    result = asyncio.run(play())

    assert arrivals or result is httpx.ConnectError
    assert all(BODY in received for _, received, _ in arrivals)
    harmless = keyed or method == "PUT" or method in ((retry and retry.methods) or ())
    for (where, _, fate), (next_where, _, _) in zip(
        arrivals, arrivals[1:], strict=False
    ):
        assert body != "generator"
        if next_where != where:
            assert failover == "named"
        else:
            assert harmless or fate in (429, 529)


async def test_a_keyed_write_that_is_lost_late_is_not_taken_for_a_stale_connection():
    async def script(peer):
        await peer.request()
        await peer.send(answer())
        await peer.request()
        await asyncio.sleep(0.4)

    async with serve(script) as server, protected(server.url) as client:
        await client.get("/")
        call = client.post("/", headers={"Idempotency-Key": "k"})
        assert await result_of(call) is httpx.RemoteProtocolError
    assert [seen.method for seen in server.requests] == ["GET", "POST"]
