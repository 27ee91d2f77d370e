import re
import subprocess
import sys


def test_the_demo_shows_checkout_surviving_only_with_protection():
    command = [sys.executable, "-m", "httpx_resilience.demo"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")

    def counts(label):
        row = re.search(rf"{label} +(\d+) of \d+ +(\d+) of \d+", run.stdout)
        return int(row[1]), int(row[2])

    stock, protected = counts("answered within 1 s")
    assert stock < 400 < protected
    assert counts("answered during it")[1] == 800
    stock, protected = counts("given the fallback while slow")
    assert stock == 0 and protected > 700
    assert counts("answered in the last 2 s")[1] > 100
