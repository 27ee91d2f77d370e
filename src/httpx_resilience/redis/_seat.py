"""One worker's part in one shared circuit: what it tells, and how it follows.

The breaker still decides when to open and close. A seat only carries its decisions to
and from the fleet, and does no I/O.
"""

import asyncio
import math

from .._guards.breaker import AnyState, Closed, HalfOpen, Held, Open
from .._upstreams.partition import Partition
from ._board import Entry, Kind, Record

LEASE = 2.0  # The fleet waits this long for a prober that has gone silent.
RENEWAL = 0.5

# The fault may lie with the worker that sees it. So for a while after a failure, it
# waits a little longer to probe, and what it finds holds up no other worker.
_SUSPICION = 60.0
_HANDICAP = 0.25
# If another worker then gets through, it is doubted: it opens only its own circuit,
# until it has had this many successes and at most a tenth as many failures.
_PROOF = 20

_FRESH = 1.0  # An older opening is not told: the network may have come back since.


class Seat:
    def __init__(self, partition: Partition, worker: str) -> None:
        self.partition = partition
        self.circuit = partition.circuit
        self.asking: asyncio.Future[None] | None = None  # A call wants to be the probe.
        self._worker = worker
        self._imposed: AnyState | None = None
        self._failed_at = -math.inf
        self._repeated = False  # It was already suspect at its last failure.
        self._recovered = False  # Its probe passed, and the fleet is yet to be told.
        self._doubt: tuple[int, int] | None = None  # The counters when it began.

    @property
    def shares(self) -> bool:
        """A breaker that refuses nothing must not make other workers refuse."""
        return self.circuit.settings is not None and self.circuit.settings.enforce

    @property
    def restless(self) -> bool:
        """Whether time alone can give it something to do."""
        return self._doubt is not None or isinstance(self.circuit.state, HalfOpen)

    def note(self, old: AnyState, now: float) -> bool:
        """Take in a change of state, and tell whether this worker brought it about."""
        state = self.circuit.state
        if state is self._imposed:
            return False
        self._recovered = isinstance(old, HalfOpen) and isinstance(state, Closed)
        if isinstance(state, Open):
            self._repeated = self._suspect(now)
            self._failed_at = now
        elif self._recovered:
            self._failed_at = -math.inf
        return True

    def forgive(self) -> None:
        self._failed_at, self._doubt, self._recovered = -math.inf, None, False

    def go_alone(self) -> None:
        """Leave the next probe to the local breaker."""
        if isinstance(self.circuit.state, Open):
            self.circuit.state.shared = False

    def answer(self) -> None:
        if self.asking is not None:
            self.asking.set_result(None)
            self.asking = None

    def follow(self, entry: Entry, now: float) -> None:
        record, state = entry.record, self.circuit.state
        if record.forced:
            held = Held(
                "open" if record.kind == "forced_open" else "closed", forced=True
            )
            if not (self.circuit.forced and state.name == held.name):
                self._impose(held)
        elif record.kind == "reset":
            self.forgive()
            self._impose(self.circuit.clean_state())
        elif self.shares and record.open:
            # A probe of our own is as good as any other, so its result is kept.
            if not (self._recovered or isinstance(state, HalfOpen) and state.leases):
                wait = record.wait_again if self._suspect(now) else record.wait
                self.partition.last_failure = record.failure
                self._impose(Open(entry.written, wait, record.failed_probes, True))
        elif self.circuit.forced or (self.shares and state.name != "closed"):
            if self._failed_at > -math.inf:
                self._doubt = self.partition.successes, self.partition.failures
            self._failed_at = -math.inf
            self._impose(self.circuit.clean_state())

    def propose(self, known: Entry | None, now: float) -> Record | None:
        """What the fleet should be told, if anything."""
        self._review_doubt()
        state = self.circuit.state
        if not self.shares or (known is not None and known.record.forced):
            return None
        opened = known if known is not None and known.record.open else None
        if isinstance(state, Open) and not state.shared:
            trusted = opened is not None or self._doubt is None
            if not trusted or now - state.since > _FRESH:
                return None
            left = state.time_left(now)
            again = left + min(left / 2, _HANDICAP)
            return self._record("open", 0 if self._repeated else left, again)
        if opened is None:
            self._recovered = False
        elif isinstance(state, Closed):
            if self._recovered or opened.record.by == self._worker:
                return Record("closed", self._worker)
        elif isinstance(state, HalfOpen):
            return self._keep_probing(state, opened, now)
        elif self.asking and isinstance(state, Open) and not state.time_left(now):
            return self._lease(now, opened.record.passed)
        return None

    def confirm(self, entry: Entry, now: float) -> None:
        """Redis has taken the proposal, and the circuit has not moved since."""
        record = entry.record
        if record.kind == "open":
            self.follow(entry, now)
        elif record.kind == "closed":
            self._recovered = False
        elif isinstance(self.circuit.state, Open):
            self._impose(HalfOpen(record.failed_probes, record.passed))

    def _keep_probing(self, state: HalfOpen, known: Entry, now: float) -> Record | None:
        record = known.record
        if record.kind != "probing" or record.by != self._worker:
            self.follow(known, now)
        elif now - known.written >= RENEWAL:
            if state.running(now):
                return self._lease(now, state.passed)
            if not state.leases:  # No call came to be the probe, so others may try.
                return self._record("open", 0, 0, state.passed)
        return None

    def _lease(self, now: float, passed: int) -> Record:
        return self._record(
            "probing", 0 if self._suspect(now) else LEASE, LEASE, passed
        )

    def _record(self, kind: Kind, wait: float, again: float, passed: int = 0) -> Record:
        state, failure = self.circuit.state, self.partition.last_failure
        assert isinstance(state, (Open, HalfOpen))
        return Record(
            kind, self._worker, wait, again, state.failed_probes, passed, failure
        )

    def _suspect(self, now: float) -> bool:
        return now - self._failed_at < _SUSPICION

    def _review_doubt(self) -> None:
        if self._doubt is not None:
            successes = self.partition.successes - self._doubt[0]
            failures = self.partition.failures - self._doubt[1]
            if successes >= max(_PROOF, 10 * failures):
                self._doubt = None

    def _impose(self, state: AnyState) -> None:
        self._imposed, self._recovered = state, False
        self.circuit.become(state)
