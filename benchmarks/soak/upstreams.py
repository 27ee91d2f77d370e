"""The upstreams. They run as a script, so that their costs are not the client's."""

import asyncio
import contextlib
import json
import random
import socket
import ssl
import struct
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

import httptools
import uvloop

FAULTS = ("reset", "hang", "drip", "restart", "garbage")
KINDS = ("healthy",) * 5 + FAULTS * 3

# By count and not by chance, so that even a short run meets every fault.
_FAULT_EVERY = 25
_OUTAGE_EVERY = 1000
_OUTAGE = 2.0
_RESTART_EVERY = 400
_DOWNTIME = 0.3


def body_for(number, size):
    """Bytes that belong to one request and to no other."""
    word = b"%d," % number
    return (word * (size // len(word) + 1))[:size]


@dataclass
class Site:
    urls: list[str]
    counts: Counter = field(default_factory=Counter)  # Filled in when it has stopped.


@contextlib.contextmanager
def serving(certificate, seed):
    """Start an upstream for each of `KINDS`. They end when their input does."""
    command = [sys.executable, __file__, str(certificate), str(seed)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        site = Site(json.loads(process.stdout.readline()))
        yield site
        site.counts.update(json.loads(process.communicate()[0]))


class Upstream:
    def __init__(self, kind, tls, chance, counts):
        self.kind, self.tls, self.chance, self.counts = kind, tls, chance, counts
        self.peers = set()
        self.writes = set()
        self._seen = 0
        self._outage_ends = 0
        # It never listens. It keeps the port from other programs during a restart.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._holder.bind(("127.0.0.1", 0))
        self._port = self._holder.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._port}"

    async def listen(self, after=0):
        await asyncio.sleep(after)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Peer(self), "127.0.0.1", self._port, ssl=self.tls, reuse_port=True
        )

    def misbehaves(self):
        self._seen += 1
        if self.kind in ("healthy", "restart"):
            return self.kind == "restart" and self._seen % _RESTART_EVERY == 3
        now = asyncio.get_running_loop().time()
        if self._seen % _OUTAGE_EVERY == 0:
            self._outage_ends = now + _OUTAGE
        return now < self._outage_ends or self._seen % _FAULT_EVERY == 3

    def restart(self):
        self._listener.close()
        for peer in list(self.peers):
            peer.transport.abort()
        self._restarting = asyncio.create_task(self.listen(after=_DOWNTIME))


class Peer(asyncio.Protocol):
    """Answers a GET of /size with `body_for`, and a POST with its own body."""

    def __init__(self, upstream):
        self._upstream = upstream
        self._chance = upstream.chance
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport):
        self.transport = transport
        self._upstream.peers.add(self)

    def connection_lost(self, error):
        self._upstream.peers.discard(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, piece):
        self._path += piece

    def on_header(self, name, value):
        if name == b"x-number":
            self._number = int(value)

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        upstream, counts = self._upstream, self._upstream.counts
        number, size = self._number, int(self._path[1:])
        body, self._path, self._body = self._body, b"", b""
        counts["requests"] += 1
        if self._parser.get_method() == b"POST":
            counts["doubled"] += number in upstream.writes
            upstream.writes.add(number)
        else:
            body = body_for(number, size)
        if upstream.misbehaves():
            counts[upstream.kind] += 1
            getattr(self, f"_{upstream.kind}")(_answer(number, body))
        else:
            self._send(_answer(number, body))

    def _send(self, data):
        if not self.transport.is_closing():
            self.transport.write(data)

    def _send_part(self, answer):
        self._send(answer[: self._chance.choice((0, 20, len(answer) - 1))])

    def _reset(self, answer):
        if not self.transport.is_closing():
            self._send_part(answer)
            sock = self.transport.get_extra_info("socket")
            with contextlib.suppress(OSError):  # The client may have left already.
                linger = struct.pack("ii", 1, 0)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.transport.abort()

    def _hang(self, answer):
        self._send_part(answer)

    def _drip(self, answer, step=None):
        # Some end in time, some just as the deadline does, and some never would.
        step = step or max(1, len(answer) // self._chance.choice((5, 22, 1000)))
        self._send(answer[:step])
        if answer[step:] and not self.transport.is_closing():
            asyncio.get_running_loop().call_later(0.02, self._drip, answer[step:], step)

    def _restart(self, answer):
        self._upstream.restart()

    def _garbage(self, answer):
        ok = b"HTTP/1.1 200 OK\r\n"
        garbage = self._chance.choice(
            (
                self._chance.randbytes(200),
                answer[:-1],
                ok + b"Content-Length: many\r\n\r\n",
                ok + b"Transfer-Encoding: chunked\r\n\r\n2\r\nno\r\nzz\r\n",
                ok + b"X-Long: " + b"x" * 200_000,
                None,
            )
        )
        if garbage is not None:
            self._send(garbage)
            self.transport.close()
        elif len(answer) < 2000:  # Small, so that both come in one piece.
            self._send(answer + _answer(0, b"for whoever asks next"))
        else:
            self._send(answer)


def _answer(number, body):
    head = b"HTTP/1.1 200 OK\r\nX-Number: %d\r\n" % number
    if number % 5:
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunks = (b"%x\r\n%b\r\n" % (len(c), c) for c in (body[:7], body[7:], b""))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(chunks)


async def _main(certificate, seed):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)
    chance, counts = random.Random(seed), Counter()
    upstreams = [
        Upstream(kind, None if index % 4 else tls, chance, counts)
        for index, kind in enumerate(KINDS)
    ]
    for upstream in upstreams:
        await upstream.listen()
    print(json.dumps([upstream.url for upstream in upstreams]), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(_main(*sys.argv[1:]))
