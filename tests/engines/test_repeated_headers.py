"""A connection keeps its last headers, which must never stand in for others."""

import httpx
import pytest

from tests.support.clients import protected
from tests.support.servers import serve


async def test_a_request_that_is_changed_and_sent_again_goes_out_changed():
    async with serve() as server, protected(server.url) as client:
        request = client.build_request("GET", "/", headers={"X-User": "first"})
        await client.send(request)
        request.headers["X-User"] = "second"
        await client.send(request)
        request.headers["X-User"] = "third\r\nX-Admin: yes"
        with pytest.raises(httpx.LocalProtocolError):
            await client.send(request)

    assert [seen.headers["x-user"] for seen in server.requests] == ["first", "second"]
    assert server.accepted == 1
