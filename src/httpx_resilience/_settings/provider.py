"""What a fallback provider is, and what the transport hands to it."""

from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

import httpx

from .. import _checks
from .._events import Event
from .._messages import FETCHES

Send = Callable[[httpx.Request], Awaitable[httpx.Response]]


def partition_label(request: httpx.Request) -> str | None:
    """The label that the request's own policy gives, if any."""
    policy = request.extensions.get("resilience")
    return None if policy is None else policy._given.get("partition")


class Service(Protocol):
    """Background work that lasts until the transport closes or its loop ends."""

    async def aclose(self) -> None:
        ...


S = TypeVar("S", bound=Service)


class Station(Protocol):
    """A transport on one event loop, as its providers see it."""

    @property
    def identity(self) -> str:
        """What tells this caller from another beyond its requests: cert and socket."""

    def service(self, key: Hashable, start: Callable[[], S]) -> S:
        """The service under `key`, started now if it is not running."""

    async def send(self, request: httpx.Request) -> httpx.Response:
        """Make a call through every protection but the fallbacks."""

    def emit(self, event: Event) -> None:
        ...


@dataclass(slots=True)
class Need:
    """A call that went wrong."""

    request: httpx.Request
    prepared: httpx.Request  # The request after every provider's `prepare`.
    cause: Exception
    sent: bool  # Whether any attempt may have reached an upstream.
    send: Send  # Like `Station.send`, within the time that the chain has left.
    station: Station


@dataclass(slots=True)
class Answer:
    response: httpx.Response
    age: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Provider:
    """The base of everything that `Policy(fallback=...)` takes."""

    methods: Collection[str] | None = None

    # Cancelled when the chain's time is up. Others must end by themselves.
    interruptible: ClassVar[bool] = False
    # Needs part of the call's time, so the first attempt must not use it all.
    needs_time: ClassVar[bool] = False

    def __post_init__(self) -> None:
        methods = _checks.methods(f"{type(self).__name__}.methods", self.methods)
        object.__setattr__(self, "methods", methods)

    @property
    def instant(self) -> bool:
        """Whether it answers without waiting, and so even when no time is left."""
        return False

    def accepts(self, request: httpx.Request, own: bool) -> bool:
        """Whether it serves this call. `own`: it was set on the request itself."""
        if self.methods is not None:
            return request.method in self.methods
        return own or request.method in FETCHES

    def start(self, station: Station) -> None:
        """Begin any background work. This may be called again and again."""

    def prepare(self, request: httpx.Request) -> httpx.Request:
        """The request to send in place of this one, which must stay unchanged."""
        return request

    def observe(
        self, request: httpx.Request, response: httpx.Response, station: Station
    ) -> None:
        """See the upstream's own response, without consuming it."""

    async def answer(self, need: Need) -> Answer | None:
        raise NotImplementedError

    def reset(self) -> None:
        """Forget what is held in memory."""
