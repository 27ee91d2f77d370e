"""The last good answer to the same request."""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from .. import _checks
from .._errors import Rejected
from .._messages import UNWELL, header, raw_body
from .._response import Received, Response
from .._settings.provider import Answer, Need, Provider, Station, partition_label
from .answers import Entry, Location, Memory

# These differ on every request, and say nothing of who asks or for what.
_TRACING = {
    b"traceparent",
    b"tracestate",
    b"b3",
    b"x-b3-traceid",
    b"x-b3-spanid",
    b"x-b3-parentspanid",
    b"x-b3-sampled",
    b"x-b3-flags",
    b"x-request-id",
    b"x-correlation-id",
    b"x-amzn-trace-id",
    b"x-cloud-trace-context",
    b"x-datadog-trace-id",
    b"x-datadog-parent-id",
    b"x-datadog-sampling-priority",
    b"x-datadog-tags",
    b"sentry-trace",
    b"uber-trace-id",
    b"newrelic",
}
_FORGET = (401, 403, 404, 410)


@dataclass(frozen=True, kw_only=True, eq=False)
class LastGood(Provider):
    """Answers with the last 2xx response to the same request from the same user.

    Attributes:
        max_age: The oldest answer to give, in seconds.
        max_bytes: The most to hold in memory, and the most in `store`.
        store: A `httpx_resilience.redis.LastGoodStore`, to share answers among workers.
        identity: Transports that give the same one share answers. Left out, they must
            have the same `cert` and `uds`, and the very same SSL context or inner
            transport if they were given one.
        methods: The methods to answer, in place of GET and HEAD.
    """

    max_age: float = 3600
    max_bytes: int = 32 * 2**20
    store: Location | None = None
    identity: str | None = None

    _memory: Memory = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("LastGood.max_age", self.max_age)
        _checks.count("LastGood.max_bytes", self.max_bytes)
        if self.identity is not None:
            _checks.instance("LastGood.identity", self.identity, str)
        if self.store is not None and not isinstance(self.store, Location):
            raise TypeError(  # Not quoted, as it may be a URL with a password.
                "LastGood.store must be a LastGoodStore, "
                f"not a {type(self.store).__name__}"
            )
        object.__setattr__(self, "_memory", Memory(self.max_bytes))

    @property
    def instant(self) -> bool:
        return True  # A store bounds its own wait, and memory must answer after it.

    def accepts(self, request: httpx.Request, own: bool) -> bool:
        return super().accepts(request, own) and raw_body(request) is not None

    def observe(
        self, request: httpx.Request, response: httpx.Response, station: Station
    ) -> None:
        status = response.status_code
        good = 200 <= status < 300 and UNWELL not in response.extensions
        if not good and status not in _FORGET:
            return
        key, now = self._key(request, station), asyncio.get_running_loop().time()
        body = raw_body(response)
        if not good or body is None or _no_store(request) or _no_store(response):
            # An older answer is no longer the last one, or no longer the user's to see.
            entry = Entry.of(0, [], b"", now)
            self._memory.forget(key)
        else:
            headers = [
                (name, value)
                for name, lower, value in response.headers._list
                if not lower.startswith(b"set-cookie")
            ]
            entry = Entry.of(status, headers, body, now)
            self._memory.put(key, entry)
        if self.store is not None:
            with suppress(Rejected):  # The transport was closed meanwhile.
                shared = self.store._open_last_good(station)
                shared.put(key, entry, self.max_age, self.max_bytes)

    async def answer(self, need: Need) -> Answer | None:
        key = self._key(need.request, need.station)
        shared = self.store and await self.store._open_last_good(need.station).get(key)
        entry = self._memory.get(key)
        if shared and (entry is None or shared.stored_at > entry.stored_at):
            entry = shared
        if entry is None or not entry.status:
            self._memory.forget(key)
            return None
        age = asyncio.get_running_loop().time() - entry.stored_at
        if not 0 <= age <= self.max_age:
            return None
        stream = Received((entry.body,))
        return Answer(Response(entry.status, headers=entry.headers, stream=stream), age)

    def reset(self) -> None:
        self._memory.clear()

    def _key(self, request: httpx.Request, station: Station) -> bytes:
        """Any header may be what tells users apart, so all count but tracing ones."""
        headers = [(k, v) for _, k, v in request.headers._list if k not in _TRACING]
        headers.sort(key=lambda pair: pair[0])
        asker = (
            station.identity if self.identity is None else self.identity,
            request.extensions.get("sni_hostname"),
            partition_label(request),
        )
        digest = hashlib.sha256(
            repr((asker, request.method, str(request.url), headers)).encode()
        )
        digest.update(raw_body(request) or b"")
        return digest.digest()


def _no_store(message: httpx.Request | httpx.Response) -> bool:
    return b"no-store" in header(message.headers, b"cache-control")
