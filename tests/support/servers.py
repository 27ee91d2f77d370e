"""Scripted servers on real loopback sockets, in the test's own event loop."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass, field


def answer(body=b"ok", status=200, headers=()):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


@dataclass
class Seen:
    """A request as it came off the wire."""

    head: bytes
    body: bytes = b""

    @property
    def method(self):
        return self.head.split()[0].decode()

    @property
    def path(self):
        return self.head.split()[1].decode()

    @property
    def headers(self):
        lines = self.head.decode("latin-1").split("\r\n")[1:-2]
        return {k.lower(): v.strip() for k, _, v in (x.partition(":") for x in lines)}


class Peer:
    """The server's end of one connection."""

    def __init__(self, server, reader, writer):
        self.server, self.reader, self.writer = server, reader, writer

    async def head(self):
        seen = Seen(await self.reader.readuntil(b"\r\n\r\n"))
        self.server.requests.append(seen)
        return seen

    async def request(self):
        seen = await self.head()
        if "transfer-encoding" not in seen.headers:
            length = int(seen.headers.get("content-length", 0))
            seen.body = await self.reader.readexactly(length)
            return seen
        while size := int(await self.reader.readuntil(b"\r\n"), 16):
            seen.body += (await self.reader.readexactly(size + 2))[:-2]
        await self.reader.readexactly(2)
        return seen

    async def send(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def hang(self):
        """Say nothing until the client closes."""
        while await self.reader.read(65536):
            pass


@dataclass
class Server:
    url: str = ""
    port: int = 0
    accepted: int = 0
    open: int = 0
    requests: list = field(default_factory=list)


async def always_ok(peer):
    while True:
        await peer.request()
        await peer.send(answer())


@contextlib.asynccontextmanager
async def serve(script=always_ok, *, host="127.0.0.1", port=0, tls=None, uds=None):
    """Run `script(peer)` for each connection, which is closed when it returns."""
    server, tasks, bugs = Server(), {}, []

    async def run(reader, writer):
        server.accepted += 1
        server.open += 1
        tasks[asyncio.current_task()] = writer
        try:
            await script(Peer(server, reader, writer))
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        except Exception as bug:
            bugs.append(bug)
        finally:
            server.open -= 1
            writer.close()

    if uds:
        listener = await asyncio.start_unix_server(run, uds, ssl=tls)
    else:
        listener = await asyncio.start_server(run, host, port, ssl=tls, backlog=2048)
        server.port = listener.sockets[0].getsockname()[1]
        name = f"[{host}]" if ":" in host else host
        server.url = f"{'https' if tls else 'http'}://{name}:{server.port}"
    try:
        yield server
    finally:
        # Connections that are on their way in get the turns they need to arrive.
        for _ in range(5):
            await asyncio.sleep(0)
        listener.close()
        for task, writer in tasks.items():
            writer.transport.abort()
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0)
    if bugs:
        raise bugs[0]


@contextlib.contextmanager
def black_hole(host="127.0.0.1", port=0):
    """A port where connecting hangs, because its backlog is full."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((host, port), backlog=0))
        for _ in range(2):
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


def free_port():
    """A port on which nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]
