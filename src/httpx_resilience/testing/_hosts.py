"""Which URLs some host patterns cover."""

from collections.abc import Callable, Iterable

import httpx

from .._settings.policy import Policy
from .._upstreams.registry import Place
from .._upstreams.routing import Router


def covers(patterns: Iterable[str]) -> Callable[[httpx.URL], bool]:
    """Asks a router, so that a pattern means just what it means in `hosts=`."""
    router = Router(None, dict.fromkeys(patterns, Policy(partition="covered")))
    return lambda url: Place(url, router).route(url).plan.partition is not None
