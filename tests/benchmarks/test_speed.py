import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.rows import ROWS
from benchmarks.speed.targets import TARGETS
from tests.support.programs import program

ROOT = Path(__file__).parents[2]


def speed(*arguments):
    program("nginx")
    command = [sys.executable, "-m", "benchmarks.speed", "--tiny", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_row_runs_and_the_page_is_rewritten(tmp_path):
    page = Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path))

    run = speed("--write", "--page", page)

    assert run.returncode == 0, run.stderr
    for item in (*ROWS.values(), *TARGETS):
        assert f"| {item.label} |" in run.stdout
    for table in run.stdout.strip().split("\n\n"):
        assert table in page.read_text()
    charts = [chart.name for chart in (tmp_path / "images").iterdir()]
    assert len(charts) == 3
    assert all(f"(images/{chart})" in page.read_text() for chart in charts)


def test_a_name_selects_its_rows():
    run = speed("TLS-*")

    assert run.returncode == 0, run.stderr
    ran = {name for name, row in ROWS.items() if f"| {row.label} |" in run.stdout}
    assert ran == {"tls-one", "tls-10m"}
