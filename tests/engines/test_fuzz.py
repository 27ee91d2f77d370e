"""Mutated responses, with h11 as the judge of what they mean.

FUZZ_SECONDS=600 turns the quick seeded run into a long one with fresh seeds.
"""

import asyncio
import itertools
import os
import time

import h11
import httpx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.engines.samples import RESPONSES
from tests.support.clients import eventually, protected, record
from tests.support.servers import answer, serve

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))

SHORT = [sample for sample in RESPONSES.values() if len(sample) < 1000]
SPLINTERS = [
    *(bytes([byte]) for byte in b'\r\n\t :;,"=0159afx-+\0\x0b\x7f\xff'),
    b"\r\n",
    b"0\r\n\r\n",
    b"Content-Length: 3\r\n",
    b"Transfer-Encoding: chunked\r\n",
    b"Connection: close\r\n",
    b"Connection: upgrade\r\nUpgrade: x\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\n",
    answer(b"stolen"),
]


@st.composite
def mutants(draw):
    data = draw(st.sampled_from(SHORT))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.sampled_from(range(len(data), -1, -1)))
        dropped = draw(st.sampled_from([0, 0, 1, 1, 2, 5, 1000]))
        added = draw(st.sampled_from([b"", *SPLINTERS]) | st.binary(max_size=3))
        data = data[:at] + added + data[at + dropped :]
    cuts = sorted(draw(st.sets(st.integers(0, len(data)), max_size=4)))
    return [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)])]


def judge(method, data, *, closed, strict=False):
    """The status, headers and body, or `None` if these bytes hold no whole response."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
    parser.send(h11.EndOfMessage())
    parser.receive_data(data)
    if closed:
        parser.receive_data(b"")
    body = b""
    try:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
                gap = parser.trailing_data[0][:2]
                if strict and event.chunk_end and gap != b"\r\n":
                    return None  # h11 skips any two bytes here.
            elif not isinstance(event, h11.InformationalResponse):
                return None
    except (h11.ProtocolError, ValueError):
        return None
    return head.status_code, head.headers.raw_items(), body


class Stage:
    """A server that plays one mutant, and answers any other request with its path."""

    async def script(self, peer):
        while (seen := await peer.request()).path != "/mutant":
            await peer.send(answer(seen.path.encode()))
        try:
            for piece in self.pieces:
                await peer.send(piece)
                await asyncio.sleep(0)
                await asyncio.sleep(0)
        finally:
            self.played.set()
        if self.stays_open:
            await self.script(peer)

    async def play(self, client, method, pieces):
        data = b"".join(pieces)
        self.pieces, self.played = pieces, asyncio.Event()
        self.stays_open = judge(method, data, closed=False) is not None
        try:
            async with client.stream(method, "/mutant") as response:
                body = b"".join([chunk async for chunk in response.aiter_raw()])
            ours = response.status_code, response.headers.raw, body
        except httpx.RemoteProtocolError:
            ours = None
        verdicts = [judge(method, data, closed=True, strict=s) for s in (False, True)]
        assert ours in verdicts

        client.cookies.clear()  # httpx's jar cannot send back every cookie it takes.
        await self.played.wait()
        assert (await client.get("/next")).text == "/next"
        await eventually(lambda: record(client).in_flight == 0)


@pytest.mark.timeout(SECONDS + 120)
def test_a_mutated_response_means_to_us_what_it_means_to_h11():
    stage, played = Stage(), itertools.count()

    @settings(
        max_examples=2000 if SECONDS else 400,
        phases=[Phase.generate],
        derandomize=not SECONDS,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(["GET", "GET", "GET", "HEAD"]), mutants())
    def check(method, pieces):
        next(played)
        runner.run(stage.play(client, method, pieces))

    with asyncio.Runner(debug=False) as runner:
        server = serve(stage.script)
        url = runner.run(server.__aenter__()).url
        client = protected(url, breaker=None, timeout=60)
        try:
            end = time.monotonic() + SECONDS
            check()
            while time.monotonic() < end:
                check()
        finally:
            runner.run(client.aclose())
            runner.run(server.__aexit__(None, None, None))
    print(f"{next(played)} responses")
