"""The errors that the transport adds to httpx's own."""

import re
from typing import Any

import httpx


def _restore(kind: type[Exception], args: Any, state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind, *args)
    error.__dict__.update(state)
    return error


class _Picklable(Exception):
    """Keeps no request, and of a response only the status: they hold credentials."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**vars(self), "_request": None}
        if isinstance(self, httpx.HTTPStatusError):
            state["response"] = httpx.Response(self.response.status_code)
        return _restore, (type(self), self.args, state)


class DeadlineExceeded(_Picklable, httpx.TimeoutException):
    """A call or one of its attempts ran out of time.

    Attributes:
        upstream: The partition's name.
        budget: The seconds that were allowed.
        phase: What the call was doing, such as `"reading the body"`.
    """

    def __init__(
        self, message: str, *, upstream: str = "", budget: float = 0, phase: str = ""
    ) -> None:
        super().__init__(message)
        self.upstream = upstream
        self.budget = budget
        self.phase = phase


class Rejected(_Picklable, httpx.TransportError):
    """The transport refused a call. Nothing of this redirect hop was sent.

    Attributes:
        upstream: The partition's name.
        retry_after: Seconds until another call may be admitted, if that is known.
    """

    def __init__(
        self, message: str, *, upstream: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.upstream = upstream
        self.retry_after = retry_after


class CircuitOpen(Rejected):
    """The upstream's circuit is open."""


class BulkheadFull(Rejected, httpx.PoolTimeout):
    """The partition's queue was full, or no slot came free in time."""


class RateLimited(Rejected):
    """The call could not get a token in time."""


def transport_closed(upstream: str = "") -> Rejected:
    return Rejected("The transport has been closed", upstream=upstream)


class Unconfirmed(_Picklable, httpx.TransportError):
    """An outbox cannot tell whether it stored the request, so it may yet be sent."""


class FailureStatus(_Picklable, httpx.HTTPStatusError):
    """The cause of a fallback when the upstream answered with a failure or a 429."""


def redact(error: BaseException) -> None:
    """Cut from h11's message, and from its causes, the bytes that it quotes."""
    text, *quoted = re.split(r""":? (?:bytearray\(|b['"])""", str(error), maxsplit=1)
    if quoted:
        error.args = (text,)
        error.__cause__ = error.__context__ = None
