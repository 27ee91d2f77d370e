"""The built-in engine: finds or opens a connection, and lets its session speak."""

import asyncio
from collections.abc import Hashable

import httpx

from .._chores import Chores
from .._messages import replayable
from .httpcore import HttpcoreSession, patched
from .interface import CONNECTING, Stale, Unanswered, Watch
from .native.batch import Batch
from .native.dial import Dialer
from .native.http1 import Http1
from .native.tunnel import establish
from .options import Options
from .pool import Connection

# An HTTP/2 server may turn a stream away untaken again and again.
_MOST_RESENDS = 20


class SocketEngine:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._dialer = Dialer(options.uds, options.local_address)
        self._chores = Chores()
        self._batch = Batch()

    async def send(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        detour = patched()
        key = (watch.origin, request.extensions.get("sni_hostname"), detour)
        connection = None
        if not watch.pool.shared:
            connection = watch.pool.take(key, watch.since)
        resends = 0
        while True:
            if connection is None:
                connection = await self._connect(request, watch, key, detour, resends)
            try:
                response: httpx.Response
                response = await connection.session.exchange(request, watch)
                return response
            except Stale:
                connection = None
            except Unanswered as lost:
                resends += 1
                if resends > _MOST_RESENDS or not replayable(request):
                    raise httpx.RemoteProtocolError(str(lost)) from None
                connection, request = None, watch.announce_deadline(request)

    async def aclose(self) -> None:
        self._dialer.close()
        await self._chores.finish()

    async def _connect(
        self,
        request: httpx.Request,
        watch: Watch,
        key: Hashable,
        detour: bool,
        resends: int,
    ) -> Connection:
        pool = watch.pool
        watch.enter(CONNECTING)
        while True:
            for shared in pool.shared:
                if shared.key == key and shared.session.has_room(watch.since):
                    return shared
            # After one idle connection was found dead, the others are suspect.
            if not resends and (idle := pool.take(key, watch.since)):
                return idle
            if key not in pool.dials:
                break
            await pool.dials[key].wait()

        connection = pool.open(key)
        http1_only = detour or pool.http1_only
        awaited = not http1_only and self._options.may_multiplex(watch.origin)
        if awaited:
            pool.dials[key] = asyncio.Event()
        try:
            if detour:
                connection.session = HttpcoreSession(
                    connection, request.url, self._options, self._dialer, self._chores
                )
            else:
                await self._dial(connection, request, watch)
        except BaseException:
            connection.close()
            raise
        finally:
            if awaited:
                pool.dials.pop(key).set()
        return connection

    async def _dial(
        self, connection: Connection, request: httpx.Request, watch: Watch
    ) -> None:
        options = self._options
        channel, forward = await establish(
            connection, request, watch, options, self._dialer
        )
        if forward is None and (channel.protocol() == "h2" or not options.http1):
            from .native.http2 import Http2  # Needs an extra.

            session = connection.session = Http2(connection, channel)
            await session.greet(watch)
            watch.pool.http1_only = False
        else:
            connection.session = Http1(connection, channel, forward, self._batch)
            watch.pool.http1_only = True
