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
from ..._messages import header
from .inbox import Fields, Inbox

# httpcore checks its 100 KiB between reads of 64 KiB, so it can accept this much.
_MAX_HEAD = 164 * 1024

_TEXT = rb"[\t -~\x80-\xff]*+"
_FIELDS = rb"(?:(?!(?i:transfer-encoding):)%b++:%b\r\n)*+" % (TOKEN.encode(), _TEXT)
_match_plain = re.compile(
    rb"(HTTP/1\.[01]) ([2-9]\d\d)(?: (%b))?\r\n"
    rb"%b(?:((?i:transfer-encoding)): ?chunked\r\n%b)?\r\n" % (_TEXT, _FIELDS, _FIELDS)
).match
_match_interim = re.compile(
    rb"HTTP/1\.[01] 1(?!01)\d\d(?: %b)?\r\n%b\r\n" % (_TEXT, _FIELDS)
).match
_find_blank_line = re.compile(rb"\n\r?\n").search


class Malformed(Exception):
    """The bytes are not a response. The message quotes none of them."""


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
        self._headed = self._complete = False
        self._framing = 0

    def forget(self) -> None:
        self._request = None

    def close(self) -> None:
        """Break the cycle with the parser, and let go of what is buffered."""
        self._parser = self._h11 = self._request = None
        self._pending.clear()
        self._body.clear()

    def feed(self, data: memoryview, inbox: Inbox) -> None:
        if self._h11 is not None:
            self._read_slowly(bytes(data), inbox)
        elif inbox.status:
            self._read_body(data, inbox)
        elif not self._pending and (head := _match_plain(data, 0, _MAX_HEAD)):
            self._read_head(head, data, inbox)
        else:
            self._gather(data, inbox)

    def end(self, inbox: Inbox) -> None:
        """The peer closed in good order, which ends only a body that has no length."""
        if not inbox.status:
            raise Malformed("Server disconnected without sending a response.")
        if self._h11 is not None:
            self._read_slowly(b"", inbox)
        elif self._chunked or any(f[1] == b"content-length" for f in self._head_fields):
            raise Malformed("The server closed the connection before the body's end")
        else:
            inbox.whole = True

    # httptools calls these, and `on_body`.

    def on_message_begin(self) -> None:
        if self._complete:
            raise Malformed  # Bytes that nobody asked for.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._headed:  # Otherwise it is a trailer.
            self._fields.append((name, name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self._headed = True
        self.reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = True

    def _gather(self, data: memoryview, inbox: Inbox) -> None:
        pending = self._pending
        searched = max(0, len(pending) - 2)
        pending += data
        while b"HTTP/1.".startswith(pending[:7]):
            if not _find_blank_line(pending, searched, _MAX_HEAD):
                if len(pending) >= _MAX_HEAD:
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
        version, code, reason, self._chunked = head.groups(b"")
        status, method = int(code), self._request.method
        if method == "CONNECT":
            return self._start_h11(data, inbox)
        bodiless = method == "HEAD" or status == 204 or status == 304
        fault = False
        try:
            self._parser.feed_data(data[: head.end()] if bodiless else data)
        except httptools.HttpParserError:
            if not self._headed:
                return self._start_h11(data, inbox)
            fault = True
        if bodiless:
            # The parser does not know the request, and may be waiting for a body.
            self._parser = httptools.HttpResponseParser(self)
            self._complete = True
            fault = fault or len(data) > head.end()
        if version != b"HTTP/1.1":
            self.reusable = False
        self._head_fields = self._fields if self._complete else self._fields[:]
        self._begin(inbox, status, self._fields, version, reason)
        self._deliver(inbox, fault)

    def _read_body(self, data: memoryview, inbox: Inbox) -> None:
        fault = False
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            fault = True
        self._framing = 0 if self._body else self._framing + len(data)
        if self._framing > _MAX_HEAD:
            raise Malformed("The response's chunk header or trailers are too long")
        self._deliver(inbox, fault)

    def _deliver(self, inbox: Inbox, fault: bool) -> None:
        body = self._body
        inbox.chunks += body
        inbox.size += sum(map(len, body))
        body.clear()
        inbox.whole = self._complete
        if fault:
            self.reusable = False
            if not self._complete:
                raise Malformed("The response's body is not framed as it should be")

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
        self._h11 = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD)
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
                # h11 goes on to quote the bytes, which may hold a header's value.
                cause = re.split(r":? (?:bytearray\(|b['\"])", str(error))[0]
                raise Malformed(cause) from None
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
