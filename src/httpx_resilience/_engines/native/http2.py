"""One HTTP/2 connection. A stream that is cut is reset, and harms no other."""

import math
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import httpx
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from ..._messages import raw_body
from ..interface import CALLER, CONNECTING, SENDING, Unanswered, Watch
from ..pool import Connection
from .channel import Channel
from .inbox import HIGH_WATER, Inbox
from .trace import Step, TracedSource, report_closed
from .writer import HeadEncoder, upload

_MOST_STREAMS = 128
# What a stream can buffer for a slow reader, and have in transit for a fast one.
_STREAM_WINDOW = 4 * 2**20
# So wide that slow readers on all other streams cannot stall one.
_CONNECTION_WINDOW = 2**31 - 1
_LAST_STREAM_ID = 2**31 - 3
# A server can ask for replies, such as to pings, and never read them.
_MOST_UNREAD_REPLIES = 256 * 1024
_CONFIG = h2.config.H2Configuration(validate_inbound_headers=False)


class _Machine(h2.connection.H2Connection):  # type: ignore[misc]
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[Any]]:
        # h2 would close at once, though the server goes on with the streams it took.
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class _Stream(Inbox):
    id = 0
    bodiless = False
    missing = 0  # Of the body's declared length.
    unacknowledged = 0
    uploading = False
    untaken = False


