import re
import subprocess
import sys

import pytest
from markdown.extensions.toc import slugify

import httpx_resilience
from tests.support.pages import PAGES, ROOT, modules
from tests.support.redis import RedisServer

CONFTEST = """
import contextlib, pytest, respx

@contextlib.contextmanager
def mocked():
    with respx.mock(assert_all_called=False) as router:
        router.route().respond(200, json={})
        yield

@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    with mocked():
        yield
"""

RUN_THE_PAGE = """

def test_the_page_runs():
    import asyncio, conftest
    if "main" in globals():
        with conftest.mocked():
            asyncio.run(main())
"""


def test_every_snippet_runs(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    expected = 0
    with RedisServer(tmp_path) as redis:
        for name, source in modules():
            source = source.replace("redis://localhost:6379", redis.url) + RUN_THE_PAGE
            (tmp_path / f"test_{name}.py").write_text(source)
            expected += source.count("def test_")
        command = [sys.executable, "-m", "pytest", "-q"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) >= expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [slugify(heading, "-") for heading in headings]


def test_the_manual_builds_strictly_and_its_reference_has_every_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reference = (tmp_path / "api" / "index.html").read_text()
    headings = set(re.findall(r'<h\d id="[\w.]*\.(\w+)"', reference))
    assert set(httpx_resilience.__all__) <= headings
