"""The bound on retries and hedges."""

from .window import Window

_SPAN = 10.0
# A share of a quiet host's few calls would round down to no retry at all.
_FLOOR = 10


class Budget:
    __slots__ = ("_window",)

    def __init__(self) -> None:
        self._window = Window(_SPAN)

    def count_call(self, now: float) -> None:
        self._window.advance(now)
        self._window.total += 1

    def spend(self, share: float | None, now: float) -> bool:
        """Take one extra attempt, if recent ones are within `share` of the calls."""
        window = self._window
        window.advance(now)
        if share is not None and window.marked >= max(_FLOOR, share * window.total):
            return False
        window.marked += 1
        return True
