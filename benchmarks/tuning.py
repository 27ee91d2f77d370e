"""The tables and plots of docs/tuning.md. All are simulated, so no machine shows."""

import io
from pathlib import Path

from PIL import Image

from benchmarks.tables import print_table
from httpx_resilience import Adaptive, Breaker, Bulkhead, Policy
from httpx_resilience.testing import Capacity, Flaky, Hung, Outage, Slow, simulate

IMAGES = Path(__file__).parent.parent / "docs" / "images"


def seconds(value):
    return "never" if value is None else f"{value:.2f} s"


def share(count, report):
    return f"{count / report.calls:.1%}"


def save(report, name, title):
    """With a palette, which keeps the file small."""
    picture = io.BytesIO()
    report.plot(title=title).savefig(picture)
    with Image.open(picture) as image:
        small = image.convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
        small.save(IMAGES / f"tuning-{name}.png", optimize=True)


def deadlines():
    upstream = Outage(60, 90, Hung(), then=Slow(0.05, p99=0.4))
    rows = []
    for deadline in 0.1, 0.4, 0.8, 4:
        policy = Policy(deadline=deadline)
        healthy = simulate(policy, upstream.then, rate=100, duration=60)
        hung = simulate(policy, upstream, rate=100, duration=120)
        rows.append(
            [
                f"{deadline} s",
                share(healthy.good, healthy),
                seconds(hung.time_to_open),
                hung.peak_in_flight + hung.peak_queued,
            ]
        )
        if deadline == 4:
            save(hung, "deadline", "deadline=4")
    head = ["Deadline", "Good while healthy", "Time to open", "Most calls waiting"]
    print_table(head, rows)


def breakers():
    noisy = Flaky(0.2, 503, then=Slow(0.05))
    upstream = Outage(60, 90, Slow(0.05, then=503), then=noisy)
    candidates = {
        "Breaker(failures=3)": (Breaker(failures=3), "sensitive"),
        "Breaker()": (Breaker(), "default"),
        "Breaker(cooldown=1)": (Breaker(cooldown=1), None),
        "Breaker(failures=None, window=60)": (Breaker(failures=None, window=60), None),
        "None": (None, None),
    }
    rows = []
    for name, (breaker, image) in candidates.items():
        policy = Policy(deadline=1, breaker=breaker)
        report = simulate(policy, upstream, rate=100, duration=120)
        during = [step for step in report.timeline if 60 <= step.start < 90]
        rows.append(
            [
                f"`{name}`",
                share(report.good, report),
                report.openings,
                seconds(report.time_to_open),
                seconds(report.time_to_recover) if report.openings else "",
                f"{sum(step.attempts for step in during):,}",
            ]
        )
        if image:
            save(report, f"breaker-{image}", name)
    head = ["Breaker", "Good", "Openings", "Time to open", "Time to recover"]
    print_table([*head, "Attempts in the outage"], rows)


def bulkheads():
    upstream = Capacity(workers=10, seconds=0.1)
    candidates = {
        "Bulkhead()": (Bulkhead(), "wide"),
        "Bulkhead(limit=5, queue=5)": (Bulkhead(limit=5, queue=5), None),
        "Bulkhead(limit=10)": (Bulkhead(limit=10), None),
        "Bulkhead(limit=10, queue=10)": (Bulkhead(limit=10, queue=10), "fitted"),
        "Bulkhead(queue=10, adaptive=Adaptive())": (
            Bulkhead(queue=10, adaptive=Adaptive()),
            None,
        ),
    }
    rows = []
    for name, (bulkhead, image) in candidates.items():
        policy = Policy(deadline=0.5, bulkhead=bulkhead)
        report = simulate(policy, upstream, rate=150, duration=60)
        rows.append(
            [
                f"`{name}`",
                round(report.good / 60),
                share(report.refusals, report),
                share(report.errors, report),
                seconds(report.p99),
                report.openings,
            ]
        )
        if image:
            save(report, f"bulkhead-{image}", name)
    print_table(
        ["Bulkhead", "Good a second", "Refusals", "Errors", "p99", "Openings"], rows
    )


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    deadlines()
    breakers()
    bulkheads()
