"""The ratios that the project aims for. `results[row][peer]` is in microseconds."""

from collections.abc import Callable
from typing import NamedTuple

from .rows import ADAPTER, AIOHTTP, NULL, OURS, ROWS, STOCK, TENACITY

# Stock httpx may be ahead by a tenth on these routes.
_LENIENT = ("h2", "socks")


class Target(NamedTuple):
    label: str
    rows: tuple[str, ...]
    ratio: Callable[..., float]  # Given the results of those rows.
    bound: float
    at_least: bool = False


def over_floor(costs, peer):
    return costs[peer] - costs[NULL]


def _lead(name, peer, bound):
    label = f"{ROWS[name].label}: {peer} / ours"
    return Target(label, (name,), lambda c: c[peer] / c[OURS], bound, at_least=True)


def _near_floor(name, bound):
    label = f"{ROWS[name].label}: ours / {NULL}"
    return Target(label, (name,), lambda c: c[OURS] / c[NULL], bound)


def _growth(label, *names):
    def ratio(small, large):
        return large[OURS] / small[OURS] / (large[NULL] / small[NULL])

    return Target(f"Growth {label}: ours / {NULL}", names, ratio, 1.2)


def _worst(label, names, bound):
    def ratio(*all_costs):
        return max(costs[OURS] / costs[STOCK] for costs in all_costs)

    return Target(f"{label}: ours / {STOCK}", tuple(names), ratio, bound)


_WITH_STOCK = [row for row in ROWS.values() if STOCK in row.peers]
TARGETS = [
    _lead("get", STOCK, 4),
    _lead("get", ADAPTER, 2),
    _lead("get", AIOHTTP, 1),
    _lead("one", STOCK, 3),
    _lead("tls", STOCK, 3),
    _lead("get-10m", STOCK, 2.5),
    _lead("get-10m", ADAPTER, 1),
    Target(
        f"Protection alone: ours / {TENACITY}",
        ("protection",),
        lambda costs: over_floor(costs, OURS) / over_floor(costs, TENACITY),
        0.5,
    ),
    _near_floor("refused-open", 1),
    _near_floor("static", 1.2),
    _growth("from 10 to 1,000 in flight", "flight-10", "flight-1000"),
    _growth("from 1 to 1,000 hosts", "get", "hosts-1000"),
    _growth("from 1 to 1,000 patterns", "patterns-1", "patterns-1000"),
    _worst(
        "The worst row of HTTP/2 and SOCKS",
        (row.name for row in _WITH_STOCK if row.route in _LENIENT),
        1.1,
    ),
    _worst(
        "The worst of all other rows",
        (row.name for row in _WITH_STOCK if row.route not in _LENIENT),
        1,
    ),
]


def verdicts(results):
    """Each target whose rows were run, with its ratio and whether it holds."""
    for target in TARGETS:
        if all(name in results for name in target.rows):
            ratio = target.ratio(*(results[name] for name in target.rows))
            holds = ratio >= target.bound if target.at_least else ratio <= target.bound
            yield target, ratio, holds
