"""Virtual time, with repeatable jitter."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from .._extras import needs
from .._timers import jitter


def make_virtual(loop: asyncio.AbstractEventLoop, **options: Any) -> None:
    """From now on, the loop jumps to its next timer whenever it would wait."""
    with needs("testing"):
        import looptime
    if not isinstance(loop, asyncio.BaseEventLoop):
        raise TypeError(f"Virtual time needs asyncio's own event loop, not {loop!r}")
    # looptime counts whole microseconds, and would spin on a timer between two.
    virtual: Any = looptime.patch_event_loop(loop, **options)
    virtual._clock_resolution = 1e-6


@contextlib.contextmanager
def seeded_jitter(seed: int) -> Iterator[None]:
    state = jitter.getstate()
    jitter.seed(seed)
    try:
        yield
    finally:
        jitter.setstate(state)
