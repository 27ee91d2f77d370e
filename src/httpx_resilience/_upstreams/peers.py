"""What a transport tells the other workers of a fleet, and asks of them."""

from typing import TYPE_CHECKING, Protocol

from .._guards.breaker import AnyState
from .._guards.rate_limit import TokenBucket
from .._settings.protections import RateLimit
from .._settings.provider import Station

if TYPE_CHECKING:
    from .partition import Partition


class Peers(Protocol):
    """The other workers, as one runtime sees them. No healthy call comes here."""

    def start(self, station: Station) -> None:
        """The loop runs. Until then, only the plain methods are called."""

    async def ready(self) -> None:
        """Wait a moment, the first time only, to learn the fleet's circuits."""

    def bucket(self, name: str, settings: RateLimit) -> TokenBucket:
        """A bucket that fills at this worker's share of a partition's rate."""

    def join(self, partition: "Partition") -> None:
        """A partition is new, or has new settings."""

    def leave(self, partition: "Partition") -> None:
        ...

    def changed(self, partition: "Partition", old: AnyState) -> None:
        """A circuit has changed state, for any reason."""

    def steered(self, partition: "Partition") -> None:
        """A circuit has been forced or reset by hand."""

    def reset(self) -> None:
        """Every circuit is being reset by hand."""

    async def ask_to_probe(self, partition: "Partition", deadline: float) -> None:
        """If a shared cooldown is over, turn half open unless another worker has."""


class BaseFleet:
    """What `ResilientTransport(fleet=...)` takes."""

    def _peers(self) -> Peers:
        raise NotImplementedError
