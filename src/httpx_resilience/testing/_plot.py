"""A report's timeline as a picture."""

from typing import TYPE_CHECKING, Any

from .._extras import needs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ._report import Report

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_RESULTS = {
    "good": "#009e73",
    "fallbacks": "#56b4e9",
    "refusals": "#e69f00",
    "errors": "#d55e00",
}
_LINES = ({"color": "#0072b2"}, {"color": "#cc79a7", "linestyle": "--"})


def draw(report: "Report", title: str) -> "Figure":
    # Not pyplot, which would pick a backend and keep the figure for ever.
    with needs("plot"):
        from matplotlib.figure import Figure
    figure = Figure((8, 5), layout="constrained")
    spans, calls, latency, load = figure.subplots(
        4, sharex=True, height_ratios=[0.7, 3, 2, 2]
    )
    spans.set_title(title, parse_math=False)
    _draw_spans(spans, report)
    _draw_results(calls, report)
    _draw_lines(latency, report, "seconds", {"p50": "p50", "p99": "p99"})
    _draw_lines(
        load, report, "peak", {"peak_in_flight": "in flight", "peak_queued": "queued"}
    )
    for axes in calls, latency, load:
        axes.set_ylim(0, axes.dataLim.ymax * 1.1 if axes.dataLim.ymax > 0 else 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    load.set(xlabel="when the call began (s)", xlim=(0, report.end))
    return figure


def _edges(report: "Report") -> list[float]:
    return [0, *(step.end for step in report.timeline)]


def _draw_spans(axes: Any, report: "Report") -> None:
    rows = [(report.open_spans, _RESULTS["errors"]), (report.outages, "#777777")]
    for row, (spans, colour) in enumerate(rows):
        bars = [(start, min(end, report.end) - start) for start, end in spans]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=colour)
    axes.set_yticks([0, 1], ["circuit open", "outage"])
    axes.set(ylim=(-0.5, 1.5), frame_on=False)
    axes.tick_params(length=0)


def _draw_results(axes: Any, report: "Report") -> None:
    steps, edges = report.timeline, _edges(report)
    width = edges[1]
    below = [0.0] * len(steps)
    for name, colour in _RESULTS.items():
        above = [
            b + getattr(s, name) / width for b, s in zip(below, steps, strict=True)
        ]
        axes.stairs(above, edges, baseline=below, fill=True, color=colour, label=name)
        below = above
    attempts = [step.attempts / width for step in steps]
    axes.stairs(attempts, edges, baseline=None, color="black", label="attempts")
    axes.set_ylabel("a second")


def _draw_lines(axes: Any, report: "Report", unit: str, names: dict[str, str]) -> None:
    for (name, label), style in zip(names.items(), _LINES, strict=True):
        values = [getattr(step, name) for step in report.timeline]
        values = [float("nan") if value is None else value for value in values]
        axes.stairs(values, _edges(report), baseline=None, label=label, **style)
    axes.set_ylabel(unit)
