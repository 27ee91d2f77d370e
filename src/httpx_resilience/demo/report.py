"""The lines that the demo prints."""

import math
from collections.abc import Callable, Iterable, Iterator

from .story import CLIENTS, END, RATE, SLOW_FROM, SLOW_UNTIL, Result, act

Results = dict[str, list[Result]]


def row(label: str, cells: Iterable[str]) -> str:
    return f"{label:<38}" + "".join(f"{cell:>21}" for cell in cells)


def heading(label: str) -> str:
    return row(label, CLIENTS.values())


def progress(results: Results, second: int) -> str:
    """How many checkout calls were answered during the second before this one."""

    def answered(calls: list[Result]) -> int:
        good = _select(calls, "checkout", "answered")
        return sum(second - 1 <= call.started + call.took < second for call in good)

    label = f"{second:>3} s  recommendations {act(second - 1)}"
    return row(label, (str(answered(calls)) for calls in results.values()))


def summary(results: Results) -> Iterator[str]:
    def line(label: str, cell: Callable[[list[Result]], str]) -> str:
        return row(f"  {label}", map(cell, results.values()))

    def share(
        upstream: str, outcome: str, since: int, until: int, within: float = math.inf
    ) -> Callable[[list[Result]], str]:
        def cell(calls: list[Result]) -> str:
            chosen = _select(calls, upstream, outcome, since, until)
            count = sum(call.took <= within for call in chosen)
            return f"{count} of {(until - since) * RATE}"

        return cell

    def p99(upstream: str, since: int, until: int) -> Callable[[list[Result]], str]:
        return lambda calls: _p99(_select(calls, upstream, None, since, until))

    slow = SLOW_FROM, SLOW_UNTIL
    yield heading("Checkout, always healthy")
    yield line("p99 before the trouble", p99("checkout", 0, SLOW_FROM))
    yield line("p99 during it", p99("checkout", *slow))
    yield line("answered during it", share("checkout", "answered", *slow))
    yield line("answered within 1 s", share("checkout", "answered", *slow, within=1))
    yield "Recommendations"
    yield line("p99 while slow", p99("recommendations", *slow))
    yield line(
        "given the fallback while slow", share("recommendations", "fallback", *slow)
    )
    yield line(
        "answered in the last 2 s", share("recommendations", "answered", END - 2, END)
    )


def _select(
    calls: list[Result],
    upstream: str,
    outcome: str | None,
    since: int = 0,
    until: int = END,
) -> list[Result]:
    return [
        call
        for call in calls
        if call.upstream == upstream
        and outcome in (None, call.outcome)
        and since <= call.started < until
    ]


def _p99(calls: list[Result]) -> str:
    times = sorted(call.took for call in calls)
    return (
        f"{times[len(times) * 99 // 100] * 1000:,.0f} ms" if times else "no call ended"
    )
