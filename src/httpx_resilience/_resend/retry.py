"""Another attempt after a failed one."""

import asyncio
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from email.utils import mktime_tz, parsedate_tz

import httpx

from .._errors import Rejected
from .._events import Retried
from .._messages import header
from .._settings.protections import Retry, pause
from .._timers import whole_microseconds
from .._upstreams.body import Body, discard
from .._upstreams.call import Call
from .._upstreams.outcomes import BAD_REQUEST, causes

_LONGEST_RETRY_AFTER = 60.0

Result = httpx.Response | httpx.TransportError


async def retried(
    call: Call, retry: Retry, once: Callable[[Call, bool], Awaitable[httpx.Response]]
) -> httpx.Response:
    last: Result | None = None
    try:
        for number in range(1, retry.attempts + 1):
            made = call.attempts
            # The last response is kept in case this attempt is refused. If that one
            # still holds a slot, queueing could mean waiting for ourselves.
            holds_slot = isinstance(getattr(last, "stream", None), Body)
            try:
                result: Result = await once(call, not holds_slot)
            except httpx.TransportError as error:
                result = error
            unsent = call.attempts == made or isinstance(result, Rejected)
            if last is None or not unsent:
                _drop(last)
                last = result
            del result
            if unsent or number == retry.attempts:
                break
            delay = _delay(call, retry, last, number)
            if delay is None:
                break
            partition = call.partition
            partition.retries += 1
            if partition.listeners:
                partition.emit(Retried(partition.name, number + 1, delay))
            await asyncio.sleep(delay)
        if isinstance(last, Exception):
            raise last
        assert last is not None
        return last
    except BaseException:
        _drop(last)
        raise
    finally:
        last = None  # An error's traceback holds this frame.


def _drop(result: Result | None) -> None:
    if isinstance(result, httpx.Response):
        discard(result)


def _delay(call: Call, retry: Retry, result: Result, number: int) -> float | None:
    """The pause before another attempt, or `None` if there is to be none."""
    status, asked = None, 0.0
    if isinstance(result, httpx.Response):
        status = result.status_code
        if status not in retry.statuses:
            return None
        asked = retry_after(result) or 0.0
    elif isinstance(result, BAD_REQUEST):
        return None
    elif any(isinstance(e, ssl.SSLCertVerificationError) for e in causes(result)):
        return None  # The next handshake would show the same certificate.
    if asked > _LONGEST_RETRY_AFTER or not call.may_resend(status):
        return None

    delay = whole_microseconds(max(asked, pause(retry.backoff, number - 1)))
    now, circuit = call.alarms.loop.time(), call.partition.circuit
    if now + delay >= call.deadline():
        return None
    if circuit.refusing and (circuit.forced or circuit.cooldown_left(now) > delay):
        return None
    return delay if call.partition.budget.spend(retry.budget, now) else None


def retry_after(response: httpx.Response) -> float | None:
    """The seconds that `Retry-After` asks for, if it is there and well formed."""
    value = header(response.headers, b"retry-after").decode("latin-1").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        date = parsedate_tz(value)
        return date and max(0.0, mktime_tz(date) - time.time())
    except (ValueError, OverflowError):
        return None