class Http2:
    def __init__(self, connection: Connection, channel: Channel) -> None:
        self._connection = connection
        self._channel = channel
        self._encoder = HeadEncoder()
        self._streams: dict[int, _Stream] = {}
        self._greeter: Watch | None = None
        self._reads = 0
        self._read_at = 0.0
        self._unread_replies = 0
        self._dropped = False
        self._machine = machine = _Machine(_CONFIG)
        machine.local_settings = Settings(
            client=True,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                SettingCodes.MAX_HEADER_LIST_SIZE: 65536,
            },
        )
        # Some servers balk at a setting that RFC 7540 does not list.
        del machine.local_settings[SettingCodes.ENABLE_CONNECT_PROTOCOL]
        machine.initiate_connection()
        machine.increment_flow_control_window(_CONNECTION_WINDOW - 65535)

    async def greet(self, watch: Watch) -> None:
        """Wait for the server's settings, which say how many streams it takes."""
        self._greeter = watch
        self._channel.lose_nothing()
        self._flush()
        self._channel.hand_to(self)
        while self._greeter is not None and not self._channel.closed:
            await watch.wait(CONNECTING)
        if self._channel.closed:
            watch.enter(CONNECTING)
            raise httpx.RemoteProtocolError("The server did not speak HTTP/2")

    def has_room(self, now: float) -> bool:
        most = min(_MOST_STREAMS, self._machine.remote_settings.max_concurrent_streams)
        return len(self._streams) < most and now < self._connection.retires

    async def exchange(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        reused = self._machine.highest_outbound_stream_id > 0
        stream = _Stream(watch, self)
        stream.bodiless = request.method == "HEAD"
        reads = self._reads
        try:
            length = self._open(request, stream)
            return await self._step_through(request, length, stream)
        except BaseException as error:
            stream.abort()
            if not isinstance(error, GeneratorExit):
                await report_closed(request, "http2", stream_id=stream.id)
            if not isinstance(error, httpx.TransportError):
                raise
            if stream.untaken:
                watch.unsent()
                raise Unanswered("The server did not take the stream") from None
            if reused and self._dropped and self._reads == reads and watch.may_resend():
                raise Unanswered from None
            raise

    def feed(self, data: memoryview) -> None:
        self._reads += 1
        self._read_at = self._connection.loop.time()
        try:
            for event in self._machine.receive_data(bytes(data)):
                self._handle(event)
        except (h2.exceptions.ProtocolError, ValueError) as error:
            cause = type(error).__name__
            self._fail_all(httpx.RemoteProtocolError, f"Bad HTTP/2 frame: {cause}")
        replies = self._flush()
        congested = self._channel.congested
        self._unread_replies = self._unread_replies + replies if congested else 0
        if self._unread_replies > _MOST_UNREAD_REPLIES:
            self._fail_all(httpx.RemoteProtocolError, "The server does not read")

    def writable(self) -> None:
        for stream in self._streams.values():
            if stream.uploading and self._room(stream):
                stream.watch.wake()

    def lose(self, error: BaseException | None) -> None:
        self._dropped = not self._connection.closed
        if error is None:
            self._fail_all(httpx.RemoteProtocolError, "Server disconnected")
        else:
            self._fail_all(httpx.ReadError, str(error))

    def drained(self, inbox: Inbox) -> None:
        assert isinstance(inbox, _Stream)
        self._acknowledge(inbox)
        self._flush()

    def abandon(self, inbox: Inbox) -> None:
        assert isinstance(inbox, _Stream)
        connection, watch = self._connection, inbox.watch
        midway = (watch.since + connection.loop.time()) / 2
        if inbox.id and watch.phase is not CALLER and self._read_at <= midway:
            # The socket fell silent while the stream waited, so it may be dead.
            connection.retires = -math.inf
        self._remove(inbox)

    def _open(self, request: httpx.Request, stream: _Stream) -> int | None:
        """Start a stream. Returns its body's length, or `None` if it has no body."""
        machine, url = self._machine, request.url
        # h2 would let CR, LF and NUL through.
        _, length, _ = self._encoder.encode(request)
        scheme = b"https" if stream.watch.origin.secure else b"http"
        fields = [(b":method", request.method.encode()), (b":authority", b"")]
        fields += [(b":scheme", scheme), (b":path", url.raw_path)]
        for _, name, value in request.headers._list:
            if name == b"host":
                fields[1] = (b":authority", value)
            elif name != b"transfer-encoding":
                fields.append((name, value))
        has_body = length != 0 or raw_body(request) != b""
        stream_id = machine.get_next_available_stream_id()
        if stream_id >= _LAST_STREAM_ID:
            self._connection.retires = -math.inf
        try:
            machine.send_headers(stream_id, fields, end_stream=not has_body)
        except h2.exceptions.TooManyStreamsError:
            self._connection.retires = -math.inf
            raise Unanswered("The server takes no streams") from None
        except h2.exceptions.ProtocolError as error:
            # The table of compressed headers may be out of step with the server's.
            self._connection.retires = -math.inf
            cause = type(error).__name__
            raise httpx.LocalProtocolError(f"Not allowed in HTTP/2: {cause}") from None
        stream.id, stream.uploading = stream_id, has_body
        self._streams[stream_id] = stream
        self._connection.pool.shared[self._connection] = None
        stream.watch.sending()
        return length if has_body else None

    async def _step_through(
        self, request: httpx.Request, length: int | None, stream: _Stream
    ) -> httpx.Response:
        watch, details = stream.watch, {"request": request, "stream_id": stream.id}

        def wanted() -> bool:
            return stream.status < 300 and stream.id in self._streams

        async def write(piece: memoryview) -> bool:
            while piece and wanted():
                if room := self._room(stream):
                    self._machine.send_data(stream.id, bytes(piece[:room]))
                    piece = piece[room:]
                    self._flush()
                else:
                    await watch.wait(SENDING)
            return not piece

        async with Step(request, "http2.send_request_headers", **details):
            self._flush()
        async with Step(request, "http2.send_request_body", **details):
            if length is not None:
                complete = await upload(request, length, watch, write)
                if complete and stream.id in self._streams:
                    self._machine.end_stream(stream.id)
                    self._flush()
                stream.uploading = False
                if stream.whole:
                    self._remove(stream)
        watch.sent()
        async with Step(request, "http2.receive_response_headers", **details) as step:
            response = await stream.head()
            if request.extensions.get("trace"):
                traced = TracedSource(stream, request, "http2", stream_id=stream.id)
                response.stream = traced
                step.result = (stream.status, response.headers.raw)
        return response

    def _handle(self, event: Any) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, h2.events.ConnectionTerminated):
            self._go_away(event.last_stream_id)
        elif isinstance(event, h2.events.RemoteSettingsChanged):
            if self._greeter is not None:
                self._greeter.wake()
                self._greeter = None
            self.writable()
        elif isinstance(event, h2.events.WindowUpdated):
            self.writable()
        elif stream is not None:
            self._handle_on_stream(event, stream)
            stream.watch.wake()

    def _handle_on_stream(self, event: Any, stream: _Stream) -> None:
        if isinstance(event, h2.events.DataReceived):
            if event.data:
                stream.chunks.append(event.data)
                stream.size += len(event.data)
                stream.missing -= len(event.data)
            stream.unacknowledged += event.flow_controlled_length
            if stream.size <= HIGH_WATER:
                self._acknowledge(stream)
        elif isinstance(event, h2.events.ResponseReceived):
            named = dict(event.headers)
            status = int(named.get(b":status", b""))
            if not (stream.bodiless or status in (204, 304)):
                stream.missing = int(named.get(b"content-length", 0))
            fields = [(k, k.lower(), v) for k, v in event.headers if k[:1] != b":"]
            extensions = {
                "http_version": b"HTTP/2",
                "stream_id": stream.id,
                "network_stream": self._channel.stream,
            }
            stream.begin(status, fields, extensions)
        elif isinstance(event, h2.events.StreamEnded):
            # h2 checks the length only if it is a DATA frame that ends the stream.
            if stream.missing > 0 or not stream.status:
                message = "The server ended the stream before the response's end"
                return self._fail(stream, httpx.RemoteProtocolError, message)
            stream.whole = True
            if not stream.uploading:
                self._remove(stream)
        elif isinstance(event, h2.events.StreamReset):
            stream.untaken = event.error_code == ErrorCodes.REFUSED_STREAM
            message = f"The server reset the stream: {event.error_code!r}"
            self._fail(stream, httpx.RemoteProtocolError, message)

    def _go_away(self, last_taken: int) -> None:
        self._connection.retires = -math.inf
        for stream in [s for s in self._streams.values() if s.id > last_taken]:
            stream.untaken = True
            self._fail(stream, httpx.RemoteProtocolError, "The server went away")
        if not self._streams:
            self._connection.close()

    def _room(self, stream: _Stream) -> int:
        """How much of a body may be sent now."""
        if self._channel.congested:
            return 0
        try:
            window: int = self._machine.local_flow_control_window(stream.id)
        except h2.exceptions.StreamClosedError:
            return 0  # The event that says so is about to be handled.
        frame: int = self._machine.max_outbound_frame_size
        return max(0, min(window, frame))

    def _acknowledge(self, stream: _Stream) -> None:
        if stream.unacknowledged:
            self._machine.acknowledge_received_data(stream.unacknowledged, stream.id)
            stream.unacknowledged = 0

    def _remove(self, stream: _Stream) -> None:
        stream.sender = None
        connection = self._connection
        if self._streams.pop(stream.id, None) is not None and not connection.closed:
            state = self._machine.streams.get(stream.id)
            if state is not None and not state.closed:
                self._machine.reset_stream(stream.id, ErrorCodes.CANCEL)
            self._acknowledge(stream)
            self._flush()
        if not self._streams and connection not in connection.dock.idle:
            connection.pool.shared.pop(connection, None)
            connection.release()

    def _fail(
        self, stream: _Stream, kind: type[httpx.TransportError], message: str
    ) -> None:
        if not stream.whole:
            stream.fail(kind, message)
        stream.watch.wake()
        self._remove(stream)

    def _fail_all(self, kind: type[httpx.TransportError], message: str) -> None:
        streams = list(self._streams.values())
        self._streams.clear()
        self._connection.close()
        for stream in streams:
            self._fail(stream, kind, message)
        if self._greeter is not None:
            self._greeter.wake()

    def _flush(self) -> int:
        if data := self._machine.data_to_send():
            self._channel.write(data)
        return len(data)
