"""A named set of keys on a fleet's server."""

from typing import ClassVar

from .. import _checks
from .fleet import Fleet


class Place:
    """Equal if they name the same keys, so one built for each request adds no work."""

    _kind: ClassVar[str]

    def __init__(self, fleet: Fleet, name: str = "default") -> None:
        kind = type(self).__name__
        if not isinstance(fleet, Fleet):  # Not quoted: a URL may hold a password.
            raise TypeError(f"{kind} takes a Fleet, not a {type(fleet).__name__}")
        _checks.token(f"{kind}.name", name)
        self.fleet = fleet
        self.name = name
        self._key = fleet._key(self._kind, name)
        self._identity = fleet._identity, self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other._identity == self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.fleet!r}, {self.name!r})"
