"""The whole stack under random policies, faults, cancellations and steering.

For a longer run with other seeds, set CHAOS_EXAMPLES and CHAOS_SEED.
"""

import asyncio
import contextlib
import gc
import os
import random
import sys

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from httpx_resilience.testing._virtual import make_virtual, seeded_jitter
from tests.chaos import choices
from tests.chaos.world import World

EXAMPLES = int(os.environ.get("CHAOS_EXAMPLES", 40))
SEED = int(os.environ.get("CHAOS_SEED", 0))


def chosen(make):
    """One seed makes all of a value's choices, as drawing each would be slow."""
    return st.integers(0, 2**32).map(lambda seed: make(random.Random(seed).choice))


def crowd(pick):
    return [choices.order(pick) for _ in range(pick((4, 8, 16)))]


@contextlib.contextmanager
def collecting_by_hand():
    """So that a dropped body is collected quickly, and at the same step of a replay."""
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
        gc.enable()


class Chaos(RuleBasedStateMachine):
    def __init__(self, socket):
        super().__init__()
        self._socket = socket
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(collecting_by_hand())
        self._exits.enter_context(seeded_jitter(0))
        runner = asyncio.Runner(debug=False)  # Debugging would take half of the time.
        self._loop = self._exits.enter_context(runner).get_loop()
        make_virtual(self._loop, noop_cycles=0)

    def _do(self, action, *arguments):
        """Act on the loop, but leave what follows from it to the next `advance`."""
        self._loop.call_soon(action, *arguments)

    @initialize(policies=chosen(choices.policies), limits=chosen(choices.limits))
    def build(self, policies, limits):
        self._world = World(policies, limits, self._socket)
        self._loop.run_until_complete(self._world.open())
        self._exits.callback(lambda: self._loop.run_until_complete(self._world.close()))

    @rule(order=chosen(choices.order))
    def call(self, order):
        self._do(self._world.start, order)

    @rule(orders=chosen(crowd), seconds=st.sampled_from(choices.TIMES))
    def call_in_a_crowd(self, orders, seconds):
        for order in orders:
            self.call(order)
        self.advance(seconds)

    @rule(moment=chosen(choices.cue), every=st.integers(1, 3))
    def cancel(self, moment, every):
        self._do(self._world.at, moment, self._world.cancel, every)

    @rule(host=st.sampled_from(choices.HOSTS), fault=chosen(choices.mood))
    def change_mood(self, host, fault):
        self._world.upstream.moods[host] = fault

    @rule(moment=chosen(choices.cue), policies=chosen(choices.policies))
    def configure(self, moment, policies):
        self._do(self._world.at, moment, self._world.configure, policies)

    @rule(
        moment=chosen(choices.cue),
        action=st.sampled_from(["force_open", "force_closed", "reset"]),
        place=chosen(choices.place),
    )
    def steer(self, moment, action, place):
        self._do(self._world.at, moment, self._world.steer, action, *place)

    @rule(moment=chosen(choices.cue), everything=st.booleans())
    def reset_or_collect(self, moment, everything):
        self._do(
            self._world.at, moment, self._world.reset if everything else gc.collect
        )

    @rule(seconds=st.sampled_from(choices.TIMES))
    def advance(self, seconds):
        self._loop.run_until_complete(self._world.advance(seconds))

    def teardown(self):
        with self._exits:
            if sys.exception() is None:  # Or it would hide the step that failed.
                self._loop.run_until_complete(self._world.wind_down())


@pytest.mark.filterwarnings("ignore:A response from .* was never closed")
@pytest.mark.parametrize("engine", ["native", "inner"])
def test_no_limit_is_passed_and_nothing_is_lost(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    socket = "upstream" if engine == "native" else None

    run_state_machine_as_test(
        seed(SEED)(lambda: Chaos(socket)),
        settings=settings(
            max_examples=EXAMPLES,
            stateful_step_count=25,
            suppress_health_check=list(HealthCheck),
        ),
    )
