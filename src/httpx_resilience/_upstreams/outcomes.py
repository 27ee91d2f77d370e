"""Whether the upstream is to blame for the way that an attempt went."""

import math
from collections.abc import Iterator

import httpx

from .._engines.native.dial import LOCAL_ERRNOS
from .._errors import Rejected
from .._events import Outcome
from .._messages import preview
from .call import Call
from .stopwatch import TICK

FAILURE_STATUSES = frozenset({500, 502, 503, 504, 520, 521, 522, 523, 524, 529})

# The request itself is wrong. No other attempt or provider can put that right.
BAD_REQUEST = (httpx.LocalProtocolError, httpx.UnsupportedProtocol)

_TIMEOUTS = {
    httpx.ConnectTimeout: "connect",
    httpx.WriteTimeout: "write",
    httpx.ReadTimeout: "read",
}


def of_response(call: Call, response: httpx.Response) -> Outcome:
    status = response.status_code
    failed = status in FAILURE_STATUSES
    if call.plan.is_failure is not None:
        try:
            failed = call.plan.is_failure(preview(response, call.prepared))
        except httpx.ResponseNotRead:
            pass  # It wanted a body that was not read ahead, so the status decides.
    return "failure" if failed else "neutral" if status == 429 else "success"


def of_cut(call: Call, waited: float, silence: float = math.inf) -> Outcome:
    """One impatient caller must not open the circuit, and a hung upstream must.

    Latency says nothing of how long a body may take, only of its pauses (`silence`).
    """
    hung = min(waited, silence) + TICK >= call.partition.latency.ample()
    return "failure" if hung or waited + TICK >= call.host_plan.fair_time else "neutral"


def of_error(call: Call, error: BaseException, waited: float) -> Outcome:
    if not isinstance(error, httpx.TransportError) or _is_local(error):
        return "neutral"
    if isinstance(error, httpx.TimeoutException):
        # A mock raises it at once, and stands for a wait of the whole timeout.
        timeout = call.timeouts.get(_TIMEOUTS.get(type(error), "read"))
        return of_cut(call, math.inf if timeout is None else max(waited, timeout))
    return "failure"


def _is_local(error: httpx.TransportError) -> bool:
    if isinstance(error, (*BAD_REQUEST, Rejected, httpx.PoolTimeout)):
        return True
    return any(getattr(e, "errno", None) in LOCAL_ERRNOS for e in causes(error))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that led to it, each once: respx links them in a ring."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
