"""The manual's snippets, as one module for each page.

`python -m tests.support.pages FOLDER` writes them without their tests, for mypy.
"""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def modules():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S)
        if blocks:
            yield page.stem.lower().replace("-", "_"), "\n\n".join(blocks)


def without_tests(source):
    tree = ast.parse(source)
    tree.body = [n for n in tree.body if not getattr(n, "name", "").startswith("test_")]
    return ast.unparse(tree)


if __name__ == "__main__":
    for name, source in modules():
        Path(sys.argv[1], f"page_{name}.py").write_text(without_tests(source))
