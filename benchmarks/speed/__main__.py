"""Measure client CPU for each call, beside other clients, and print the tables."""

import argparse
import gc
import logging
import sys
from fnmatch import fnmatch
from pathlib import Path

from . import report
from .rows import HEADLINE, ROWS, TABLES
from .servers import serving
from .timing import Effort, measure

_PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
_HEADLINE = Effort(rounds=11, seconds=0.06, budget=2)
_OTHERS = Effort(rounds=7, seconds=0.05, budget=1.2)
_TINY = Effort(rounds=1, seconds=0, budget=60)


def _parser():
    tables = (
        f"{name}: {' '.join(r.name for r in rows)}" for name, rows in TABLES.items()
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        epilog="tables and their rows:\n  " + "\n  ".join(tables),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help="the tables or rows to run; * is a wildcard")
    add("--write", action="store_true", help="rewrite the page's tables and charts")
    add("--page", type=Path, default=_PAGE, help="the page for --write")
    add("--tiny", action="store_true", help="check only that every row works")
    return parser


def _matching(name):
    return {
        row.name
        for table, rows in TABLES.items()
        for row in rows
        if fnmatch(table, name.lower()) or fnmatch(row.name, name.lower())
    }


def main():
    parser = _parser()
    options = parser.parse_args()
    chosen = set()
    for name in options.names or ["*"]:
        chosen |= _matching(name) or parser.error(f"no table or row is named {name!r}")
    if options.write and len(chosen) < len(ROWS):
        parser.error("--write needs every row, as the page's figures are from one run")
    if options.write and options.tiny and options.page == _PAGE:
        parser.error("the figures of --tiny mean nothing, so give it another --page")
    rows = [r.tiny() if options.tiny else r for r in ROWS.values() if r.name in chosen]

    logging.getLogger("httpx_resilience").setLevel(logging.ERROR)
    results = {}
    hosts = max(2, *(row.hosts for row in rows))  # `Failover` needs a second one.
    with serving({row.size for row in rows}, hosts) as site:
        gc.freeze()  # The modules of all the peers would slow each one's collections.
        for number, row in enumerate(rows, 1):
            print(f"{number}/{len(rows)} {row.name}", file=sys.stderr)
            effort = _HEADLINE if row in HEADLINE else _OTHERS
            results[row.name] = measure(row, site, _TINY if options.tiny else effort)

    sections = report.sections(results)
    print(*sections.values(), sep="\n\n")
    if options.write:
        from .charts import draw  # matplotlib is slow to import.

        page = options.page
        page.write_text(report.rewritten(page.read_text("utf-8"), sections), "utf-8")
        draw(results, page.parent / "images")


if __name__ == "__main__":
    main()
