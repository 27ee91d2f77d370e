"""What a simulation found."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._events import State
from ._traffic import Called, Log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Span = tuple[float, float]

_MOST_STEPS = 120
_CALLS_IN_A_STEP = 50  # With fewer, a timeline is mostly noise.


@dataclass(frozen=True, kw_only=True)
class Tally:
    """The calls that began in some span of time. Each had one of four results.

    Attributes:
        start: When the span begins, in seconds.
        end: When it ends.
        calls: All of them.
        good: Those that the upstream answered, with neither a failure nor a 429.
        fallbacks: Those that a provider answered.
        refusals: Those that raised `Rejected`.
        errors: Those that got any other error, a failure status or a 429.
        attempts: The load on the upstream, with retries, hedges and probes.
        peak_in_flight: The most attempts in flight that a new call found.
        peak_queued: The longest queue that a new call found.
        p50: The median seconds that a caller waited, whatever its result.
        p95: The 95th percentile.
        p99: The 99th percentile. All three are `None` if there was no call.
    """

    start: float
    end: float
    calls: int
    good: int
    fallbacks: int
    refusals: int
    errors: int
    attempts: int
    peak_in_flight: int
    peak_queued: int
    p50: float | None
    p95: float | None
    p99: float | None


@dataclass(frozen=True, kw_only=True)
class Report(Tally):
    """The `Tally` of a whole simulation, and what the circuit did. Print it or plot it.

    Attributes:
        openings: How often the circuit went from closed to open.
        time_to_open: Seconds from the start of the first `Outage`, or of a run without
            one, until the circuit was open. `None` if it did not open.
        time_to_recover: Seconds from the end of that outage, or else from the opening,
            until the circuit was closed. `None` if it did not open, or stayed open.
        outages: The start and end of each `Outage`.
        open_spans: When the circuit opened and closed. An end may be infinite.
        timeline: A tally for each of up to 120 equal steps.
    """

    openings: int
    time_to_open: float | None
    time_to_recover: float | None
    outages: tuple[Span, ...] = field(repr=False)
    open_spans: tuple[Span, ...] = field(repr=False)
    timeline: tuple[Tally, ...] = field(repr=False)

    def __str__(self) -> str:
        def counted(count: int) -> str:
            return f"{count:,} ({count / (self.calls or 1):.1%})"

        latency = " / ".join(map(_seconds, (self.p50, self.p95, self.p99)))
        rows = {
            "calls": f"{self.calls:,} in {self.end:g} s",
            "good": counted(self.good),
            "fallbacks": counted(self.fallbacks),
            "refusals": counted(self.refusals),
            "errors": counted(self.errors),
            "attempts": counted(self.attempts),
            "peak in flight": self.peak_in_flight,
            "peak queued": self.peak_queued,
            "p50 / p95 / p99": latency,
            "openings": self.openings,
            "time to open": _seconds(self.time_to_open),
            "time to recover": _seconds(self.time_to_recover),
        }
        return "\n".join(f"{name:<17}{value}" for name, value in rows.items())

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, title: str = ""
    ) -> "Figure":
        """Draw the timeline, and save it if given a `path`. Needs the extra `plot`."""
        from ._plot import draw

        figure = draw(self, title)
        if path is not None:
            figure.savefig(path)
        return figure


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f} s"


def summarize(log: Log, outages: Sequence[Span]) -> Report:
    spans = _open_spans(log.states)
    to_open = to_recover = None
    start, end = outages[0] if outages else (0, None)
    if since := [span for span in spans if span[1] > start]:
        opened = since[0][0]
        to_open = round(max(0.0, opened - start), 6)
        end = opened if end is None else end
        closed = next((b for a, b in since if a <= max(end, opened) < b), end)
        to_recover = None if closed == math.inf else round(closed - end, 6)
    return Report(
        **vars(_tally(0, log.duration, log.calls, len(log.attempts))),
        openings=len(spans),
        time_to_open=to_open,
        time_to_recover=to_recover,
        outages=tuple(outages),
        open_spans=tuple(spans),
        timeline=_timeline(log),
    )


def _open_spans(states: Sequence[tuple[float, State]]) -> list[Span]:
    spans: list[Span] = []
    was_closed = True
    for at, state in states:
        if state == "closed":
            spans[-1] = (spans[-1][0], at)
        elif was_closed:
            spans.append((at, math.inf))
        was_closed = state == "closed"
    return spans


def _timeline(log: Log) -> tuple[Tally, ...]:
    steps = max(1, min(_MOST_STEPS, len(log.calls) // _CALLS_IN_A_STEP))
    width = log.duration / steps

    def step_of(at: float) -> int:
        return min(steps - 1, int(at / width))

    calls: list[list[Called]] = [[] for _ in range(steps)]
    for call in log.calls:
        calls[step_of(call.at)].append(call)
    attempts = Counter(step_of(at) for at in log.attempts if at < log.duration)
    return tuple(
        _tally(step * width, (step + 1) * width, calls[step], attempts[step])
        for step in range(steps)
    )


def _tally(start: float, end: float, calls: Sequence[Called], attempts: int) -> Tally:
    results = Counter(call.result for call in calls)
    latencies = sorted(call.latency for call in calls)

    def percentile(rank: int) -> float | None:
        index = math.ceil(len(latencies) * rank / 100) - 1
        return round(latencies[index], 6) if latencies else None

    return Tally(
        start=start,
        end=end,
        calls=len(calls),
        good=results["good"],
        fallbacks=results["fallbacks"],
        refusals=results["refusals"],
        errors=results["errors"],
        attempts=attempts,
        peak_in_flight=max((call.in_flight for call in calls), default=0),
        peak_queued=max((call.queued for call in calls), default=0),
        p50=percentile(50),
        p95=percentile(95),
        p99=percentile(99),
    )
