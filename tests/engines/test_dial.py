"""From a name to a socket. Names go to a stub resolver."""

import asyncio
import errno
import socket
import sys
import threading

import httpx
import pytest

from httpx_resilience import ResilientTransport
from tests.engines.peers import both_loops, talking
from tests.support.clients import eventually, now, protected, record, result_of
from tests.support.servers import black_hole, free_port, serve


@pytest.fixture
def names(monkeypatch):
    """Maps a name to loopback `(address, port)` pairs, or to a function for them."""

    def getaddrinfo(host, *_, **__):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        pairs = known[host]() if callable(known[host]) else known[host]
        families = {True: socket.AF_INET6, False: socket.AF_INET}
        return [(families[":" in pair[0]], 0, 0, "", pair) for pair in pairs]

    known = {}
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return known


def here(port):
    return ("127.0.0.1", port)


@both_loops
async def test_a_second_address_is_dialled_while_the_first_hangs(names):
    with black_hole() as hole:
        async with serve() as server, protected("http://two.test") as client:
            names["two.test"] = [here(hole), here(server.port)]
            start = now()
            assert (await client.get("/", timeout=None)).text == "ok"
            assert now() - start > 0.24
            assert (record(client).connections, record(client).failures) == (1, 0)


async def test_every_address_is_tried(engine, names):
    async with serve() as server, protected("http://many.test") as client:
        names["many.test"] = [("::1", free_port()), here(free_port())]
        assert await result_of(client.get("/")) is httpx.ConnectError
        assert record(client).failures == 1
        names["many.test"].append(here(server.port))
        assert (await client.get("/")).text == "ok"


async def test_of_two_dials_that_end_together_one_is_closed(names, event_loop):
    async def sock_connect(sock, address):
        await connect(sock, address)
        await both.wait()

    connect, both = event_loop.sock_connect, asyncio.Barrier(2)
    event_loop.sock_connect = sock_connect
    async with serve() as server, protected("http://two.test") as client:
        names["two.test"] = [here(server.port)] * 2
        await client.get("/")
        await eventually(lambda: (server.accepted, server.open) == (2, 1))


async def test_an_unknown_name_is_a_connect_error(engine, names):
    async with protected("http://unknown.test") as client:
        with pytest.raises(httpx.ConnectError, match="not known"):
            await client.get("/")


@pytest.mark.parametrize(
    "url, cause",
    [("http://127.0.0.1:65536", "at most 65535"), ("http://a..test", "host name")],
)
async def test_an_address_that_cannot_exist_is_a_connect_error(url, cause):
    async with protected() as client:
        with pytest.raises(httpx.ConnectError, match=cause):
            await client.get(url)


async def test_a_url_without_a_host_is_refused():
    async with protected() as client:
        with pytest.raises(httpx.UnsupportedProtocol, match="no host"):
            await client.send(httpx.Request("GET", "http:///path"))


async def test_hung_names_share_lookups_and_hold_up_no_other_name(names):
    def hang():
        lookups.append(1)
        released.wait(30)
        raise socket.gaierror(socket.EAI_AGAIN, "Try again")

    lookups, released = [], threading.Event()
    async with serve() as server, protected() as client:
        names["good.test"] = [here(server.port)]
        names.update({f"{number}.test": hang for number in range(40)})
        hung = [
            asyncio.create_task(result_of(client.get(f"http://{number}.test")))
            for number in [*range(40), 0, 0]
        ]
        try:
            await eventually(lambda: len(lookups) == 40)
            assert (await client.get("http://good.test")).text == "ok"
            hung[0].cancel()  # Those who share its lookup still get the result.
        finally:
            released.set()
        assert set(await asyncio.gather(*hung[1:])) == {httpx.ConnectError}
    assert len(lookups) == 40


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_an_address_needs_no_lookup(names, host):
    try:
        socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else 2
        ).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback")
    async with serve(host=host) as server, protected(server.url) as client:
        assert (await client.get("/")).text == "ok"
    assert server.requests[0].headers["host"] == server.url.removeprefix("http://")


async def test_a_socket_sends_at_once_and_is_kept_alive():
    async with talking() as (client, _):
        stream = (await client.get("/")).extensions["network_stream"]
        sock = stream.get_extra_info("socket")
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


async def test_local_address_is_where_calls_come_from(engine):
    async with talking(local_address="127.0.0.2") as (client, _):
        stream = (await client.get("/")).extensions["network_stream"]
        assert stream.get_extra_info("client_addr")[0] == "127.0.0.2"


async def test_local_address_picks_the_family(names):
    async with serve() as server, protected(local_address="0.0.0.0") as client:
        names["both.test"] = [("::1", free_port()), here(server.port)]
        names["six.test"] = names["both.test"][:1]
        assert (await client.get("http://both.test")).text == "ok"
        with pytest.raises(httpx.ConnectError, match="family of local_address"):
            await client.get("http://six.test")


async def test_running_out_of_descriptors_is_not_the_upstreams_failure(monkeypatch):
    def exhausted(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    async with talking() as (client, _):
        with monkeypatch.context() as patch:
            patch.setattr(socket, "socket", exhausted)
            assert await result_of(client.get("/")) is httpx.ConnectError
        assert (record(client).failures, record(client).neutrals) == (0, 1)


async def test_a_lookup_that_lacks_descriptors_is_not_its_failure_either(monkeypatch):
    def no_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    def exhausted(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket, "getaddrinfo", no_name)
    async with protected() as client:
        assert await result_of(client.get("/")) is httpx.ConnectError
        with monkeypatch.context() as patch:
            patch.setattr(socket, "socket", exhausted)
            assert await result_of(client.get("/")) is httpx.ConnectError
        assert (record(client).failures, record(client).neutrals) == (1, 1)


@both_loops
async def test_a_unix_socket_serves_any_host(engine, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    async with protected("http://docker", uds=path) as client:
        assert await result_of(client.get("/")) is httpx.ConnectError
        async with serve(uds=str(path)) as server:
            assert (await client.post("/", content=bytes(100_000))).text == "ok"
    assert server.requests[0].headers["host"] == "docker"


async def test_a_burst_waits_for_room_in_a_unix_sockets_backlog(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("uds") / "s")
    async with serve(uds=path), protected(uds=path, bulkhead=None) as client:
        calls = (result_of(client.get("/")) for _ in range(130))  # The backlog is 100.
        assert set(await asyncio.gather(*calls)) == {200}


@pytest.mark.parametrize(
    "settings, error, cause",
    [
        ({"http1": False}, ValueError, "both be False"),
        ({"http2": "yes"}, TypeError, "http2"),
        ({"uds": 5}, TypeError, "uds"),
        ({"local_address": ("127.0.0.1", 0)}, TypeError, "local_address"),
        ({"uds": "/s", "proxy": "http://proxy.test"}, ValueError, "together"),
        ({"proxy": "ftp://proxy.test"}, ValueError, "scheme"),
        ({"proxy": "http://"}, ValueError, "host"),
        ({"proxy": "http://me:pass/word@proxy.test"}, ValueError, "Percent-encode"),
    ],
)
def test_bad_settings_are_refused_when_the_transport_is_built(settings, error, cause):
    with pytest.raises(error, match=cause):
        ResilientTransport(verify=False, **settings)


@pytest.mark.parametrize(
    "settings, extra", [({"http2": True}, "http2"), ({"proxy": "socks5://p"}, "socks")]
)
def test_a_missing_extra_is_named(monkeypatch, settings, extra):
    for module in "h2", "socksio":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"httpx-resilience\[{extra}\]"):
        ResilientTransport(verify=False, **settings)
