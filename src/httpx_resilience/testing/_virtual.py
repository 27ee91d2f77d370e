"""Virtual time, with repeatable jitter."""

import asyncio
import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._timers import jitter


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}: install httpx-resilience[{extra}]"
        ) from error


def make_virtual(loop: asyncio.AbstractEventLoop, **options: Any) -> None:
    """From now on, the loop jumps to its next timer whenever it would wait."""
    looptime = require("looptime", "testing")
    if not isinstance(loop, asyncio.BaseEventLoop):
        raise TypeError(f"Virtual time needs asyncio's own event loop, not {loop!r}")
    # looptime counts whole microseconds, and would spin on a timer between two.
    looptime.patch_event_loop(loop, **options)._clock_resolution = 1e-6


@contextlib.contextmanager
def seeded_jitter(seed: int) -> Iterator[None]:
    state = jitter.getstate()
    jitter.seed(seed)
    try:
        yield
    finally:
        jitter.setstate(state)
