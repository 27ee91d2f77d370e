"""Moving a circuit by hand."""

from collections.abc import Callable

from ._guards.breaker import Circuit


class CircuitControl:
    """What `ResilientTransport.circuit` returns. It can be kept and used again."""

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
