"""The memory benchmark, at a size that suits every run."""

import sys

import pytest

from benchmarks import memory

SIZE = 64


@pytest.fixture(scope="module")
def urls():
    with memory.upstream(SIZE) as urls:
        yield urls


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
@pytest.mark.parametrize("direction", ["download", "upload"])
def test_a_large_body_is_never_held_whole(urls, direction):
    assert memory.growth(urls, "HTTP/1.1", direction, SIZE) < 20
