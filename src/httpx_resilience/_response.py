"""The response that we hand to httpx: its own classes, with cheaper ways to read them.

Each pickles as httpx's class, so what users store opens without this library.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import httpx
from httpx._client import BoundAsyncStream
from httpx._exceptions import request_context

Fields = list[tuple[bytes, bytes, bytes]]  # Name, name in lower case, value.

_NOTHING: Iterator[bytes] = iter(())


class Received(httpx.AsyncByteStream):
    """A raw body that is wholly in memory, in the pieces that it arrived in."""

    def __init__(self, chunks: Sequence[bytes]) -> None:
        self.chunks: Sequence[bytes] | None = chunks  # Gone once it is closed.

    # Not a generator, which the event loop would spend microseconds keeping track of.
    def __aiter__(self) -> "Received":
        self._rest = iter(self.chunks or ())
        return self

    async def __anext__(self) -> bytes:
        for chunk in self._rest:
            return chunk
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.chunks = None
        self._rest = _NOTHING


class Headers(httpx.Headers):
    """Decodes itself in one pass. The client asks twice, as it looks for cookies."""

    @classmethod
    def of(cls, fields: Fields) -> Self:
        headers = cls.__new__(cls)
        headers._list, headers._encoding = fields, None
        return headers

    def multi_items(self) -> list[tuple[str, str]]:
        code = self._encoding or "ascii"  # httpx's own first guess.
        try:
            items = [(k.decode(code), v.decode(code)) for _, k, v in self._list]
        except UnicodeDecodeError:
            return super().multi_items()
        self._encoding = code
        return items

    def __reduce__(self) -> tuple[Any, ...]:
        return httpx.Headers, (self.raw, self._encoding)


class Response(httpx.Response):
    """Reads a body that has already arrived in one step.

    httpx would pass it through three async generators, which costs more than all of the
    protection. A stream that a hook or another transport has wrapped still goes so.
    """

    async def aread(self) -> bytes:
        bound = self.stream
        begun = self.is_stream_consumed or hasattr(self, "_content")
        if begun or type(bound) is not BoundAsyncStream:
            return await super().aread()
        body = bound._stream
        if type(body) is Received and body.chunks is not None:
            self.is_stream_consumed = True
            content = b"".join(body.chunks)
            self._num_bytes_downloaded = len(content)
            for _, name, _ in self.headers._list:
                if name == b"content-encoding":
                    content = self._decode(content)
                    break
            self._content = content
            self.is_closed = True
            await bound.aclose()  # It sets `elapsed`.
        else:
            content = await super().aread()
        # The client's wrapper points back here, so only the collector could free us.
        self.stream = body
        return content

    def _decode(self, raw: bytes) -> bytes:
        decoder = self._get_content_decoder()
        with request_context(self._request):
            return decoder.decode(raw) + decoder.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (httpx.Response,), self.__getstate__()
