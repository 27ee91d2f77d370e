"""The deadline and the priority that a block of code gives to the calls inside it."""

import asyncio
import enum
import math
import time
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NoReturn

from . import _checks


class Priority(enum.IntEnum):
    """Who goes first when calls have to wait."""

    OPTIONAL = 0
    NORMAL = 1
    CRITICAL = 2


class Scope:
    """One block. Child tasks keep a reference to it, so ending it must empty it."""

    __slots__ = ("expires", "budget", "priority", "_outer", "_token")

    def __init__(
        self,
        expires: float = math.inf,
        budget: float = math.inf,
        priority: Priority | None = None,
    ) -> None:
        self.expires = expires
        self.budget = budget
        self.priority = priority

    def __enter__(self) -> "Scope":
        outer = current_scope.get()
        # Skipping ended blocks keeps the chain short in tasks that spawn successors.
        while (
            outer is not None and outer.expires == math.inf and outer.priority is None
        ):
            outer = outer._outer
        self._outer: Scope | None = outer
        self._token = current_scope.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.end()
        try:
            current_scope.reset(self._token)
        except ValueError:
            pass  # An async generator was closed by another task. Ending it is enough.
        del self._token

    def end(self) -> None:
        self.expires = math.inf
        self.priority = None

    def tightest(self) -> "Scope":
        """Of this block and those around it, the one that expires first."""
        tightest, scope = self, self._outer
        while scope is not None:
            if scope.expires < tightest.expires:
                tightest = scope
            scope = scope._outer
        return tightest

    def innermost_priority(self) -> Priority | None:
        scope = self
        while scope.priority is None and scope._outer is not None:
            scope = scope._outer
        return scope.priority


current_scope: ContextVar[Scope | None] = ContextVar("httpx_resilience", default=None)


def _now() -> float:
    loop = asyncio._get_running_loop()
    return time.monotonic() if loop is None else loop.time()


class _Block:
    """Not a `contextmanager`, which would decorate an async function to no effect."""

    def __init__(
        self, budget: float = math.inf, priority: Priority | None = None
    ) -> None:
        self._budget = budget
        self._priority = priority
        self._scope: Scope | None = None

    def __enter__(self) -> None:
        if self._scope is not None:
            raise RuntimeError("Call deadline() or priority() anew for each block")
        self._scope = Scope(_now() + self._budget, self._budget, self._priority)
        self._scope.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        assert self._scope is not None
        self._scope.__exit__()

    def __call__(self, function: object) -> NoReturn:
        raise TypeError("deadline() and priority() are for `with`, not for decorating")


def deadline(seconds: float | None) -> AbstractContextManager[None]:
    """Bound every call inside the block, those of child tasks too.

    The shortest of nested blocks and the policy wins. No code of yours is cancelled,
    and the bound is void once the block has exited. `None` adds no bound.
    """
    if seconds is None:
        seconds = math.inf
    else:
        _checks.number("deadline", seconds, zero=True)
    return _Block(budget=seconds)


def time_left() -> float | None:
    """Seconds left in the enclosing `deadline()` blocks, or `None` outside any."""
    scope = current_scope.get()
    expires = math.inf if scope is None else scope.tightest().expires
    return None if expires == math.inf else max(0.0, expires - _now())


def priority(level: Priority) -> AbstractContextManager[None]:
    """Give calls inside the block this priority, unless a request names its own."""
    _checks.instance("priority", level, Priority)
    return _Block(priority=level)
