"""What is measured."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import httpx

import httpx_resilience as hr

from .servers import LONG_HEADERS, MANY_HEADERS

KIB, MIB = 2**10, 2**20

OURS, STOCK, NULL = "ours", "stock httpx", "null transport"
ADAPTER, AIOHTTP = "httpx over aiohttp", "bare aiohttp"
CLIENTS = (OURS, STOCK, ADAPTER, AIOHTTP, NULL)
_HTTPX_ONLY = (OURS, STOCK, NULL)

OURS_RETRYING = "ours, with `Retry` and `Static`"
TENACITY, HYX, AIOBREAKER = "tenacity and purgatory", "hyx", "aiobreaker"


@dataclass(frozen=True)
class Row:
    name: str
    label: str
    in_flight: int = 100
    peers: tuple[str, ...] = CLIENTS
    route: str = "plain"  # Or tls, h2, proxy, connect, socks, hung.
    location: str = "file"  # One of nginx's. A request to "upload" is a POST.
    size: int = KIB
    streamed: bool = False
    headers: dict[str, str] | None = None
    hosts: int = 1
    slots: int | None = None  # If given, the other calls in flight wait in a queue.
    deadline: float | None = None  # If given, every call must run into it.
    uvloop: bool = False
    direct: bool = False  # Calls the transport itself, with no client above it.

    # These apply to our transport only. The peers make the plain request.
    policy: dict | Callable[..., dict] = field(default_factory=dict)  # Given the job.
    transport: dict = field(default_factory=dict)
    patterns: int = 0
    own_policy: bool = False
    state: str | None = None  # Brought about first: open, full or spent.
    failing: bool = False  # nginx answers 503.
    refusal: type[Exception] | None = None
    provider: type | None = None  # The one that must answer.

    def tiny(self):
        """The same path through the code, at a size that says nothing about speed."""
        return replace(
            self,
            in_flight=min(self.in_flight, 3),
            size=min(self.size, 128 * KIB),
            hosts=min(self.hosts, 3),
            patterns=min(self.patterns, 3),
            slots=self.slots and 1,
            deadline=self.deadline and 0.05,
        )


def _with(name, label, policy=None, **fields):
    """A row for a feature that the other clients lack."""
    return Row(name, label, peers=_HTTPX_ONLY, policy=policy or {}, **fields)


def _fallback(name, kind, make, **fields):
    return _with(
        name,
        f"`{kind.__name__}` answers for an open circuit",
        lambda job: {"fallback": make(job)},
        state="open",
        provider=kind,
        **fields,
    )


def _static(job):
    return hr.Static(content=job.answer, headers=job.head)


def _computed(job):
    return hr.Computed(
        lambda request, cause: httpx.Response(200, content=job.answer, headers=job.head)
    )


def _failover(job):
    return hr.Failover(job.site.origin("plain", host=1))


def _outbox(job):
    return hr.Outbox(job.site.folder / "outbox.db")


HEADLINE = [
    Row("get", "1 KiB GET, 100 in flight"),
    Row("one", "1 KiB GET, 1 in flight", 1),
    Row("tls", "1 KiB GET over TLS, 100 in flight", route="tls"),
    Row("get-10m", "10 MiB GET, 1 in flight", 1, size=10 * MIB),
]

PROTECTION = Row(
    "protection",
    "Protection alone",
    1,
    (OURS, OURS_RETRYING, TENACITY, HYX, AIOBREAKER, NULL),
    direct=True,
)

_UPLOAD = {"location": "upload"}
_BODIES = [
    Row("get-64k", "64 KiB GET", size=64 * KIB),
    Row("get-1m", "1 MiB GET, 10 in flight", 10, size=MIB),
    Row("get-100m", "100 MiB GET, 1 in flight", 1, size=100 * MIB),
    Row("chunked", "1 KiB GET, chunked", location="chunked"),
    Row(
        "chunked-10m",
        "10 MiB GET, chunked, 1 in flight",
        1,
        location="chunked",
        size=10 * MIB,
    ),
    Row(
        "stream-100m",
        "100 MiB GET, streamed, 1 in flight",
        1,
        size=100 * MIB,
        streamed=True,
    ),
    Row("post", "1 KiB POST", **_UPLOAD),
    Row("post-1m", "1 MiB POST, 10 in flight", 10, size=MIB, **_UPLOAD),
    Row("post-100m", "100 MiB POST, 1 in flight", 1, size=100 * MIB, **_UPLOAD),
    Row(
        "post-stream",
        "10 MiB POST in 64 KiB chunks, 1 in flight",
        1,
        size=10 * MIB,
        streamed=True,
        **_UPLOAD,
    ),
    Row(
        "many-headers",
        "50 more headers each way",
        location="many",
        headers=MANY_HEADERS,
    ),
    Row(
        "long-headers",
        "16 KB of headers each way",
        location="long",
        headers=LONG_HEADERS,
    ),
]

_CONNECTIONS = [
    Row("tls-one", "TLS, 1 in flight", 1, route="tls"),
    Row("tls-10m", "TLS, 10 MiB, 1 in flight", 1, route="tls", size=10 * MIB),
    Row("new", "A new connection each time, 10 in flight", 10, location="close"),
    Row(
        "new-tls",
        "A new TLS connection each time, 10 in flight",
        10,
        route="tls",
        location="close",
    ),
    Row("h2", "HTTP/2", peers=_HTTPX_ONLY, route="h2"),
    Row("h2-10m", "HTTP/2, 10 MiB, 1 in flight", 1, _HTTPX_ONLY, "h2", size=10 * MIB),
    Row("proxy", "HTTP proxy", route="proxy"),
    Row("connect", "TLS through a CONNECT proxy", route="connect"),
    Row("socks", "SOCKS5 proxy", peers=_HTTPX_ONLY, route="socks"),
    Row("uvloop", "uvloop", uvloop=True),
    Row("uvloop-one", "uvloop, 1 in flight", 1, uvloop=True),
    Row("uvloop-tls", "uvloop, TLS", route="tls", uvloop=True),
]

_SCALE = [
    Row("flight-10", "10 in flight", 10),
    Row("flight-1000", "1,000 in flight", 1000),
    Row("hosts-1000", "1,000 hosts", hosts=1000),
    Row(
        "hosts-10000",
        "10,000 hosts, a new connection each time",
        hosts=10_000,
        location="close",
    ),
    _with("patterns-1", "1 pattern", patterns=1),
    _with("patterns-1000", "1,000 patterns", patterns=1000),
    Row("queue", "10,000 calls queue for 100 slots", 10_000, slots=100),
    Row(
        "expiry",
        "10,000 calls expire behind a hung upstream",
        10_000,
        CLIENTS[:-1],
        "hung",
        slots=100,
        deadline=2,
        # An open circuit would send the queue away before it expires.
        policy={"breaker": hr.Breaker(enforce=False)},
    ),
]

_AT_ONCE = hr.Retry(attempts=2, backoff=0, budget=None)
_FEATURES = [
    _with("deadline", "A named deadline", {"deadline": 10}),
    _with("own-policy", "A new `Policy` on each request", own_policy=True),
    _with("listener", "A listener", transport={"listeners": [lambda event: None]}),
    _with(
        "rate-limit",
        "`RateLimit`, not reached",
        {"rate_limit": hr.RateLimit(rate=1e6, burst=1000)},
    ),
    _with("retry", "`Retry`, not needed", {"retry": hr.Retry()}),
    _with(
        "retried",
        "`Retry`, two attempts for each call",
        {"retry": _AT_ONCE, "breaker": hr.Breaker(enforce=False)},
        failing=True,
    ),
    _with("hedge", "`Hedge`, not needed", {"hedge": hr.Hedge(after=10)}),
    _with(
        "hedged",
        "`Hedge` at once, 10 in flight",
        {"hedge": hr.Hedge(after=0), "retry": _AT_ONCE},
        in_flight=10,
    ),
    _with(
        "static-unused", "`Static`, not needed", lambda job: {"fallback": _static(job)}
    ),
    _with(
        "last-good-storing",
        "`LastGood`, storing each answer",
        lambda job: {"fallback": hr.LastGood()},
    ),
]

_OUTAGES = [
    _with(
        "refused-open",
        "Refused by an open circuit",
        state="open",
        refusal=hr.CircuitOpen,
    ),
    _with(
        "refused-full",
        "Refused by a full bulkhead",
        {"bulkhead": hr.Bulkhead(limit=1, queue=0)},
        state="full",
        refusal=hr.BulkheadFull,
    ),
    _with(
        "refused-rate",
        "Refused by a rate limit",
        {"rate_limit": hr.RateLimit(rate=1e-6, burst=1)},
        state="spent",
        refusal=hr.RateLimited,
    ),
    _fallback("static", hr.Static, _static),
    _fallback("computed", hr.Computed, _computed),
    _fallback("last-good", hr.LastGood, lambda job: hr.LastGood()),
    _fallback("failover", hr.Failover, _failover),
    _fallback("outbox", hr.Outbox, _outbox, **_UPLOAD),
]

TABLES = {
    "headline": HEADLINE,
    "protection": [PROTECTION],
    "bodies": _BODIES,
    "connections": _CONNECTIONS,
    "scale": _SCALE,
    "features": _FEATURES,
    "outages": _OUTAGES,
}
ROWS = {row.name: row for rows in TABLES.values() for row in rows}
