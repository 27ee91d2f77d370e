"""Scripts for `serve` that play proxies and HTTP/2 servers, and other small parts."""

import asyncio
import contextlib
import socket
import struct

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import httpx
import pytest
from h2.settings import Settings
from hyperframe.frame import GoAwayFrame

from tests.support.clients import protected
from tests.support.servers import always_ok, serve

both_loops = pytest.mark.parametrize("event_loop", ["asyncio", "uvloop"], indirect=True)


def stock(base_url, timeout=5, **settings):
    transport = httpx.AsyncHTTPTransport(**{"verify": False, **settings})
    return httpx.AsyncClient(transport=transport, base_url=base_url, timeout=timeout)


async def pieces(*chunks):
    for chunk in chunks:
        yield chunk


async def endless():
    while True:
        yield bytes(65536)


def always(reply):
    async def script(peer):
        while await peer.request():
            await peer.send(reply)

    return script


def replying(*chunks, then=None):
    """A script that reads one request, sends `chunks` apart, and closes."""

    async def script(peer):
        await peer.request()
        for chunk in chunks:
            await peer.send(chunk)
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        if then is not None:
            await then(peer)

    return script


async def silent(peer):
    await peer.hang()


async def deaf(peer):
    await asyncio.Event().wait()


async def reset(peer):
    linger = struct.pack("ii", 1, 0)
    sock = peer.writer.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    peer.writer.transport.abort()


def not_listening():
    """Extensions that hold off reading once the body starts, so a write fails first."""

    async def trace(name, details):
        if name == "connection.connect_tcp.complete":
            channels.append(details["return_value"]._channel)
        elif name.endswith(".send_request_body.started"):
            channels[0].pause()

    channels = []
    return {"trace": trace}


async def _relay(peer, port, first=b""):
    async def pump(source, sink):
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while data := await source.read(65536):
                sink.write(data)
                await sink.drain()

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(first)
        await asyncio.gather(pump(peer.reader, writer), pump(reader, peer.writer))


async def http_proxy(peer):
    """It reaches loopback only, whatever the host is called."""
    seen = await peer.head()
    if seen.method == "CONNECT":
        await peer.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await _relay(peer, int(seen.path.rpartition(":")[2]))
    else:
        await _relay(peer, httpx.URL(seen.path).port, seen.head)


async def socks_proxy(peer):
    """It reaches loopback only. Its `requests` hold the raw messages."""

    async def exchange(reply):
        peer.server.requests.append(message := await peer.reader.read(600))
        if not message:
            raise ConnectionResetError
        await peer.send(reply(message))
        return message

    if (await exchange(lambda offer: b"\x05" + offer[-1:])).endswith(b"\x02"):
        await exchange(lambda _: b"\x01\x00")
    command = await exchange(lambda _: b"\x05\x00\x00\x01" + bytes(6))
    await _relay(peer, int.from_bytes(command[-2:]))


class Stream:
    """The server's end of one HTTP/2 stream."""

    def __init__(self, link, event):
        self.link, self.id = link, event.stream_id
        self.headers = dict(event.headers)
        self.path = self.headers[":path"]
        self.received = asyncio.Queue()
        self.sent = 0
        self.reset = False

    async def body(self):
        body = bytearray()
        while event := await self.received.get():
            body += event.data
            self.link.do(
                "acknowledge_received_data", event.flow_controlled_length, self.id
            )
        return bytes(body)

    def head(self, status=200, headers=(), end=False):
        fields = [(":status", str(status)), *headers]
        self.link.do("send_headers", self.id, fields, end_stream=end)

    async def send(self, data, end=False):
        link, data = self.link, memoryview(data)
        while data:
            if room := min(16384, link.machine.local_flow_control_window(self.id)):
                link.do("send_data", self.id, bytes(data[:room]))
                self.sent += len(data[:room])
                data = data[room:]
            else:
                link.news.clear()
                await link.news.wait()
        if end:
            link.do("end_stream", self.id)

    async def answer(self, body=b"ok", status=200):
        self.head(status)
        await self.send(body, end=True)


class Link:
    """The server's end of one HTTP/2 connection."""

    def __init__(self, peer, settings):
        self.peer, self.number = peer, peer.server.accepted
        self.streams, self.news = {}, asyncio.Event()
        config = h2.config.H2Configuration(
            False, "utf-8", validate_outbound_headers=False
        )
        self.machine = h2.connection.H2Connection(config)
        self.machine.local_settings = Settings(False, settings)
        self.do("initiate_connection")

    def do(self, name, *args, **kwargs):
        result = getattr(self.machine, name)(*args, **kwargs)
        self.write(self.machine.data_to_send())
        return result

    def write(self, data):
        if data and not self.peer.writer.is_closing():
            self.peer.writer.write(data)

    def go_away(self, last):
        """Gracefully, which h2 cannot do."""
        self.write(GoAwayFrame(0, last_stream_id=last).serialize())


def http2(handle, settings=None):
    """A script that runs `handle(stream)` for each stream."""

    async def guarded(stream):
        with contextlib.suppress(h2.exceptions.StreamClosedError):
            await handle(stream)

    async def script(peer):
        link, tasks = Link(peer, settings), []
        try:
            while data := await peer.reader.read(2**18):
                for event in link.do("receive_data", data):
                    stream = link.streams.get(getattr(event, "stream_id", 0))
                    if isinstance(event, h2.events.RequestReceived):
                        stream = link.streams[event.stream_id] = Stream(link, event)
                        peer.server.requests.append(stream)
                        tasks.append(asyncio.create_task(guarded(stream)))
                    elif isinstance(event, h2.events.DataReceived):
                        stream.received.put_nowait(event)
                    elif isinstance(event, h2.events.StreamEnded):
                        stream.received.put_nowait(None)
                    elif isinstance(event, h2.events.StreamReset):
                        stream.reset = True
                link.news.set()
        finally:
            for task in tasks:
                if not task.cancel():
                    task.result()

    return script


@contextlib.asynccontextmanager
async def talking(script=always_ok, *, tls=None, **settings):
    """A client, and the server that it calls. `tls` takes the certificates."""
    protocols = ["h2"] if settings.get("http2") else []
    if tls is not None:
        settings.setdefault("verify", tls.client())
    async with serve(script, tls=tls and tls.server(*protocols)) as server:
        async with protected(server.url, **settings) as client:
            yield client, server


def talking_http2(handle, server_settings=None, **settings):
    return talking(http2(handle, server_settings), http1=False, http2=True, **settings)
