"""An upstream that notes every visit, as a transport or behind a Unix socket.

The kernel hands bytes over a Unix socket at once, so virtual time holds there too.
"""

import asyncio
import dataclasses
import math
from dataclasses import dataclass

import httptools
import httpx

from tests.support.clients import now

_LARGE = 2**20 + 1  # Too much to read ahead.
_RESET = object()


def body_of(call, shape):
    return (b"<call %d>" % call.number).ljust(_LARGE if shape == "large" else 0)


@dataclass
class Visit:
    call: object
    host: str
    fault: str | None
    began: float
    time_left: float | None
    resent: bool  # By the engine, within the attempt, as its connection was lost.
    answered: float = math.inf
    ended: float = math.inf


class Upstream(httpx.AsyncBaseTransport):
    def __init__(self, calls):
        self.visits = []
        self.moods = {}
        self.peers = set()
        self._calls = calls

    def receive(self, headers):
        """The visit, the response's head, and the steps: pauses, pieces and resets."""
        call, host = self._calls[int(headers["x-call"])], headers["host"]
        replies = call.order.replies
        reply = replies[len(call.visits) % len(replies)]
        reply = dataclasses.replace(reply, fault=self.moods.get(host) or reply.fault)
        left = int(headers["x-left"]) / 1000 if "x-left" in headers else None
        visit = Visit(call, host, reply.fault, now(), left, resent=False)
        call.visits.append(visit)
        self.visits.append(visit)

        body = body_of(call, reply.shape)
        status = int(reply.fault) if reply.fault in ("503", "429") else 200
        head = {"x-call": str(call.number), "x-shape": reply.shape}
        if reply.shape == "events":
            head["content-type"] = "text/event-stream"
        elif reply.shape != "chunked":
            head["content-length"] = str(len(body))
        pause = {"stall": math.inf, "drip": 0.7}.get(reply.fault, 0.1)
        steps = [(status, head), body[:3], pause, body[3:6], pause, body[6:]]
        if reply.fault in ("hang", "reset"):
            steps = [math.inf if reply.fault == "hang" else _RESET]
        elif reply.fault == "cut":
            steps[3:] = [_RESET]
        elif reply.shape == "whole" and reply.fault not in ("stall", "drip"):
            steps[1:] = [body]
        return visit, [reply.after, *steps]

    async def handle_async_request(self, request):
        visit, steps = self.receive(request.headers)
        body = _Body(visit, steps, request.extensions["timeout"]["read"])
        try:
            status, headers = await anext(body)
        except BaseException:
            await body.aclose()
            raise
        visit.answered = now()
        return httpx.Response(status, headers=headers, stream=body)

    async def listen(self, path):
        loop = asyncio.get_running_loop()
        return await loop.create_unix_server(lambda: _Peer(self), path, backlog=1000)


class _Body(httpx.AsyncByteStream):
    def __init__(self, visit, steps, timeout):
        self._visit, self._steps, self._timeout = visit, steps, timeout

    def __aiter__(self):
        return self

    async def __anext__(self):
        while self._steps:
            step = self._steps.pop(0)
            if step is _RESET:
                raise httpx.ReadError("reset")
            if not isinstance(step, (int, float)):
                return step
            await asyncio.sleep(min(step, self._timeout))
            if step > self._timeout:
                raise httpx.ReadTimeout("timed out")
        raise StopAsyncIteration

    async def aclose(self):
        self._visit.ended = min(self._visit.ended, now())


class _Peer(asyncio.Protocol):
    def __init__(self, upstream):
        self._upstream = upstream
        self._parser = httptools.HttpRequestParser(self)
        self._headers = {}
        self._visit = self._timer = None
        self._used = False

    def connection_made(self, transport):
        self._transport = transport
        self._upstream.peers.add(self)

    def connection_lost(self, error):
        self._upstream.peers.discard(self)
        self._end()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_header(self, name, value):
        self._headers[name.decode().lower()] = value.decode()

    def on_message_complete(self):
        assert self._visit is None, "a request came on a busy connection"
        self._visit, self._steps = self._upstream.receive(self._headers)
        self._visit.resent, self._visit.call.lost = self._visit.call.lost, False
        self._headers = {}
        self._go_on()

    def _go_on(self):
        while self._steps and not self._transport.is_closing():
            step = self._steps.pop(0)
            if step is _RESET:
                if self._used and self._visit.answered == math.inf:
                    self._visit.call.lost = True
                self._transport.abort()
            elif isinstance(step, tuple):
                self._send_head(*step)
            elif isinstance(step, bytes):
                chunk = b"%x\r\n%b\r\n" % (len(step), step)
                end = b"" if self._steps else b"0\r\n\r\n"
                self._transport.write(chunk + end if self._chunked else step)
            elif step:
                if step < math.inf:
                    loop = asyncio.get_running_loop()
                    self._timer = loop.call_later(step, self._go_on)
                return
        self._end()

    def _send_head(self, status, headers):
        self._visit.answered = now()
        self._chunked = "content-length" not in headers
        if self._chunked:
            headers["transfer-encoding"] = "chunked"
        lines = [f"HTTP/1.1 {status} X", *map(": ".join, headers.items()), "", ""]
        self._transport.write("\r\n".join(lines).encode())

    def _end(self):
        if self._timer is not None:
            self._timer.cancel()
        if self._visit is not None:
            self._visit.ended = now()
        self._visit, self._used = None, True
