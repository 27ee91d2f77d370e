"""What an outbox needs from the place that keeps its letters.

Only durations cross this interface, so that each store can keep to one clock.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from ..._settings.provider import Station
from .letter import Letter


class OutboxError(Exception):
    """An outbox's file or server cannot be used. The message says why."""


class Outage(OutboxError):
    """The store's server is away, which has been logged once already."""


class Deposit(NamedTuple):
    letter: Letter
    delay: float  # Until it is due.
    max_bytes: int  # It is declined if the store would hold more with it.


class Verdict(NamedTuple):
    """What becomes of a claimed letter."""

    letter: Letter  # With its attempts and its error brought up to date.
    outcome: Literal["delivered", "postponed", "dead"]
    delay: float = 0


class Store(Protocol):
    """One process's session with a store. Any method may raise `OutboxError`."""

    async def add(self, take: Callable[[], Sequence[Deposit]]) -> list[bool]:
        """Commit what `take` gives, durably. False for each that did not fit.

        `take` is called, on any thread, only when the commit is ready to begin. After
        an `OutboxError` nothing was stored. `Unconfirmed` says that this is unknown.
        """

    async def hasten(self) -> None:
        """Make every waiting letter due."""

    async def upstreams(self) -> list[str]:
        """Those that may have a letter to claim."""

    async def claim(self, wanted: Mapping[str, int], lease: float) -> list[Letter]:
        """Up to so many letters for each upstream, kept from others for `lease`."""

    async def renew(self, letters: Sequence[Letter], lease: float) -> None:
        """Start the lease afresh, on those that this session still holds."""

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        """End claims. Only a delivery counts once another session has the letter."""

    async def release(self) -> None:
        """Give back all that this session has claimed."""

    async def page(self, after: str) -> list[Letter]:
        """Some letters without their bodies, in order of id, from the next one on."""

    async def get(self, name: str) -> Letter | None:
        ...

    async def requeue(self, names: Sequence[str]) -> int:
        """Make these as good as new and due, unless they are claimed. How many were."""

    async def drop(self, names: Sequence[str]) -> int:
        """Delete these. How many there were."""

    async def aclose(self) -> None:
        ...


@runtime_checkable
class Location(Hashable, Protocol):
    """Where letters are kept. Two that are equal name the same letters."""

    def _open_outbox(self, station: Station | None) -> Store:
        """A new session. Without a station it is an operator's, and creates nothing."""
