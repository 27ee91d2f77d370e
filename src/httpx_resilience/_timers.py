"""Timers and jitter.

Timers fall on whole microseconds: looptime, which users test with, spins for ever on
one that falls between two.
"""

import asyncio
import math
import os
import random
from collections.abc import Callable
from contextvars import Context
from typing import Any

# Our own generator, so that a program that seeds `random` draws what it drew before.
jitter = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=jitter.seed)


def whole_microseconds(seconds: float) -> float:
    """Round up, but not on account of the noise in a float."""
    return math.ceil(seconds * 1e6 - 0.01) / 1e6


def call_at(
    loop: asyncio.AbstractEventLoop,
    when: float,
    callback: Callable[..., object],
    *args: Any,
    context: Context | None = None,
) -> asyncio.TimerHandle:
    return loop.call_at(whole_microseconds(when), callback, *args, context=context)
