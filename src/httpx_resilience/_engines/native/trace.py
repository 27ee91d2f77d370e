"""The `trace` extension, with the events that httpcore would send."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import httpcore
import httpx

from ..interface import Source


class Step:
    """Reports that a step started, and then that it was complete or failed."""

    __slots__ = ("result", "_trace", "_name", "_details")

    def __init__(self, of: httpx.Request, name: str, /, **details: Any) -> None:
        self.result: Any = None
        self._trace = of.extensions.get("trace")
        self._name = name
        self._details = details

    async def __aenter__(self) -> "Step":
        if self._trace is not None:
            if "request" in self._details:
                self._details["request"] = _as_httpcore(self._details["request"])
            await self._trace(f"{self._name}.started", self._details)
        return self

    async def __aexit__(
        self, _: object, error: BaseException | None, __: object
    ) -> None:
        if self._trace is None or isinstance(error, GeneratorExit):
            return
        if error is None:
            await self._trace(f"{self._name}.complete", {"return_value": self.result})
        else:
            await self._trace(f"{self._name}.failed", {"exception": error})


async def report_closed(request: httpx.Request, protocol: str, **details: Any) -> None:
    async with Step(request, f"{protocol}.response_closed", **details):
        pass


def _as_httpcore(request: httpx.Request) -> httpcore.Request:
    url = request.url
    return httpcore.Request(
        request.method,
        httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        ),
        headers=request.headers.raw,
        content=request.stream,
        extensions=request.extensions,
    )


class TracedSource(Source):
    def __init__(
        self, source: Source, request: httpx.Request, protocol: str, **details: Any
    ) -> None:
        self._source = source
        self._reading = Step(
            request, f"{protocol}.receive_response_body", request=request, **details
        )
        self._started = False
        self._closing: Callable[[], Awaitable[None]] | None
        self._closing = partial(report_closed, request, protocol, **details)

    @property
    def whole(self) -> bool:  # type: ignore[override]
        return self._source.whole

    async def read(self) -> bytes:
        if not self._started:
            self._started = True
            await self._reading.__aenter__()
        try:
            chunk = await self._source.read()
        except BaseException as error:
            await self._reading.__aexit__(None, error, None)
            raise
        if not chunk:
            await self._reading.__aexit__(None, None, None)
            await self.aclose()
        return chunk

    def abort(self) -> None:
        self._source.abort()

    async def aclose(self) -> None:
        closing, self._closing = self._closing, None
        if closing is not None:
            await closing()
