"""Moving a circuit by hand."""

from collections.abc import Callable

import httpx

from ._guards.breaker import Circuit
from ._settings.patterns import DEFAULT_PORTS


def whole_url(url: str | httpx.URL) -> httpx.URL:
    """A circuit's URL. The error does not quote it, since it may hold a login."""
    try:
        target = httpx.URL(url.strip() if isinstance(url, str) else url)
    except httpx.InvalidURL:
        target = httpx.URL()
    if target.scheme not in DEFAULT_PORTS or not target.host:
        raise ValueError("A circuit needs a whole URL, such as https://host")
    return target


class CircuitControl:
    """What `ResilientTransport.circuit` returns. It can be kept and used again.

    With a `fleet`, each method reaches every worker.
    """

    def __init__(self, apply: Callable[[Callable[[Circuit], None]], None]) -> None:
        self._apply = apply

    def force_open(self) -> None:
        """Refuse every call, those in the queue too, until `reset`."""
        self._apply(lambda circuit: circuit.force("open"))

    def force_closed(self) -> None:
        """Let every call through, whatever fails, until `reset`."""
        self._apply(lambda circuit: circuit.force("closed"))

    def reset(self) -> None:
        """Close the circuit, clear its counts, and hand it back to the breaker."""
        self._apply(Circuit.reset)
