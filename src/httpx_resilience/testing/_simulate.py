"""The real stack against a made-up upstream, on virtual time."""

import asyncio
import contextvars
import dataclasses
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from .. import _checks
from .._events import logger
from .._fallbacks.failover import Failover
from .._fallbacks.last_good import LastGood
from .._fallbacks.static import Static
from .._settings.computed import Computed
from .._settings.policy import Policy
from .._settings.provider import Provider
from .._transport import ResilientTransport
from ._faults import Outage
from ._report import Report, summarize
from ._traffic import drive
from ._virtual import make_virtual, seeded_jitter
from ._visit import Answer, Visit, afresh, check_answer, faults_in

_URL = httpx.URL("http://upstream.invalid/")
_MOST_CALLS = 1_000_000
_LONGEST = 7 * 86_400
_DEFAULT_TIMEOUT = httpx.Timeout(5)
_one_at_a_time = threading.Lock()  # There is one generator of jitter.


def simulate(
    policy: Policy,
    upstream: Answer,
    rate: float,
    duration: float,
    *,
    seed: int = 0,
    timeout: httpx.Timeout | float | None = _DEFAULT_TIMEOUT,
) -> Report:
    """Send GETs through a policy to a made-up upstream, and report how they fared.

    The calls arrive at random, whether or not earlier ones have ended. The policy and
    the upstream are left as they were. Needs the extra `testing` or `plot`.

    Args:
        policy: The policy to try. The target of a `Failover` answers at once.
        upstream: A fault, such as `Outage(60, 120, Hung(), then=Slow(0.05))`.
        rate: Calls a second, on average.
        duration: Seconds of traffic: at most a week, and a million calls.
        seed: The same seed gives the same report.
        timeout: The client's httpx timeout.
    """
    _checks.instance("policy", policy, Policy)
    check_answer("upstream", upstream)
    _checks.number("rate", rate)
    _checks.number("duration", duration)
    _checks.count("seed", seed, minimum=0)
    if duration > _LONGEST or rate * duration > _MOST_CALLS:
        raise ValueError(
            f"A simulation takes at most a week and {_MOST_CALLS:,} calls, "
            f"not {duration!r} s at {rate!r} a second"
        )
    if timeout is not None and not isinstance(timeout, httpx.Timeout):
        _checks.number("timeout", timeout)
    providers = [_stand_in(p) for p in policy._given.get("fallback") or ()]
    transport = ResilientTransport(
        default=dataclasses.replace(policy, fallback=providers),
        transport=_Upstream(afresh(upstream, seed)),
    )
    outages = [(f.start, f.end) for f in faults_in(upstream) if isinstance(f, Outage)]

    async def run() -> Report:
        async with transport:
            log = await drive(
                transport, _URL, rate, duration, seed, httpx.Timeout(timeout)
            )
        return summarize(log, sorted(set(outages)))

    if asyncio._get_running_loop() is None:
        return _run_virtually(run, seed)
    # A notebook or an async test: this thread's loop is taken.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_run_virtually, run, seed).result()


def _stand_in(provider: Provider) -> Provider:
    if type(provider) is LastGood:
        return dataclasses.replace(provider)  # With an empty store of its own.
    if type(provider) in (Static, Computed, Failover):
        return provider
    # An outbox would deliver its real requests to the made-up upstream.
    raise ValueError(
        f"simulate cannot use {type(provider).__name__}, whose data is real: "
        "put a Static in its place"
    )


def _run_virtually(run: Callable[[], Coroutine[Any, Any, Report]], seed: int) -> Report:
    thread = threading.get_ident()

    def is_real(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or record.levelno >= logging.ERROR

    # With a factory, the runner leaves the thread's own event loop as it is.
    runner = asyncio.Runner(debug=False, loop_factory=asyncio.SelectorEventLoop)
    with _one_at_a_time, seeded_jitter(seed), runner:
        make_virtual(runner.get_loop(), noop_cycles=0)
        logger.addFilter(is_real)
        try:
            # A new context, so that a `deadline()` block round us has no say.
            return runner.run(run(), context=contextvars.Context())
        finally:
            logger.removeFilter(is_real)


class _Upstream(httpx.AsyncBaseTransport):
    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        visit = Visit(request, request.extensions["timeout"], 0)
        return await visit.ask(self._answer if request.url.host == _URL.host else None)
