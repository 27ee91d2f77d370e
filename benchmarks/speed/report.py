"""The Markdown tables, and putting them into the manual's page."""

import os
import platform
import re
from importlib.metadata import version

from benchmarks.tables import figures

from .rows import ADAPTER, AIOHTTP, CLIENTS, NULL, OURS, PROTECTION, ROWS, STOCK, TABLES
from .targets import over_floor, verdicts

_LIBRARIES = ("httpx", "httpcore", "aiohttp", "uvloop")
_LIBRARIES += ("tenacity", "purgatory", "hyx", "aiobreaker")


def _table(heads, lines):
    return figures(heads, lines) if lines else ""


def _costs(rows, results):
    rows = [row for row in rows if row.name in results]
    peers = [peer for peer in CLIENTS if any(peer in row.peers for row in rows)]
    lines = []
    for row in rows:
        costs = results[row.name]
        cells = [f"{costs[peer]:,.0f}" if peer in costs else "" for peer in peers]
        lines.append([row.label, *cells, f"{costs[STOCK] / costs[OURS]:.1f}x"])
    return _table(["µs of CPU for each call", *peers, "stock / ours"], lines)


def protection_costs(results):
    costs = results.get(PROTECTION.name, {})
    return {peer: over_floor(costs, peer) for peer in costs if peer != NULL}


def _protection(results):
    lines = [[peer, f"{cost:.1f}"] for peer, cost in protection_costs(results).items()]
    return _table([PROTECTION.label, "µs of CPU for each call"], lines)


def _targets(results):
    lines = [
        [
            target.label,
            f"{'≥' if target.at_least else '≤'} {target.bound:g}",
            f"{ratio:.2f}",
            "yes" if holds else "**no**",
        ]
        for target, ratio, holds in verdicts(results)
    ]
    return _table(["Ratio of CPU for each call", "Target", "Measured", "Holds"], lines)


def _losses(results):
    rivals = (STOCK, ADAPTER, AIOHTTP)
    lines = []
    for name, costs in results.items():
        ratios = [costs[OURS] / costs[peer] if peer in costs else 0 for peer in rivals]
        if max(ratios) > 1:
            cells = [f"{ratio:.2f}x" if ratio > 1 else "" for ratio in ratios]
            lines.append([ROWS[name].label, *cells])
    heads = ["Where ours takes more CPU", *(f"ours / {peer}" for peer in rivals)]
    return _table(heads, lines) or "Ours took the least CPU in every row."


def _machine():
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    return (
        f"Measured on {os.cpu_count()} {platform.machine()} cores under"
        f" {platform.system()}, with Python {platform.python_version()}, {libraries}."
    )


def sections(results):
    """Markdown by the name of its marker in the page."""
    made = {
        name: _protection(results) if PROTECTION in rows else _costs(rows, results)
        for name, rows in TABLES.items()
    }
    made |= {"losses": _losses(results), "targets": _targets(results)}
    return {name: text for name, text in made.items() if text} | {"machine": _machine()}


def rewritten(page, sections):
    """The page's text, with each section between its pair of markers."""
    for name, text in sections.items():
        begin, end = f"<!-- speed:{name} -->", f"<!-- /speed:{name} -->"
        found = re.search(f"{begin}(.*?){end}", page, re.DOTALL)
        if found is None:
            raise SystemExit(f"The page lacks the markers {begin} and {end}")
        page = f"{page[: found.start(1)]}\n\n{text}\n\n{page[found.end(1) :]}"
    return page
