"""Bodies that go wrong on their way, whether a mock or an engine made them."""

from collections.abc import AsyncIterator

import httpx

from .._chores import Chores
from .._engines.inner import InnerSource
from .._engines.interface import RECEIVING, Source
from ._visit import Visit, injected


def as_source(response: httpx.Response) -> Source:
    stream = response.stream
    assert isinstance(stream, httpx.AsyncByteStream)
    return stream if isinstance(stream, Source) else InnerSource(stream, Chores())


class _Spoilt(Source):
    def __init__(self, response: httpx.Response) -> None:
        self._source = as_source(response)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    def abort(self) -> None:
        self._source.abort()

    async def aclose(self) -> None:
        self.abort()
        await self._source.aclose()


class DrippingBody(_Spoilt):
    def __init__(
        self, response: httpx.Response, every: float, size: int, visit: Visit
    ) -> None:
        super().__init__(response)
        self._every, self._size, self._visit = every, size, visit
        self._left = memoryview(b"")

    async def read(self) -> bytes:
        self._left = self._left or memoryview(await self._source.read())
        if self._left:
            await self._visit.wait(self._every, RECEIVING)
        drop, self._left = self._left[: self._size], self._left[self._size :]
        return bytes(drop)


class CutBody(_Spoilt):
    _begun = False

    async def read(self) -> bytes:
        if not self._begun:
            self._begun = True
            first = await self._source.read()
            if half := first[: len(first) // 2]:
                return half
        raise injected(httpx.RemoteProtocolError, "The connection closed mid-body")
