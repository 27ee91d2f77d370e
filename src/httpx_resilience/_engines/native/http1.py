"""One HTTP/1.1 connection, carrying one request at a time."""

import httpx

from ..interface import SENDING, SMALL_BODY, Source, Stale, Unanswered, Watch
from ..pool import Connection
from .batch import CROWD, Batch
from .channel import Channel
from .chunks import Malformed
from .inbox import HIGH_WATER, Inbox
from .reader import Reader
from .trace import Step, TracedSource, report_closed
from .writer import CHUNKED, HeadEncoder, Headers, upload


class Http1:
    def __init__(
        self,
        connection: Connection,
        channel: Channel,
        forward: Headers | None,
        batch: Batch,
    ) -> None:
        connection.checks_itself = True
        self._connection = connection
        self._channel = channel
        self._batch = batch
        self._encoder = HeadEncoder(forward)
        self._reader = Reader(channel.stream)
        self._inbox: Inbox | None = None
        self._used = False
        self._heard = False  # Any byte of the present response.
        self._dropped = False  # By the peer, before any such byte.
        self._uploading = False
        self._closes = False

    async def exchange(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        reused, inbox = self._used, Inbox(watch, self)
        try:
            head, length, self._closes = self._encoder.encode(request)
            body = request.stream
            if (
                type(body) is httpx.ByteStream
                and len(body._stream) == length <= SMALL_BODY
                and "trace" not in request.extensions
            ):
                data, dock = head + body._stream, self._connection.dock
                if reused and len(dock.members) - len(dock.idle) > CROWD:
                    self._batch.add(self._send_whole, request, data, inbox)
                else:
                    self._send_whole(request, data, inbox)
                response = await inbox.head()
            elif self._begin(request, inbox):
                response = await self._step_through(request, head, length, inbox)
            else:
                raise Stale
        except BaseException as error:
            lost = reused and self._dropped and isinstance(error, httpx.TransportError)
            inbox.abort()
            if not isinstance(error, (GeneratorExit, Stale)):
                await report_closed(request, "http11")
            if lost and watch.may_resend():
                raise Unanswered from None
            raise
        # A server may time an idle connection out with a 408, just as it is reused.
        if inbox.status == 408 and reused and watch.may_resend():
            inbox.abort()
            raise Unanswered
        if inbox.upgraded:
            response.stream = _Upgraded(self._connection)
        return response

    def feed(self, data: memoryview) -> None:
        inbox = self._inbox
        if inbox is None or inbox.whole:
            self._connection.close()  # Bytes that nobody asked for.
            return
        self._heard = True
        try:
            self._reader.feed(data, inbox)
        except Malformed as error:
            self._fail(httpx.RemoteProtocolError, str(error))
            return
        if inbox.whole:
            if not self._uploading:
                self._finish(inbox)
        elif self._reader.upgrade is not None:
            inbox.upgraded = True
            self._channel.receiver = stream = self._channel.stream
            if self._reader.upgrade:
                stream.feed(memoryview(self._reader.upgrade))
            self._reader.close()
        elif inbox.size > HIGH_WATER:
            self._channel.pause()
        inbox.watch.wake()

    def writable(self) -> None:
        if self._uploading and self._inbox is not None:
            self._inbox.watch.wake()

    def lose(self, error: BaseException | None) -> None:
        inbox = self._inbox
        self._dropped |= not self._heard and not self._connection.closed
        if inbox is None or inbox.whole:
            pass
        elif self._uploading and not inbox.status:
            self._fail(httpx.WriteError, str(error or "The server stopped reading"))
        elif error is not None:
            self._fail(httpx.ReadError, str(error))
        else:
            try:
                self._reader.end(inbox)
            except Malformed as cut:
                self._fail(httpx.RemoteProtocolError, str(cut))
        if inbox is not None:
            inbox.sender = None
            inbox.watch.wake()
        self.abandon(inbox)

    def drained(self, inbox: Inbox) -> None:
        self._channel.resume()

    def abandon(self, inbox: Inbox | None) -> None:
        self._inbox = None
        self._reader.close()
        self._connection.close()

    def _begin(self, request: httpx.Request, inbox: Inbox) -> bool:
        """What arrives from now on answers `request`. False if anything came first."""
        if self._used and not self._channel.quiet():
            return False
        self._used, self._heard, self._inbox = True, False, inbox
        self._reader.expect(request)
        return True

    def _send_whole(self, request: httpx.Request, data: bytes, inbox: Inbox) -> None:
        if self._begin(request, inbox):
            self._start(data, inbox.watch)
            inbox.watch.sent()
        else:
            inbox.fail(Stale, "")
            self.abandon(inbox)

    def _start(self, data: bytes, watch: Watch) -> None:
        watch.sending()
        self._channel.write(data)
        if self._channel.receiver is not self:
            self._channel.hand_to(self)

    async def _step_through(
        self, request: httpx.Request, head: bytes, length: int, inbox: Inbox
    ) -> httpx.Response:
        channel, watch = self._channel, inbox.watch

        def wanted() -> bool:
            # An early success leaves the server still reading. Anything else stops us.
            return inbox.status < 300 and not (channel.closed or inbox.upgraded)

        async def write(piece: memoryview) -> bool:
            if not wanted():
                return False
            chunked = length == CHUNKED
            channel.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
            while channel.congested and wanted():
                await watch.wait(SENDING)
            return True

        self._uploading = True
        channel.lose_nothing()
        async with Step(request, "http11.send_request_headers", request=request):
            self._start(head, watch)
        async with Step(request, "http11.send_request_body", request=request):
            if not await upload(request, length, watch, write):
                self._closes = True
            elif length == CHUNKED:
                await write(memoryview(b""))  # The last chunk.
        self._uploading = False
        watch.sent()
        if inbox.whole and self._inbox is inbox:
            self._finish(inbox)
        async with Step(
            request, "http11.receive_response_headers", request=request
        ) as step:
            response = await inbox.head()
            if request.extensions.get("trace"):
                response.stream = TracedSource(inbox, request, "http11")
                version = response.extensions["http_version"]
                reason = response.extensions["reason_phrase"]
                step.result = (version, inbox.status, reason, response.headers.raw)
        return response

    def _finish(self, inbox: Inbox) -> None:
        self._inbox = inbox.sender = None
        self._reader.forget()
        if self._reader.reusable and not self._closes and inbox.status != 408:
            self._channel.resume()
            self._connection.release()
        else:
            self._connection.close()

    def _fail(self, kind: type[httpx.TransportError], message: str) -> None:
        assert self._inbox is not None
        self._inbox.fail(kind, message)
        self.abandon(self._inbox)


class _Upgraded(Source):
    """The empty body of a 101 or a CONNECT. The connection lasts until it is closed."""

    upgraded = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def read(self) -> bytes:
        self.abort()
        return b""

    def abort(self) -> None:
        self._connection.close()
