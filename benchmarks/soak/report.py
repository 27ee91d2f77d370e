"""The soak's tables."""

from benchmarks.tables import figures

_ENDINGS = {
    "checked": "Checked",
    "cancelled": "Cancelled",
    "failed": "Failed",
    "refused": "Refused",
    "replaced": "`Static`",
    "emfile": "`EMFILE`",
    "opened": "Circuit openings",
}
_GAUGES = ("RSS, MiB", "Python blocks", "Connections", "Other descriptors", "Tasks")


def calls(endings, counts):
    rows = [
        (kind, counts[kind], *(tally[ending] for ending in _ENDINGS))
        for kind, tally in endings.items()
    ]
    return _table(("Upstreams", "Faults", *_ENDINGS.values()), rows)


def gauges(samples):
    before, *rounds, closed = samples
    shown = {"start": before}
    for number in (1, (len(rounds) + 1) // 2, len(rounds)):
        shown[f"after round {number}"] = rounds[number - 1]
    shown["closed"] = closed
    rows = [
        (when, round(s.rss / 2**20), s.blocks, s.connections, s.descriptors, s.tasks)
        for when, s in shown.items()
    ]
    return _table(("When", *_GAUGES), rows)


def _table(titles, rows):
    lines = [(name, *(f"{number:,}" for number in rest)) for name, *rest in rows]
    return figures(titles, lines)
