"""Taking the framing off a chunked body.

httptools takes a length among the trailers for that of the next response. h11 is slow,
and cannot take over midway.
"""

import re

import h11

# httpcore checks its 100 KiB between reads of 64 KiB, so it can accept this much.
MAX_HEAD = 164 * 1024

find_blank_line = re.compile(rb"\n\r?\n").search
_match_size = re.compile(rb"([0-9A-Fa-f]{1,20})(?:;.*|[ \t]*)").fullmatch
_match_plain_size = re.compile(rb"([0-9A-Fa-f]{1,8})\r\n").match


def is_one_chunk(data: memoryview, start: int) -> bool:
    """Whether the whole body is here as one plain chunk, which httptools may read."""
    size = _match_plain_size(data, start)
    if size is None:
        return False
    return data[size.end() + int(size[1], 16) :] == b"\r\n0\r\n\r\n"


class Malformed(Exception):
    """The bytes are not a response. The message quotes none of them."""


class Chunks:
    __slots__ = ("surplus", "_pending", "_searched", "_left", "_gap", "_last")

    def __init__(self) -> None:
        self.surplus = False  # Bytes came after the body's end.
        self._pending = bytearray()
        self._searched = 0
        self._left = 0  # Of the present chunk.
        self._gap = False  # The line end after a chunk is due.
        self._last = False

    def feed(self, data: memoryview, body: list[bytes]) -> bool:
        """Add the content of `data` to `body`. True if the body has ended."""
        if self._left >= len(data) > 0:
            self._left -= len(data)
            body.append(bytes(data))
            return False
        pending = self._pending
        pending += data
        while pending and not self._last:
            if self._left:
                body.append(piece := bytes(pending[: self._left]))
                del pending[: self._left]
                self._left -= len(piece)
            elif self._gap:
                if pending == b"\r":
                    break
                if not pending.startswith(b"\r\n"):
                    raise Malformed("A chunk is not as long as its size says")
                del pending[:2]
                self._gap = False
            elif not self._read_size():
                break
        if self._last and self._read_trailers():
            return True
        if len(pending) > MAX_HEAD:
            raise Malformed("The response's chunk header or trailers are too long")
        self._searched = max(0, len(pending) - 2)
        return False

    def _read_size(self) -> bool:
        pending = self._pending
        end = pending.find(b"\r\n", self._searched)
        if end < 0:
            return False
        size = _match_size(pending, 0, end)
        if size is None:
            raise Malformed("A chunk's size is not a number")
        self._left = int(size[1], 16)
        self._gap, self._last, self._searched = True, not self._left, 0
        # The last line feed stays, as it may be the first half of the blank line.
        del pending[: end + 1 if self._last else end + 2]
        return True

    def _read_trailers(self) -> bool:
        pending = self._pending
        blank = find_blank_line(pending, self._searched, MAX_HEAD)
        if blank is None:
            return False
        self.surplus = len(pending) > blank.end()
        if blank.start():
            # They are dropped, as httpx drops them, once h11 has found them sound.
            parser = h11.Connection(h11.CLIENT)
            parser.receive_data(b"HTTP/1.1 200 \r" + pending[: blank.end()])
            try:
                parser.next_event()
            except (h11.ProtocolError, ValueError):
                raise Malformed("The response's trailers are not headers") from None
        return True
