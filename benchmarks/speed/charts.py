"""The charts of the manual's page."""

import io

from matplotlib.figure import Figure
from PIL import Image

from .report import protection_costs
from .rows import ADAPTER, AIOHTTP, CLIENTS, HEADLINE, NULL, OURS, ROWS, STOCK

_COLOURS = {
    OURS: "#0072b2",
    STOCK: "#d55e00",
    ADAPTER: "#e69f00",
    AIOHTTP: "#009e73",
    NULL: "#999999",
}
_UNIT = "µs of client CPU for each call (less is better)"


def _bars(axes, title, costs, digits=0):
    colours = [_COLOURS.get(peer.partition(",")[0], _COLOURS[NULL]) for peer in costs]
    labels = [peer.replace("`", "") for peer in costs]
    bars = axes.barh(labels, list(costs.values()), color=colours)
    axes.bar_label(bars, [f"{cost:,.{digits}f}" for cost in costs.values()], padding=3)
    axes.set_title(title, fontsize=10, loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _headline(figure, results):
    for axes, row in zip(figure.subplots(2, 2).flat, HEADLINE, strict=True):
        _bars(axes, row.label, results[row.name])


def _protection(figure, results):
    _bars(figure.subplots(), "Protection alone", protection_costs(results), digits=1)


def _scale(figure, results):
    panels = {
        "Calls in flight": ("in_flight", "one", "flight-10", "get", "flight-1000"),
        "Hosts": ("hosts", "get", "hosts-1000"),
    }
    for axes, title in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        field, *names = panels[title]
        steps = [f"{getattr(ROWS[name], field):,}" for name in names]
        for peer in CLIENTS:
            costs = [results[name][peer] for name in names]
            axes.plot(steps, costs, "o-", color=_COLOURS[peer], label=peer)
        axes.set_title(title, fontsize=10, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def draw(results, folder):
    folder.mkdir(exist_ok=True)
    for name, plot, height in (
        ("headline", _headline, 4),
        ("protection", _protection, 2.1),
        ("scale", _scale, 3.4),
    ):
        figure = Figure(figsize=(8.5, height), layout="constrained")
        plot(figure, results)
        figure.suptitle(_UNIT, fontsize=10, x=0.005, ha="left")
        figure.savefig(full := io.BytesIO(), format="png", dpi=100)
        # A palette makes the file a third of the size.
        image = Image.open(full).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
        image.save(folder / f"speed-{name}.png", optimize=True)
