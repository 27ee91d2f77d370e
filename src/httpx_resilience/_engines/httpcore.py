"""The way round through httpx's own transport, taken while something patches it.

respx and some tracing libraries replace methods of httpx and httpcore, and our own
sessions would go past them. A cancellation can leave httpcore's pool broken, so each
of its pools holds one connection, on a socket of ours, and is dropped after any error.
"""

from types import FunctionType
from typing import Any

import httpcore
import httpx
from httpcore._async import connection_pool as pool_module
from httpcore.backends.base import AsyncNetworkBackend, AsyncNetworkStream
from httpx._transports import default as transport_module

from .._chores import Chores
from .inner import InnerEngine, InnerSource
from .interface import Unanswered, Watch
from .native.dial import Dialer
from .native.raw import connecting
from .options import Options
from .pool import Connection

_POOL, _POOL_GLOBALS = httpcore.AsyncConnectionPool, vars(pool_module)
_TRANSPORT, _TRANSPORT_GLOBALS = httpx.AsyncHTTPTransport, vars(transport_module)
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=None)
_DROPPED = (httpx.NetworkError, httpx.RemoteProtocolError)


def patched() -> bool:
    """Goes by where the methods were defined, as a patch may predate our import."""
    pool: Any = _POOL.handle_async_request
    transport: Any = _TRANSPORT.handle_async_request
    return not (
        type(pool) is type(transport) is FunctionType
        and pool.__globals__ is _POOL_GLOBALS
        and transport.__globals__ is _TRANSPORT_GLOBALS
    )


class HttpcoreSession:
    def __init__(
        self,
        connection: Connection,
        url: httpx.URL,
        options: Options,
        dialer: Dialer,
        chores: Chores,
    ) -> None:
        transport = _TRANSPORT(
            verify=options.context,
            http1=options.http1,
            http2=options.http2,
            limits=_ONE_CONNECTION,
            trust_env=False,
            proxy=options.proxy_for(url),
        )
        transport._pool._network_backend = _Backend(connection, dialer)
        self._engine = InnerEngine(transport, chores)
        self._connection = connection

    async def exchange(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        connection = self._connection
        reused = connection.channel
        heard = reused.stream.received if reused else 0
        try:
            response = await self._engine.send(request, watch)
        except BaseException as error:
            lost = reused and reused.closed and reused.stream.received == heard
            lost = lost and isinstance(error, _DROPPED)
            lost = lost and reused is connection.channel and not connection.closed
            connection.close()
            if lost and watch.may_resend():
                raise Unanswered from None
            raise
        source = response.stream
        if isinstance(source, InnerSource):
            mocked = getattr(source._stream, "_httpcore_stream", None)
            source.whole = isinstance(mocked, httpx.ByteStream)
            source.on_end = self._end
            stale = response.status_code == 408 and reused and not source.whole
            if stale and reused is connection.channel and watch.may_resend():
                source.abort()
                raise Unanswered
        else:
            connection.release()
        return response

    def _end(self, clean: bool) -> None:
        channel = self._connection.channel
        if clean and (channel is None or not channel.closed):
            self._connection.release()
        else:
            self._connection.close()


class _Backend(AsyncNetworkBackend):
    def __init__(self, connection: Connection, dialer: Dialer) -> None:
        self._connection = connection
        self._dialer = dialer

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> AsyncNetworkStream:
        async with connecting(timeout):
            channel = await self._dialer.connect(host, port)
        self._connection.attach(channel)
        return channel.stream
