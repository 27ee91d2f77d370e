"""An adaptive bulkhead before a model upstream, with no event loop.

Through a client, the hundreds of thousands of calls that these stories take would last
minutes.
"""

import heapq
import itertools
import random
from collections import deque
from statistics import fmean

from httpx_resilience._guards.adaptive import AdaptiveLimit

UNLOADED = 0.1


class Simulation:
    """Attributes may be changed between runs."""

    def __init__(self, seed=0, maximum=100, **attributes):
        self.workers = 100
        self.callers = 1000  # Each makes its next call as soon as it can.
        self.service = lambda random: UNLOADED * random.uniform(0.9, 1.1)
        self.sheds = False  # Fails its excess at once, where it would queue it.
        self.failure_rate = 0
        vars(self).update(attributes)
        self.adaptive = AdaptiveLimit(4, maximum)
        self.now = 0
        self._random = random.Random(seed)
        self._events, self._order = [], itertools.count()
        self._queue = deque()
        self._busy = self._in_flight = 0

    @property
    def limit(self):
        return self.adaptive.limit

    def run(self, seconds):
        """Sets `throughput`, `latency`, `failing` and `limits` for this stretch."""
        end, latencies, failures, self.limits = self.now + seconds, [], 0, []
        self._send()
        while self._events[0][0] < end:
            self.now, _, began, worked = heapq.heappop(self._events)
            latency = self.now - began
            failed = not worked or self._random.random() < self.failure_rate
            failures += failed
            if not failed:
                latencies.append(latency)
            full = self._in_flight >= self.limit
            self.adaptive.record(latency, failed, self._in_flight, self.now, full)
            self.limits.append(self.limit)
            self._in_flight -= 1
            self._busy -= worked
            self._send()
        self.now = end
        self.throughput = len(latencies) / seconds
        self.latency = fmean(latencies or [0])
        self.failing = failures / (len(self.limits) or 1)
        return self

    def block(self, seconds):
        """The caller's loop stops, and then reads every answer at once."""
        self.now += seconds
        self._events = sorted((self.now, *event[1:]) for event in self._events)

    def _send(self):
        while self._in_flight < min(self.limit, self.callers):
            self._in_flight += 1
            if self.sheds and self._busy + len(self._queue) >= self.workers:
                self._finish(0.01, self.now, worked=False)
            else:
                self._queue.append(self.now)
        while self._queue and self._busy < self.workers:
            self._busy += 1
            self._finish(self.service(self._random), self._queue.popleft(), worked=True)

    def _finish(self, after, began, worked):
        event = (self.now + after, next(self._order), began, worked)
        heapq.heappush(self._events, event)
