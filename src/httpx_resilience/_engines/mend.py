"""The engine for a `transport=` that is, or wraps, httpx's own.

httpcore keeps the place of a request that is cancelled while it connects, and at many
other points. Deadlines cancel, so its pool would fill up and refuse every call.
"""

import httpcore
import httpx

from .._chores import Chores
from .._messages import copy_request
from .inner import InnerEngine, InnerSource
from .interface import Watch

_MARK = "resilience.attempt"


def engine_for(transport: httpx.AsyncBaseTransport) -> InnerEngine:
    layers = [transport]
    for layer in layers:  # It grows as wrappers show what they hold.
        for part in getattr(layer, "__dict__", {}).values():
            if isinstance(part, httpcore.AsyncConnectionPool):
                return MendingEngine(transport, part)
            if isinstance(part, httpx.AsyncBaseTransport) and part not in layers:
                layers.append(part)
    return InnerEngine(transport, Chores())


class MendingEngine(InnerEngine):
    def __init__(
        self, transport: httpx.AsyncBaseTransport, pool: httpcore.AsyncConnectionPool
    ) -> None:
        super().__init__(transport, Chores())
        self._pool = pool

    async def send(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        # httpcore copies the request, so the attempt is known again by this mark.
        mark = object()
        extensions = {**request.extensions, _MARK: mark}
        try:
            response = await super().send(
                copy_request(request, extensions=extensions), watch
            )
        except BaseException:
            self._mend(mark)
            raise
        if isinstance(response.stream, InnerSource):
            response.stream.on_end = lambda clean: None if clean else self._mend(mark)
        return response

    def _mend(self, mark: object) -> None:
        pool = self._pool
        requests = pool._requests
        requests[:] = [r for r in requests if r.request.extensions.get(_MARK) != mark]
        in_use = {request.connection for request in requests}
        strays = [c for c in pool.connections if c not in in_use and not c.is_idle()]
        if strays:
            self._chores.start(self._close(strays))

    async def _close(self, strays: list[httpcore.AsyncConnectionInterface]) -> None:
        pool = self._pool
        async with pool._pool_lock:
            for stray in strays:
                in_use = any(r.connection is stray for r in pool._requests)
                if stray in pool._pool and not in_use:
                    pool._pool.remove(stray)
                    await stray.aclose()
            for request in list(pool._requests):
                if request.connection is None:
                    await pool._attempt_to_acquire_connection(request)
