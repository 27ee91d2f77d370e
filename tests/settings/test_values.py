import dataclasses
import math

import httpx
import pytest

from httpx_resilience import (
    Adaptive,
    Backoff,
    Breaker,
    Bulkhead,
    Computed,
    Failover,
    Hedge,
    Policy,
    RateLimit,
    ResilientTransport,
    Retry,
    Static,
    deadline,
    priority,
)
from httpx_resilience.asgi import LoadShedder

SYNC = ResilientTransport(verify=False)
NUMBERS = [
    (Policy, "deadline"),
    (Policy, "attempt_timeout"),
    (Breaker, "failures"),
    (Breaker, "failure_rate"),
    (Breaker, "window"),
    (Breaker, "min_calls"),
    (Breaker, "grace"),
    (Breaker, "slow_call"),
    (Breaker, "probes"),
    (Breaker, "cooldown"),
    (Bulkhead, "limit"),
    (Bulkhead, "queue"),
    (Bulkhead, "max_wait"),
    (Bulkhead, "reserved"),
    (Adaptive, "minimum"),
    (RateLimit, "rate"),
    (RateLimit, "burst"),
    (Retry, "attempts"),
    (Retry, "backoff"),
    (Retry, "budget"),
    (Hedge, "after"),
    (Static, "status_code"),
    (ResilientTransport, "max_connections"),
    (ResilientTransport, "max_hosts"),
    (ResilientTransport, "keepalive_expiry"),
    (ResilientTransport, "max_connection_age"),
]


async def coroutine_function(argument):
    pass


@pytest.mark.parametrize("kind, field", NUMBERS)
def test_a_bad_number_is_named_with_its_field(kind, field):
    for value in -1, math.nan, math.inf, "5", True:
        with pytest.raises((ValueError, TypeError)) as caught:
            kind(**{field: value})
        assert field in str(caught.value) and repr(value) in str(caught.value)


@pytest.mark.parametrize(
    "build, names",
    [
        (lambda: Policy(deadline=0), "deadline"),
        (lambda: Policy(deadline_header="X: y"), "deadline_header"),
        (lambda: Policy(retry=3), "retry"),
        (lambda: Policy(retry=Retry), "retry"),
        (lambda: Policy(streaming="yes"), "streaming"),
        (lambda: Policy(priority="high"), "priority"),
        (lambda: Policy(partition=7), "partition"),
        (lambda: Policy(fallback={"items": []}), "fallback"),
        (lambda: Policy(fallback=[Static]), "fallback"),
        (lambda: Bulkhead(limit=0), "limit"),
        (lambda: Bulkhead(limit=1.5), "limit"),
        (lambda: Bulkhead(limit=2, reserved=2), "reserved"),
        (lambda: Bulkhead(adaptive=True), "adaptive"),
        (lambda: Bulkhead(limit=2, adaptive=Adaptive(minimum=3)), "minimum"),
        (lambda: Breaker(failure_rate=50), "failure_rate"),
        (lambda: Breaker(is_failure=coroutine_function), "is_failure"),
        (lambda: Breaker(enforce=0), "enforce"),
        (lambda: Backoff(initial=2, maximum=1), "maximum"),
        (lambda: Retry(statuses=503), "statuses"),
        (lambda: Retry(statuses=["503"]), "statuses"),
        (lambda: Retry(statuses=[600]), "statuses"),
        (lambda: Retry(methods="GET, POST"), "methods"),
        (lambda: Static(json={}, text=""), "one body"),
        (lambda: Static(json=object()), "encode"),
        (lambda: Static(text=b"x"), "text"),
        (lambda: Static(content="x"), "content"),
        (lambda: Computed("text"), "function"),
        (lambda: Policy(fallback=lambda request: None), r"take \(request, cause\)"),
        (lambda: Breaker(is_failure=lambda: True), r"take \(response\)"),
        (lambda: ResilientTransport(listeners=[lambda: None]), r"take \(event\)"),
        (lambda: LoadShedder(print, limit="5"), "LoadShedder.limit"),
        (lambda: httpx.Client(transport=SYNC).get("http://a.test"), "AsyncClient"),
        (lambda: httpx.Client(transport=SYNC).__enter__(), "AsyncClient"),
        (lambda: Failover("backup.test"), "origin"),
        (lambda: Failover("https://backup.test/v2"), "origin"),
        (lambda: Failover("https://backup.test:x"), "not a URL"),
        (lambda: Failover("https://me:secret@backup.test"), "userinfo"),
        (lambda: Failover(None), "url"),
        (lambda: deadline(-1).__enter__(), "deadline"),
        (lambda: priority(2).__enter__(), "priority"),
        (lambda: ResilientTransport(default=Breaker()), "default"),
        (lambda: ResilientTransport(hosts=[Policy()]), "hosts"),
        (lambda: ResilientTransport(hosts={"a.test": None}), "a.test"),
        (lambda: ResilientTransport(listeners=[coroutine_function]), "listener"),
        (lambda: ResilientTransport(transport=httpx.BaseTransport()), "transport"),
        (
            lambda: ResilientTransport(transport=httpx.MockTransport(id), verify=False),
            "no effect",
        ),
    ],
)
def test_a_bad_setting_is_refused_when_it_is_built(build, names):
    with pytest.raises((ValueError, TypeError), match=names):
        build()


def test_settings_are_frozen_and_take_keywords_only():
    for kind in Policy, Breaker, Bulkhead, Adaptive, RateLimit, Retry, Hedge, Static:
        with pytest.raises(TypeError):
            kind(1)
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(kind(), dataclasses.fields(kind)[0].name, 1)


def test_a_list_that_changes_later_leaves_a_policy_as_it_was():
    providers = [Static()]
    policy = Policy(fallback=providers)
    providers.clear()
    assert len(policy.fallback) == 1


def test_a_policy_shows_only_what_it_sets():
    assert repr(Policy(deadline=2, retry=None)) == "Policy(deadline=2, retry=None)"
    assert repr(Policy().deadline) == "INHERIT"


def test_a_policy_can_be_copied_with_changes():
    changed = dataclasses.replace(Policy(deadline=2, streaming=True), deadline=3)
    assert changed == Policy(deadline=3, streaming=True)


def test_naming_a_count_of_failures_drops_the_grace():
    assert Breaker().grace == Breaker(failures=None).grace == 1
    assert Breaker(failures=5).grace == 0
    assert Breaker(failures=5, grace=1).grace == 1
