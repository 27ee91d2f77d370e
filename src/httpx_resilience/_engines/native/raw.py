"""A channel as plain bytes: the `network_stream` extension, and httpcore's socket."""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import httpcore
from httpcore.backends.base import AsyncNetworkStream

if TYPE_CHECKING:
    from .channel import Channel

_HIGH_WATER = 256 * 1024


@asynccontextmanager
async def connecting(timeout: float | None) -> AsyncIterator[None]:
    """Bounds a step of connecting, and raises httpcore's error for its failure."""
    try:
        async with asyncio.timeout(timeout) as limit:
            yield
    except OSError as error:
        kind = httpcore.ConnectTimeout if limit.expired() else httpcore.ConnectError
        raise kind(str(error)) from error


class RawStream(AsyncNetworkStream):
    """Raises httpcore's errors, as the stream that it stands in for does."""

    def __init__(self, channel: "Channel") -> None:
        self.chunks: deque[bytes] = deque()
        self.received = 0
        self.error: BaseException | None = None
        self._channel = channel
        self._consumed = 0
        self._change = asyncio.Event()

    def feed(self, data: memoryview) -> None:
        self.chunks.append(bytes(data))
        self.received += len(data)
        if self.received - self._consumed > _HIGH_WATER:
            self._channel.pause()
        self._change.set()

    def writable(self) -> None:
        self._change.set()

    def lose(self, error: BaseException | None) -> None:
        self.error = error
        self._change.set()

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        chunks, channel = self.chunks, self._channel
        while not chunks:
            if channel.closed and self.error is None:
                return b""
            if channel.closed:
                raise httpcore.ReadError(str(self.error))
            channel.resume()
            await self._wait(timeout, httpcore.ReadTimeout)
        chunk = chunks.popleft()
        if len(chunk) > max_bytes:
            chunks.appendleft(chunk[max_bytes:])
            chunk = chunk[:max_bytes]
        self._consumed += len(chunk)
        return chunk

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        channel, view = self._channel, memoryview(buffer)
        channel.lose_nothing()
        for start in range(0, len(view), _HIGH_WATER):
            if channel.closed:
                raise httpcore.WriteError(str(self.error or "The peer has closed"))
            channel.write(view[start : start + _HIGH_WATER])
            await asyncio.sleep(0)
            while channel.congested and not channel.closed:
                await self._wait(timeout, httpcore.WriteTimeout)

    async def aclose(self) -> None:
        self._channel.abort()
        self.chunks.clear()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> AsyncNetworkStream:
        async with connecting(timeout):
            await self._channel.start_tls(ssl_context, server_hostname)
        return self

    def get_extra_info(self, info: str) -> Any:
        channel = self._channel
        if info == "is_readable":
            return not channel.quiet()
        if info in ("ssl_object", "socket") and not channel.closed:
            return channel.transport.get_extra_info(info)
        return channel.addresses.get(info)

    async def _wait(self, timeout: float | None, kind: type[Exception]) -> None:
        self._change.clear()
        try:
            async with asyncio.timeout(timeout):
                await self._change.wait()
        except TimeoutError:
            raise kind() from None
