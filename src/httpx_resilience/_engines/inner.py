"""The engine for `transport=`: sends through any httpx transport."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx

from .._chores import Chores
from .._errors import redact
from .._events import logger
from .._messages import copy_request, unread
from .._response import Received
from .interface import CALLER, SENDING, SMALL_BODY, Source, Watch

_NOTHING_SENT = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.PoolTimeout,
    httpx.ProxyError,
)


class InnerEngine:
    def __init__(self, transport: httpx.AsyncBaseTransport, chores: Chores) -> None:
        self._transport = transport
        self._chores = chores

    async def send(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        body = request.stream
        if type(body) is not httpx.ByteStream or len(body._stream) > SMALL_BODY:
            assert isinstance(body, httpx.AsyncByteStream)
            request = copy_request(request, stream=_Upload(body, watch))
        if watch.timeouts and watch.timeouts is not request.extensions["timeout"]:
            extensions = {**request.extensions, "timeout": watch.timeouts}
            request = copy_request(request, extensions=extensions)
        watch.delegate()
        try:
            response = await self._transport.handle_async_request(request)
        except _NOTHING_SENT:
            watch.unsent()
            raise
        except httpx.ProtocolError as error:
            redact(error)
            raise
        except ssl.SSLCertVerificationError as error:
            watch.unsent()
            raise httpx.ConnectError(str(error)) from error
        except ssl.SSLError as error:
            # It may have come after the handshake, so the request counts as sent.
            raise httpx.ReadError(str(error)) from error

        stream = response.stream
        if response.is_closed:
            return unread(response)
        if type(stream) is httpx.ByteStream:
            response.stream = Received((stream._stream,))
        else:
            assert isinstance(stream, httpx.AsyncByteStream)
            response.stream = InnerSource(stream, self._chores)
        return response

    async def aclose(self) -> None:
        await self._chores.finish()


class _Upload(httpx.AsyncByteStream):
    """Tells the attempt whose turn it is while another transport reads the body."""

    def __init__(self, body: httpx.AsyncByteStream, watch: Watch) -> None:
        self._body = body
        self._watch = watch

    async def __aiter__(self) -> AsyncIterator[bytes]:
        watch = self._watch
        watch.uploading()
        watch.enter(CALLER)
        async for chunk in self._body:
            watch.enter(SENDING)
            yield chunk
            watch.enter(CALLER)
        watch.sent()


class InnerSource(Source):
    def __init__(self, stream: httpx.AsyncByteStream, chores: Chores) -> None:
        self._stream: httpx.AsyncByteStream | None = stream
        self._chunks = aiter(stream)
        self._chores = chores
        self._closing: asyncio.Task[None] | None = None
        # Told whether the body was read to its end.
        self.on_end: Callable[[bool], None] | None = None

    async def read(self) -> bytes:
        stream = self._stream
        if stream is None:
            raise httpx.ReadError("The response was closed")
        chunks = self._chunks
        try:
            while (chunk := await anext(chunks, None)) is not None:
                if chunk:
                    return chunk
        except httpx.ProtocolError as error:
            redact(error)
            raise
        if self._stream is None:
            raise httpx.ReadError("The response was closed")
        await stream.aclose()
        self._end(clean=True)
        return b""

    def abort(self) -> None:
        if self._stream is not None:
            self._closing = self._chores.start(_close(self._chunks, self._stream))
            self._end(clean=False)

    async def aclose(self) -> None:
        if self._closing is not None:
            await asyncio.shield(self._closing)

    def _end(self, *, clean: bool) -> None:
        if self._stream is None:
            return
        self._stream = None
        del self._chunks
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end(clean)


async def _close(chunks: Any, stream: httpx.AsyncByteStream) -> None:
    try:
        try:
            if getattr(chunks, "ag_running", True) is False:
                await chunks.aclose()
        finally:
            await stream.aclose()
    except Exception as error:
        logger.debug("Closing an abandoned body raised %s", type(error).__name__)
