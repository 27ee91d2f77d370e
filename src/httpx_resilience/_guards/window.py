"""Counts over the recent past."""

import math
from collections import deque

_BUCKETS = 10


class Window:
    """How many things happened in the last `span` seconds, and how many were marked.

    Whoever adds to `total` or `marked` calls `advance` first.
    """

    __slots__ = ("span", "total", "marked", "bucket_ends", "_counted", "_buckets")

    def __init__(self, span: float) -> None:
        self.span = span
        self.total = 0
        self.marked = 0
        self.bucket_ends = -math.inf
        self._counted = (0, 0)  # The part of the sums that lies in finished buckets.
        self._buckets: deque[tuple[float, int, int]] = deque()

    def advance(self, now: float) -> None:
        if now < self.bucket_ends:
            return
        buckets, (total, marked) = self._buckets, self._counted
        buckets.append((self.bucket_ends, self.total - total, self.marked - marked))
        self.bucket_ends = now + self.span / _BUCKETS
        while buckets and buckets[0][0] <= now - self.span:
            _, total, marked = buckets.popleft()
            self.total -= total
            self.marked -= marked
        self._counted = (self.total, self.marked)
