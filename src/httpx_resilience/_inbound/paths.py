"""What a request's path decides: its priority, or that it is the health check."""

from collections.abc import Mapping

from .. import _checks
from .._scopes import Priority
from .._settings.patterns import Segments, longest_prefix, segments


class Paths:
    __slots__ = ("_priorities", "_health", "_depth")

    def __init__(
        self, priorities: Mapping[str, Priority] | None, health: str | None
    ) -> None:
        priorities = {} if priorities is None else priorities
        _checks.instance("LoadShedder.priorities", priorities, Mapping)
        self._priorities: dict[Segments, Priority | None] = {}
        for path, priority in priorities.items():
            prefix = _parse("A prefix in LoadShedder.priorities", path)
            _checks.instance(f"LoadShedder.priorities[{path!r}]", priority, Priority)
            if prefix in self._priorities:
                raise ValueError(f"The prefix {path!r} repeats an earlier one")
            self._priorities[prefix] = priority
        self._priorities.setdefault((), None)
        self._health = None if health is None else _parse("LoadShedder.health", health)
        # One segment more than the health path has tells it from the paths below it.
        self._depth = max(len(self._health or ()) + 1, *map(len, self._priorities))

    def look_up(self, path: str) -> tuple[bool, Priority | None]:
        """Whether it is the health path, and the priority that it was given, if any."""
        parts = segments(path, self._depth)
        return parts == self._health, longest_prefix(self._priorities, parts)


def _parse(field: str, path: str) -> Segments:
    _checks.instance(field, path, str)
    if not path.strip() or "://" in path or any(mark in path for mark in "*{?"):
        raise ValueError(f"{field} must be a plain path, like '/a/b', not {path!r}")
    return segments(path.strip())
