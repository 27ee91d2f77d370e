"""Asking each provider in turn, within the time that the call has left."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import httpx

from .._errors import FailureStatus, Unconfirmed
from .._events import FallbackUsed
from .._messages import FETCHES, READS, UNWELL, preview
from .._resend import send
from .._scopes import Scope
from .._settings.provider import Answer, Need, Provider, Station
from .._timers import whole_microseconds
from .._upstreams.body import discard
from .._upstreams.call import Call
from .._upstreams.outcomes import BAD_REQUEST, causes

_GRACE = 0.25
_DEGRADED = "resilience.degraded"


@dataclass(slots=True)
class Degraded:
    """Why a response came from a provider.

    Attributes:
        provider: The provider that answered.
        cause: What went wrong. For a status it is an `httpx.HTTPStatusError`.
        age: The seconds since the data was stored, if it was.
    """

    provider: Provider
    cause: Exception
    age: float | None


def degraded(response: httpx.Response) -> Degraded | None:
    """How a fallback came to answer, or `None` for the upstream's own response."""
    mark: Degraded | None = response.extensions.get(_DEGRADED)
    for earlier in response.history:
        if mark is None and earlier.has_redirect_location:
            mark = earlier.extensions.get(_DEGRADED)
    return mark


class ChainStation(Station, Protocol):
    def call(self, request: httpx.Request) -> Call:
        ...

    def adopt(self, provider: Provider) -> None:
        ...


async def with_fallback(call: Call, station: ChainStation) -> httpx.Response:
    request, own = call.request, call.own_fallback
    providers = []
    for provider in call.plan.fallback:
        if not provider.accepts(request, own):
            continue
        providers.append(provider)
        if own:
            station.adopt(provider)
        call.prepared = provider.prepare(call.prepared)
        if provider.needs_time and request.method in FETCHES:
            call.saves_time = True
    if not providers:
        return await send(call)

    try:
        response = await send(call)
    except httpx.TransportError as error:
        if isinstance(error, BAD_REQUEST):
            raise
        error.request = request
        answer = await _Chain(call, station).ask(providers, error)
        if answer is None:
            raise
        return answer

    answer = None
    try:
        for provider in providers:
            provider.observe(request, response, station)
        if UNWELL in response.extensions:
            message = f"{call.partition.name} answered {response.status_code}"
            seen = preview(response, request)
            cause = FailureStatus(message, request=request, response=seen)
            answer = await _Chain(call, station).ask(providers, cause)
    except BaseException:
        discard(response)
        raise
    if answer is None:
        return response
    discard(response)
    return answer


class _Chain:
    __slots__ = ("_call", "_station", "_expires", "_latest")

    def __init__(self, call: Call, station: ChainStation) -> None:
        self._call = call
        self._station = station
        self._expires = call.expires + call.slack + _GRACE
        # How a write fared when a provider was the first to send it. The original error
        # would say that nothing was sent, which has stopped being true.
        self._latest: httpx.Response | httpx.TransportError | None = None

    async def ask(
        self, providers: Sequence[Provider], cause: Exception
    ) -> httpx.Response | None:
        call = self._call
        try:
            for provider in providers:
                need = Need(
                    call.request,
                    call.prepared,
                    cause,
                    call.sent > 0,
                    self._send,
                    self._station,
                )
                try:
                    answer = await (
                        provider.answer(need)
                        if provider.instant
                        else self._in_time(provider, need)
                    )
                except Unconfirmed:
                    raise  # It may yet be sent, which the original error could deny.
                except httpx.HTTPError:
                    continue
                except Exception as bug:
                    raise bug from (bug.__cause__ or cause)
                if answer is not None:
                    return self._mark(answer, provider, cause)
            if isinstance(self._latest, Exception):
                raise self._latest
            response, self._latest = self._latest, None
            return response
        finally:
            if isinstance(self._latest, httpx.Response):
                discard(self._latest)
            self._latest = None

    async def _in_time(self, provider: Provider, need: Need) -> Answer | None:
        call, until = self._call, self._expires
        if call.scope is not None:
            until = min(until, call.scope.tightest().expires + call.slack)
        left = until - call.alarms.loop.time()
        if left <= 0:
            return None
        with Scope(until, left):
            if not provider.interruptible or until == math.inf:
                return await provider.answer(need)
            try:
                async with asyncio.timeout_at(whole_microseconds(until)) as limit:
                    return await provider.answer(need)
            except TimeoutError:
                if not limit.expired():
                    raise
                return None

    async def _send(self, request: httpx.Request) -> httpx.Response:
        """Raises unless the answer is a good one."""
        call, other = self._call, self._station.call(request)
        # The caller's own headers decide on resending, not those that a provider added.
        other.request = call.request
        # It is still the same call, whatever the policy of the other origin says.
        other.priority = call.priority
        if call.timeouts is not call.request.extensions.get("timeout"):
            other.timeouts = call.timeouts  # Raised to match its deadline.
        if other.plan.streaming != call.plan.streaming:
            other.plan = other.plan.under({"streaming": call.plan.streaming})
        if self._expires < other.expires:
            other.expires, other.budget = self._expires, call.budget
        first_write = not call.sent and request.method not in READS
        try:
            response = await send(other)
        except httpx.TransportError as error:
            if first_write and other.sent:
                self._latest = error
            raise
        finally:
            call.sent += other.sent
        if UNWELL not in response.extensions:
            return response
        if first_write:
            self._latest = response
        else:
            discard(response)
        raise httpx.HTTPError(f"{other.partition.name} answered {response.status_code}")

    def _mark(
        self, answer: Answer, provider: Provider, cause: Exception
    ) -> httpx.Response:
        for link in causes(cause) if cause.__cause__ else (cause,):
            link.__traceback__ = None  # Or the response would keep frames alive.
        response, partition = answer.response, self._call.partition
        mark = Degraded(provider, cause, answer.age)
        response.extensions = {**response.extensions, _DEGRADED: mark}
        partition.fallbacks += 1
        if partition.listeners:
            names = type(provider).__name__, type(cause).__name__
            partition.emit(FallbackUsed(partition.name, *names))
        return response
