"""The httpx transports that ours is compared with."""

import asyncio

import aiobreaker
import aiohttp
import httpx
import purgatory
import tenacity
import yarl
from hyx.circuitbreaker import consecutive_breaker
from hyx.retry import retry

TIMEOUT = 60  # Far beyond any answer, even on a loaded machine.


class Null(httpx.AsyncBaseTransport):
    """Gives nginx's answer from memory, which leaves the cost of httpx's client."""

    def __init__(self, job):
        self._head, self._body = job.head, job.answer
        # Or each call would end before the next began, and only one be in flight.
        self._yields = job.row.in_flight > 1

    async def handle_async_request(self, request):
        if self._yields:
            await asyncio.sleep(0)
        stream = httpx.ByteStream(self._body)
        return httpx.Response(200, headers=self._head, stream=stream)


class Queued(httpx.AsyncBaseTransport):
    """A semaphore before httpx's pool, whose own queue is scanned for each request."""

    def __init__(self, inner, slots, deadline):
        self._inner = inner
        self._slots = asyncio.Semaphore(slots)
        self._deadline = deadline
        self.aclose = inner.aclose

    async def handle_async_request(self, request):
        async with asyncio.timeout(self._deadline) as limit:
            await self._slots.acquire()
        try:
            if self._deadline:
                # The pool can swallow a cancellation, so its own timeouts must do it.
                left = limit.when() - asyncio.get_running_loop().time()
                if left <= 0:
                    raise TimeoutError
                request.extensions = {"timeout": httpx.Timeout(left).as_dict()}
            response = await self._inner.handle_async_request(request)
            await response.aread()
            return response
        finally:
            self._slots.release()


def aiohttp_session(job, **options):
    connector = aiohttp.TCPConnector(
        limit=job.row.slots or 0, ssl=job.site.context(), keepalive_timeout=3600
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(job.row.deadline or TIMEOUT),
        read_bufsize=2**20,
        **options,
    )


class OverAiohttp(httpx.AsyncBaseTransport):
    """As thin as it can be: it maps neither errors nor httpx's timeouts."""

    def __init__(self, job):
        self._session = aiohttp_session(job, auto_decompress=False)
        self._proxy = job.proxy and yarl.URL(job.proxy)

    async def handle_async_request(self, request):
        body = request.stream
        if type(body) is httpx.ByteStream:
            body = request.content or None
        else:
            del request.headers["transfer-encoding"]  # aiohttp insists on adding it.
        response = await self._session.request(
            request.method,
            yarl.URL(str(request.url), encoded=True),
            headers=[(k.decode(), v.decode()) for k, v in request.headers.raw],
            data=body,
            allow_redirects=False,
            proxy=self._proxy,
        )
        return httpx.Response(
            response.status, headers=response.raw_headers, stream=_AiohttpBody(response)
        )

    async def aclose(self):
        await self._session.close()


class _AiohttpBody(httpx.AsyncByteStream):
    def __init__(self, response):
        self._response = response

    def __aiter__(self):
        return self._response.content.iter_any()

    async def aclose(self):
        self._response.release()


class Guarded(httpx.AsyncBaseTransport):
    """Another transport behind a semaphore and a timeout, inside some decorators."""

    def __init__(self, inner, *decorators):
        slots = asyncio.Semaphore(100)

        async def send(request):
            async with asyncio.timeout(TIMEOUT), slots:
                return await inner.handle_async_request(request)

        for decorate in decorators:
            send = decorate(send)
        self.handle_async_request = send


def with_tenacity(job):
    breaker = purgatory.AsyncCircuitBreakerFactory()("upstream")
    return Guarded(
        Null(job), breaker, tenacity.retry(stop=tenacity.stop_after_attempt(3))
    )


def with_hyx(job):
    return Guarded(Null(job), consecutive_breaker(), retry())


def with_aiobreaker(job):
    return Guarded(Null(job), aiobreaker.CircuitBreaker())
