"""Reading HTTP/1.1 responses into an inbox.

httptools is fast, and h11 decides what httpx accepts. So httptools reads only heads of
the plain shape on which the two agree, and h11 reads every other response.
"""

import re
from typing import Any

import h11
import httptools
import httpx

from ..._checks import TOKEN
from ..._errors import redact
from ..._messages import header
from ..._response import Fields
from .chunks import MAX_HEAD, Chunks, Malformed, find_blank_line, is_one_chunk
from .inbox import Inbox

_TEXT = rb"[\t -~\x80-\xff]*+"
_FIELDS = rb"(?:(?!(?i:transfer-encoding):)%b++:%b\r\n)*+" % (TOKEN.encode(), _TEXT)
_match_plain = re.compile(
    rb"(HTTP/1\.[01]) ([2-9]\d\d)(?: (%b))?\r\n"
    rb"%b(?:((?i:transfer-encoding)): ?chunked\r\n%b)?\r\n" % (_TEXT, _FIELDS, _FIELDS)
).match
_match_interim = re.compile(
    rb"HTTP/1\.[01] 1(?!01)\d\d(?: %b)?\r\n%b\r\n" % (_TEXT, _FIELDS)
).match


class Reader:
    def __init__(self, network_stream: object) -> None:
        self.reusable = False
        self.upgrade: bytes | None = None  # What followed a change of protocol.
        self._network_stream = network_stream
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._pending = bytearray()
        self._h11: h11.Connection | None = None

    def expect(self, request: httpx.Request) -> None:
        self._request: httpx.Request | None = request
        self._fields: Fields = []
        self._complete = False
        self._chunks: Chunks | None = None

    def forget(self) -> None:
        self._request = None

    def close(self) -> None:
        """Break the cycle with the parser, and let go of what is buffered."""
        self._parser = self._h11 = self._request = self._chunks = None
        self._pending.clear()
        self._body.clear()

    def feed(self, data: memoryview, inbox: Inbox) -> None:
        if self._h11 is not None:
            self._read_slowly(bytes(data), inbox)
        elif inbox.status:
            self._read_body(data, inbox)
        elif not self._pending and (head := _match_plain(data, 0, MAX_HEAD)):
            self._read_head(head, data, inbox)
        else:
            self._gather(data, inbox)

    def end(self, inbox: Inbox) -> None:
        """The peer closed in good order, which ends only a body that has no length."""
        if not inbox.status:
            raise Malformed("Server disconnected without sending a response.")
        if self._h11 is not None:
            self._read_slowly(b"", inbox)
        elif self._chunks or self._sized:
            raise Malformed("The server closed the connection before the body's end")
        else:
            inbox.whole = True

    # httptools calls these, and `on_body`.

    def on_message_begin(self) -> None:
        if self._complete:
            raise Malformed  # Bytes that nobody asked for.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = True

    def _gather(self, data: memoryview, inbox: Inbox) -> None:
        pending = self._pending
        searched = max(0, len(pending) - 2)
        pending += data
        while b"HTTP/1.".startswith(pending[:7]):
            if not find_blank_line(pending, searched, MAX_HEAD):
                if len(pending) >= MAX_HEAD:
                    raise Malformed("The response's head is too long")
                return
            interim = _match_interim(pending)
            if interim is None:
                break
            del pending[: interim.end()]
            searched = 0
        whole = memoryview(bytes(pending))
        pending.clear()
        if head := _match_plain(whole):
            self._read_head(head, whole, inbox)
        else:
            self._start_h11(whole, inbox)

    def _read_head(self, head: re.Match[bytes], data: memoryview, inbox: Inbox) -> None:
        assert self._request is not None
        version, code, reason, coding = head.groups(b"")
        status, method = int(code), self._request.method
        if method == "CONNECT":
            return self._start_h11(data, inbox)
        bodiless = method == "HEAD" or status == 204 or status == 304
        chunked = bool(coding) and not is_one_chunk(data, head.end())
        surplus = False
        try:
            self._parser.feed_data(data[: head.end()] if bodiless or chunked else data)
        except httptools.HttpParserError:
            if not self._complete:  # It refused the head.
                return self._start_h11(data, inbox)
            surplus = True
        if bodiless or chunked:
            # The parser may be waiting for a body that it will not get.
            self._parser = httptools.HttpResponseParser(self)
        if bodiless:
            self._complete = True
            surplus = surplus or len(data) > head.end()
        if version != b"HTTP/1.1":
            self.reusable = False
        self._begin(inbox, status, self._fields, version, reason)
        if chunked and not bodiless:
            self._chunks = Chunks()
            return self._read_body(data[head.end() :], inbox)
        if not self._complete:
            self._sized = any(field[1] == b"content-length" for field in self._fields)
        self._deliver(inbox, surplus)

    def _read_body(self, data: memoryview, inbox: Inbox) -> None:
        surplus = False
        try:
            if self._chunks is None:
                self._parser.feed_data(data)
            else:
                self._complete = self._chunks.feed(data, self._body)
                surplus = self._chunks.surplus
        except httptools.HttpParserError:
            surplus = True
        finally:
            self._deliver(inbox, surplus)  # What came before a bad chunk is good.

    def _deliver(self, inbox: Inbox, surplus: bool) -> None:
        body = self._body
        inbox.chunks += body
        inbox.size += sum(map(len, body))
        body.clear()
        inbox.whole = self._complete
        if surplus:
            self.reusable = False

    def _begin(
        self, inbox: Inbox, status: int, fields: Fields, version: bytes, reason: bytes
    ) -> None:
        extensions = {
            "http_version": version,
            "reason_phrase": reason,
            "network_stream": self._network_stream,
        }
        inbox.begin(status, fields, extensions)

    def _start_h11(self, data: memoryview, inbox: Inbox) -> None:
        request = self._request
        assert request is not None
        self.reusable = False
        self._h11 = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)
        # h11 needs to know just enough of the request to tell what may answer it.
        headers = [(b"host", b"-")]
        if header(request.headers, b"upgrade"):
            headers.append((b"upgrade", b"-"))
        self._h11.send(h11.Request(method=request.method, target="/", headers=headers))
        self._h11.send(h11.EndOfMessage())
        self._read_slowly(bytes(data), inbox)

    def _read_slowly(self, data: bytes, inbox: Inbox) -> None:
        parser = self._h11
        assert parser is not None
        parser.receive_data(data)
        while not inbox.whole:
            try:
                event = parser.next_event()
            except h11.ProtocolError as error:
                redact(error)
                raise Malformed(str(error)) from None
            except ValueError:  # From `int`, which refuses thousands of digits.
                raise Malformed("The response's Content-Length is too long") from None
            if isinstance(event, h11.Response | h11.InformationalResponse):
                if event.status_code >= 200 or event.status_code == 101:
                    fields = [(k, k.lower(), v) for k, v in event.headers.raw_items()]
                    version = b"HTTP/" + event.http_version
                    self._begin(inbox, event.status_code, fields, version, event.reason)
            elif isinstance(event, h11.Data):
                if event.data:
                    inbox.chunks.append(bytes(event.data))
                    inbox.size += len(event.data)
            elif isinstance(event, h11.EndOfMessage):
                inbox.whole = True
            else:
                if event is h11.PAUSED:
                    self.upgrade = parser.trailing_data[0]
                return
