"""One try at delivering one letter."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import httpx

from ..._errors import Rejected
from ..._messages import UNWELL
from ..._resend.retry import retry_after
from ..._scopes import Priority
from ..._settings.policy import INHERIT, Policy
from ..._settings.protections import pause
from ..._settings.provider import Station, partition_label
from ..._timers import whole_microseconds
from ..._upstreams.outcomes import BAD_REQUEST
from ..credentials import strip_credentials
from .letter import Letter, Opened
from .mocking import MOCKED, refuse_real_network
from .store import Verdict

if TYPE_CHECKING:
    from .provider import Outbox

Restore = Callable[
    [httpx.Request], httpx.Request | None | Awaitable[httpx.Request | None]
]

_WORTH_REPEATING = (401, 408, 409, 429)
# So that the transport's own deadline, which says more, comes first.
_AUTH_GRACE = 1.0


class Report(NamedTuple):
    verdict: Verdict
    # The seconds to leave the upstream alone, if it is in trouble. 0 is unspecified.
    trouble: float | None = None
    bug: Exception | None = None
    unrestored: Sequence[str] = ()  # Credentials that it was delivered without.


async def deliver(
    letter: Letter, opened: Opened, outbox: "Outbox", station: Station
) -> Report:
    if letter.age > outbox.max_age:
        return dead(letter, f"expired after {letter.error or 'no attempt'}")
    if opened.removed and outbox.auth is None:
        # Sent without its credentials it would be refused, or done as nobody.
        letter = letter._replace(error="needs an Outbox with auth=")
        return Report(Verdict(letter, "postponed", outbox.backoff.maximum), 0)

    tried = letter._replace(attempts=letter.attempts + 1)
    request = _addressed(opened.request, letter, outbox)
    # One that had no credentials, as after a redirect, must not be given ours.
    auth = outbox.auth if opened.removed else None
    try:
        response = await _send(request, auth, outbox.deadline, station)
    except Rejected as refusal:
        letter = letter._replace(error=type(refusal).__name__)
        rest = min(refusal.retry_after or 0, outbox.backoff.maximum)
        return Report(Verdict(letter, "postponed"), rest)
    except BAD_REQUEST as error:
        return dead(tried, type(error).__name__)
    except httpx.TransportError as error:
        return _postponed(tried, type(error).__name__, outbox)
    except Exception as bug:
        return _postponed(tried, type(bug).__name__, outbox)._replace(bug=bug)

    status = response.status_code
    # Of the redirects, only 303 says that the request was acted on.
    if (status < 300 or status == 303) and UNWELL not in response.extensions:
        lacked = _unrestored(opened.removed, response) if opened.removed else ()
        return Report(Verdict(tried, "delivered"), unrestored=lacked)
    if 300 <= status < 500 and status not in _WORTH_REPEATING:
        return dead(tried, f"status {status}")
    return _postponed(tried, f"status {status}", outbox, retry_after(response) or 0)


def dead(letter: Letter, why: str) -> Report:
    return Report(Verdict(letter._replace(error=why), "dead"))


def delay(outbox: "Outbox", attempts: int, asked: float) -> float:
    """Until the next attempt, after so many and a `Retry-After` of `asked`."""
    return max(min(asked, outbox.max_age), pause(outbox.backoff, attempts))


def _postponed(letter: Letter, why: str, outbox: "Outbox", asked: float = 0) -> Report:
    letter = letter._replace(error=why)
    verdict = Verdict(letter, "postponed", delay(outbox, letter.attempts, asked))
    return Report(verdict, min(asked, outbox.backoff.maximum))


def _unrestored(removed: list[str], response: httpx.Response) -> list[str]:
    """A name may only look like a credential, and its value have been data."""
    _, found = strip_credentials(response.request)
    restored = {"userinfo", *map(str.lower, found)}  # httpx sends that as a header.
    return [name for name in removed if name.lower() not in restored]


def _addressed(
    request: httpx.Request, letter: Letter, outbox: "Outbox"
) -> httpx.Request:
    """The host's deadline is for callers who wait. A slow upstream never meets it."""
    label = partition_label(request)
    policy = Policy(
        deadline=outbox.deadline,
        attempt_timeout=None,
        retry=None,
        hedge=None,
        streaming=False,
        fallback=outbox,  # Never asked. It has the body read, which saves the socket.
        priority=Priority.OPTIONAL,
        partition=INHERIT if label is None else label,
    )
    guard = {"trace": refuse_real_network} if letter.upstream.endswith(MOCKED) else {}
    request.extensions = {**request.extensions, **guard, "resilience": policy}
    return request


async def _send(
    request: httpx.Request,
    auth: httpx.Auth | Restore | None,
    seconds: float,
    station: Station,
) -> httpx.Response:
    if auth is None:
        response = await station.send(request)
        await response.aclose()
        return response
    extensions = request.extensions
    flow = (
        auth.async_auth_flow(request)
        if isinstance(auth, httpx.Auth)
        else _restored(auth, request)
    )
    limit = asyncio.timeout(whole_microseconds(seconds + _AUTH_GRACE))
    async with limit, contextlib.aclosing(flow):
        request = await anext(flow)
        while True:
            request.extensions = {**extensions, **request.extensions}
            response = await station.send(request)
            response.request = request
            try:
                request = await flow.asend(response)
            except StopAsyncIteration:
                return response
            finally:
                await response.aclose()


async def _restored(
    restore: Restore, request: httpx.Request
) -> AsyncGenerator[httpx.Request, httpx.Response]:
    result = restore(request)
    restored: object = await result if inspect.isawaitable(result) else result
    if restored is not None and not isinstance(restored, httpx.Request):
        raise TypeError(
            "Outbox.auth must return an httpx.Request or None, "
            f"not a {type(restored).__name__}"
        )
    yield restored or request
