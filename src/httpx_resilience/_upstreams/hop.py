"""What a redirect hands to the request that follows it.

httpx follows redirects above the transport, and passes only `extensions` along.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from .._engines.interface import Timeouts

HOP = "resilience.hop"
# The response extension by which a provider has later hops changed before they go.
SCREEN = "resilience.screen"

Screen = Callable[[httpx.Request], httpx.Request]


@dataclass(slots=True)
class Hop:
    owner: weakref.ref[httpx.Request]
    expires: float
    budget: float
    timeouts: Timeouts
    write_in_doubt: bool  # The call began as a write, which may not have been done.
    screen: Screen | None
    heir: weakref.ref[httpx.Request] | None = None
    spent: bool = False

    def pass_to(self, request: httpx.Request) -> bool:
        """True just once. Sending the owner again, as auth flows do, starts afresh."""
        spent, self.spent = self.spent, True
        if spent or self.owner() is request:
            return False
        self.heir = weakref.ref(request)
        return True

    def led_to(self, request: httpx.Request) -> bool:
        return self.heir is not None and self.heir() is request
