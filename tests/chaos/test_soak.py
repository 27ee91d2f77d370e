import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak.gauges import Sample, leaks

ROOT = Path(__file__).parents[2]
FLAT = Sample(
    checked=0,
    rss=2**26,
    blocks=10**5,
    descriptors=9,
    connections=0,
    tasks=1,
    held=0,
)


def soak(*arguments):
    command = [sys.executable, "-W", "error", "-m", "benchmarks.soak", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_short_soak_passes_though_descriptors_run_out():
    run = soak("--responses=3000", "--rounds=3", "--descriptors=256")

    assert run.returncode == 0, run.stderr
    assert "Warning" not in run.stderr
    page = (ROOT / "docs" / "soak.md").read_text()
    for table in run.stdout.split("\n\n")[:2]:
        assert table.splitlines()[0] in page


@pytest.mark.parametrize(
    "growth",
    [
        {"rss": 2**27},
        {"blocks": 2 * 10**5},
        {"descriptors": 10},
        {"connections": 1},
        {"tasks": 2},
        {"held": 1},
    ],
    ids=lambda growth: next(iter(growth)),
)
def test_each_kind_of_growth_is_a_leak(growth):
    assert len(list(leaks([FLAT, FLAT, FLAT._replace(**growth)]))) == 1
