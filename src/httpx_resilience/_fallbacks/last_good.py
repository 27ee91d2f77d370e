"""The last good answer to the same request."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from .. import _checks
from .._messages import UNWELL, Received, header, raw_body
from .._settings.provider import Answer, Host, Need, Provider

# These differ on every request, and say nothing of who asks or for what.
_TRACING = (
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
)
_FORGET = (401, 403, 404, 410)
# What Python spends on an entry, and on a header, beyond their bytes.
_ENTRY_OVERHEAD, _HEADER_OVERHEAD = 400, 130


class _Entry(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    stored_at: float
    size: int


class _Memory:
    """Drops the least recently used entries beyond `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._room = self._max_bytes = max_bytes

    def get(self, key: bytes) -> _Entry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, entry: _Entry) -> None:
        self.forget(key)
        if entry.size <= self._max_bytes:
            while self._room < entry.size:
                self.forget(next(iter(self._entries)))
            self._entries[key] = entry
            self._room -= entry.size

    def forget(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self._room += entry.size

    def clear(self) -> None:
        self._entries.clear()
        self._room = self._max_bytes


@dataclass(frozen=True, kw_only=True, eq=False)
class LastGood(Provider):
    """Answers with the last 2xx response to the same request from the same user.

    Attributes:
        max_age: The oldest answer to give, in seconds.
        max_bytes: The most memory to use.
        methods: The methods to answer, in place of GET and HEAD.
    """

    max_age: float = 3600
    max_bytes: int = 32 * 2**20

    _memory: _Memory = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("LastGood.max_age", self.max_age)
        _checks.count("LastGood.max_bytes", self.max_bytes)
        object.__setattr__(self, "_memory", _Memory(self.max_bytes))

    @property
    def instant(self) -> bool:
        return True

    def accepts(self, request: httpx.Request, own: bool) -> bool:
        return super().accepts(request, own) and raw_body(request) is not None

    def observe(
        self, request: httpx.Request, response: httpx.Response, host: Host
    ) -> None:
        status, body = response.status_code, raw_body(response)
        good = 200 <= status < 300 and UNWELL not in response.extensions
        if not good and status not in _FORGET:
            return
        key = _key(request, host)
        if not good or body is None or _no_store(request) or _no_store(response):
            # An older answer is no longer the last one, or no longer the user's to see.
            self._memory.forget(key)
            return
        headers = [
            (name, value)
            for name, lower, value in response.headers._list
            if not lower.startswith(b"set-cookie")
        ]
        size = _ENTRY_OVERHEAD + len(body)
        size += sum([_HEADER_OVERHEAD + len(k) + len(v) for k, v in headers])
        now = asyncio.get_running_loop().time()
        self._memory.put(key, _Entry(status, headers, body, now, size))

    async def answer(self, need: Need) -> Answer | None:
        entry = self._memory.get(_key(need.request, need.host))
        if entry is None:
            return None
        age = asyncio.get_running_loop().time() - entry.stored_at
        if not 0 <= age <= self.max_age:
            return None
        stream = Received((entry.body,))
        return Answer(
            httpx.Response(entry.status, headers=entry.headers, stream=stream), age
        )

    def reset(self) -> None:
        self._memory.clear()


def _no_store(message: httpx.Request | httpx.Response) -> bool:
    return b"no-store" in header(message.headers, b"cache-control")


def _key(request: httpx.Request, host: Host) -> bytes:
    """Any header may be what tells users apart, so all count but the tracing ones."""
    headers = [(k, v) for _, k, v in request.headers._list if k not in _TRACING]
    headers.sort(key=lambda pair: pair[0])
    extensions = request.extensions
    label = getattr(extensions.get("resilience"), "_given", {}).get("partition")
    asker = (host.identity, extensions.get("sni_hostname"), label)
    digest = hashlib.sha256(
        repr((asker, request.method, str(request.url), headers)).encode()
    )
    digest.update(raw_body(request) or b"")
    return digest.digest()
