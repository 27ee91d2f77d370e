"""Checking a request as h11 would, and putting it into bytes."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache

import httpx

from ..._checks import TOKEN
from ..._response import Fields
from ..interface import CALLER, Watch

Headers = list[tuple[bytes, bytes]]

CHUNKED = -1
PIECE = 256 * 1024

_is_token = re.compile(f"{TOKEN}+".encode()).fullmatch
_is_value = re.compile(rb"(?![ \t])[^\0\n\r\f\v]*+(?<![ \t])").fullmatch
_SPECIAL = frozenset({b"host", b"content-length", b"transfer-encoding", b"connection"})


@lru_cache(maxsize=1024)
def _is_special(name: bytes) -> bool:
    if not _is_token(name):
        raise httpx.LocalProtocolError("A header's name holds an illegal character")
    return name.lower() in _SPECIAL


@lru_cache(maxsize=64)
def _method(name: str) -> bytes:
    if not _is_token(name.encode()):
        raise httpx.LocalProtocolError(f"Illegal method {name!r}")
    return name.encode()


def with_defaults(defaults: Headers, headers: Headers) -> Headers:
    given = {name.lower() for name, _ in headers}
    return [pair for pair in defaults if pair[0].lower() not in given] + headers


class HeadEncoder:
    """A connection's requests often repeat their headers, so it keeps the last ones."""

    __slots__ = ("_forward", "_fields", "_encoded")

    def __init__(self, forward: Headers | None = None) -> None:
        """`forward` holds the headers for a forwarding proxy."""
        self._forward = forward
        self._fields: Fields | None = None

    def encode(self, request: httpx.Request) -> tuple[bytes, int, bool]:
        """The head, the body's length or `CHUNKED`, and whether it asks to close."""
        url, method = request.url, _method(request.method)
        target = url.raw_path
        if self._forward is not None:
            target = b"%b://%b%b" % (url.raw_scheme, url.netloc, target)
        fields = request.headers._list
        if fields != self._fields:
            self._encoded = _encode_fields(request.headers, self._forward)
            self._fields = fields[:]
        block, length, closes = self._encoded
        return b"%b %b HTTP/1.1\r\n%b" % (method, target, block), length, closes


def _encode_fields(
    headers: httpx.Headers, forward: Headers | None
) -> tuple[bytes, int, bool]:
    fields = headers._list
    if forward is not None:
        merged = with_defaults(forward, headers.raw)
        fields = [(name, name.lower(), value) for name, value in merged]

    lines = [b""]
    length: int | None = None
    chunked = closes = False
    for name, lower, value in fields:
        special = _is_special(name)
        if not _is_value(value):
            raise httpx.LocalProtocolError(f"Illegal value for header {name.decode()}")
        if not special:
            pass
        elif lower == b"host":
            if lines[0]:
                raise httpx.LocalProtocolError("More than one Host header")
            lines[0] = name + b": " + value  # It goes first, as RFC 9112 asks.
            continue
        elif lower == b"connection":
            closes = closes or b"close" in value.lower()
        elif lower == b"content-length":
            value, repeated = _one_length(value, length), length is not None
            if repeated:
                continue
            length = int(value)
        elif chunked or (value := value.lower()) != b"chunked":
            raise httpx.LocalProtocolError("Transfer-Encoding can only be chunked")
        else:
            chunked = True
        lines.append(name + b": " + value)
    if not lines[0]:
        raise httpx.LocalProtocolError("The request has no Host header")
    lines.append(b"\r\n")
    return b"\r\n".join(lines), CHUNKED if chunked else length or 0, closes


def _one_length(value: bytes, earlier: int | None) -> bytes:
    if not value.isdigit():
        lengths = {part.strip() for part in value.split(b",")}
        value = lengths.pop() if len(lengths) == 1 else b""
    if not value.isdigit() or len(value) > 20 or earlier not in (None, int(value)):
        raise httpx.LocalProtocolError("Content-Length must be one whole number")
    return value


async def upload(
    request: httpx.Request,
    length: int,
    watch: Watch,
    write: Callable[[memoryview], Awaitable[bool]],
) -> bool:
    """Pass the body to `write` in pieces. `False`: `write` wanted no more of it."""
    assert isinstance(request.stream, httpx.AsyncByteStream)
    total = unbroken = 0
    watch.uploading()
    watch.enter(CALLER)
    async for chunk in request.stream:
        view = memoryview(chunk)
        if type(chunk) is not bytes:  # The caller may fill its buffer again.
            view = memoryview(view.tobytes())
        total += len(view)
        if length != CHUNKED and total > length:
            raise httpx.LocalProtocolError("The body is longer than its Content-Length")
        for start in range(0, len(view), PIECE):
            piece = view[start : start + PIECE]
            if not await write(piece):
                return False
            # A fast peer never makes us wait, yet timers and answers need the loop.
            unbroken += max(len(piece), PIECE // 64)
            if unbroken >= PIECE:
                unbroken = 0
                await asyncio.sleep(0)
        watch.enter(CALLER)
    if total < length:
        raise httpx.LocalProtocolError("The body is shorter than its Content-Length")
    return True
