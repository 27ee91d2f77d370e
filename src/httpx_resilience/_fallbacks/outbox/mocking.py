"""Keeping what was accepted under respx from the real network."""

import sys
from typing import Any

from ..._errors import Rejected

# Ends the name of such a letter's upstream. A partition's name never ends like this.
MOCKED = "\t(respx)"


def under_respx() -> bool:
    """Asks respx itself, since tracing libraries patch the same methods."""
    mocks = sys.modules.get("respx.mocks")
    return mocks is not None and bool(mocks.HTTPCoreMocker.routers)


async def refuse_real_network(event: str, details: Any) -> None:
    """A `trace` function. The mocks may end while a delivery waits for a slot."""
    if event.endswith(".started") and not under_respx():
        raise Rejected("A request that was accepted under respx is not for the network")
