"""The invariants, judged from what callers and the upstream saw.

Policies are merged here anew, by the manual's rules, and not asked of the transport.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from httpx_resilience import (
    Breaker,
    Bulkhead,
    Failover,
    Priority,
    Rejected,
    StateChanged,
)
from tests.chaos.choices import PREFIX, SHORTEST_COOLDOWN

HAIR = 1e-5  # Timers are rounded to microseconds.
_TICK = 0.001  # Limits this close to each other count as one.
_GRACE = 0.25
_PARTITION_FIELDS = {"bulkhead", "breaker", "rate_limit"}


@dataclass(frozen=True)
class Key:
    """A partition."""

    host: str
    prefix: str
    label: str | None

    @property
    def name(self):
        return f"http://{self.host}:80{self.prefix}" + (
            f"#{self.label}" if self.label else ""
        )

    @classmethod
    def named(cls, name):
        place, _, label = name.removeprefix("http://").partition("#")
        return cls(*place.split(":80"), label or None)


class Config:
    def __init__(self, policies):
        self.policies = policies

    def key(self, host, path, label):
        own = _PARTITION_FIELDS & set(self.policies.get(host + PREFIX, ()))
        return Key(host, PREFIX if own and path == PREFIX else "", label)

    def fields(self, host, path):
        built_in = {"bulkhead": Bulkhead(), "breaker": Breaker()}
        return built_in | self.policies[None] | self._named(host, path)

    def of(self, key):
        return self.fields(key.host, key.prefix)

    def borrows(self, key):
        named = self._named(key.host, key.prefix).get("bulkhead")
        return key.label is not None or named is None

    def _named(self, host, path):
        return self.policies.get(host, {}) | self.policies.get(host + path, {})


def _fields(call):
    return call.config.fields(call.order.host, call.order.path) | call.order.own


def _priority(call):
    if "priority" in call.order.own or call.order.priority is None:
        return _fields(call).get("priority")
    return call.order.priority


class Judge:
    def __init__(self, policies, limits):
        self.configs = [(-math.inf, Config(policies))]
        self.cap = limits["max_connections"]
        self.evicts = limits["max_hosts"] < 100
        self.steered = [-math.inf]  # When settings changed, or anything was reset.
        self.forced = {}  # Since when, by partition.
        self.states = defaultdict(list)
        self._judged = 0

    @property
    def config(self):
        return self.configs[-1][1]

    def between(self, start, end):
        """The configs that were in force at any time from `start` to `end`."""
        ends = [since for since, _ in self.configs[1:]] + [math.inf]
        spans = zip(self.configs, ends, strict=True)
        return [c for (since, c), until in spans if since <= end and until >= start]

    def hear(self, event, now):
        if isinstance(event, StateChanged):
            self.states[event.partition].append((now, event.new))

    def key_of(self, visit):
        """Only `a.test` has a prefix, and nothing fails over to it."""
        order = visit.call.order
        return visit.call.config.key(visit.host, order.path, order.own.get("partition"))

    def judge_visits(self, visits):
        for index in range(self._judged, len(visits)):
            visit = visits[index]
            key = self.key_of(visit)
            kin = [v for v in visits[: index + 1] if self.key_of(v) == key]
            self._within_limit(visit, key, kin)
            self._within_cap(visit, visits[: index + 1])
            if not visit.resent:
                self._within_rate(visit, key, kin)
                self._let_through(visit, key, kin)
        self._judged = len(visits)

    def _within_limit(self, visit, key, kin):
        configs = self.between(visit.call.began, visit.began)
        bulkheads = [config.of(key)["bulkhead"] for config in configs]
        if None in bulkheads:
            return
        busy = [v for v in kin if v.ended > visit.began]
        if visit in busy:
            assert len(busy) <= max(b.limit for b in bulkheads), f"over limit: {busy}"
        common = [v for v in busy if _priority(v.call) is not Priority.CRITICAL]
        if visit in common:
            most = max(b.limit - b.reserved for b in bulkheads)
            assert len(common) <= most, f"took a reserved slot: {common}"

    def _within_cap(self, visit, visits):
        borrowed = [
            v
            for v in visits
            if v.ended > visit.began
            and all(
                config.borrows(self.key_of(v))
                for config in self.between(v.call.began, visit.began)
            )
        ]
        assert len(borrowed) <= self.cap, f"over the shared cap: {borrowed}"

    def _last_steered(self, until):
        return max(at for at in self.steered if at <= until)

    def _within_rate(self, visit, key, kin):
        rule = self.between(visit.began, visit.began)[-1].of(key).get("rate_limit")
        since = self._last_steered(visit.began)
        times = [v.began for v in kin if v.began > since and not v.resent]
        for sent, first in enumerate(reversed(times) if rule else (), 1):
            allowed = rule.burst + rule.rate * (visit.began - first + HAIR)
            assert sent <= allowed, f"over the rate limit: {times}, {visit}"

    def _let_through(self, visit, key, kin):
        for start, end in self.forced.get(key, ()):
            assert not start < visit.began < end, f"passed a forced circuit: {visit}"
        changes = [c for c in self.states[key.name] if c[0] <= visit.began]
        since, state = changes[-1] if changes else (-math.inf, "closed")
        if not self._last_steered(visit.began) < since < visit.began:
            return
        breaker = self.between(visit.began, visit.began)[-1].of(key)["breaker"]
        if breaker is None or not breaker.enforce:
            return
        # An idle partition may be dropped after its cooldown, and no event tells of it.
        if state == "open":
            cooled = visit.began - since + HAIR >= SHORTEST_COOLDOWN
            assert self.evicts and cooled, f"passed an open circuit: {visit}"
        elif state == "half_open" and not self.evicts:
            probes = [
                v
                for v in kin
                if (v.began > since or v.call.began == since)
                and min(v.answered, v.ended) > visit.began
            ]
            assert len(probes) <= breaker.probes or any(
                at == since for at, _ in changes[:-1]
            ), f"too many probes: {probes}"

    def judge_call(self, call, now):
        order = call.order
        fields = _fields(call)
        providers = fields.get("fallback") or ()
        fails_over = any(isinstance(provider, Failover) for provider in providers)
        self._on_time(call, fields, now)

        if call.error is not None and issubclass(call.error, Rejected):
            if order.method != "GET" or not fails_over:
                assert not call.visits, f"refused, yet sent: {call}"
        if order.method == "POST" and not order.keyed:
            taken = [visit for visit in call.visits if visit.fault != "429"]
            assert len(taken) <= 1, f"a write was sent twice: {call}"
        if not fails_over:
            most = fields["retry"].attempts if fields.get("retry") else 1
            most *= 2 if fields.get("hedge") and order.method == "GET" else 1
            assert sum(not v.resent for v in call.visits) <= most, f"too many: {call}"
        assert call.ended - call.began + HAIR >= call.budget, f"cut early: {call}"

    def _on_time(self, call, fields, now):
        order = call.order
        due = call.began + (fields.get("deadline") or math.inf)
        if fields.get("fallback"):
            due += _GRACE
        if order.block is not None and call.began + order.block < call.left_block:
            due = min(due, call.began + order.block)
        due += _TICK + HAIR
        assert min(call.answered, call.ended, now) <= due, f"no answer in time: {call}"
        for visit in call.visits:
            if visit.time_left is not None and order.leaves_block is None:
                assert visit.began + visit.time_left <= due, f"promised more: {visit}"
        if fields.get("streaming"):
            return
        if order.reading == "all":
            assert min(call.ended, now) <= due, f"outlived its deadline: {call}"
        for visit in call.visits:
            assert min(visit.ended, now) <= due, f"outlived its deadline: {visit}"

    def judge_queues(self, snapshot, visits, now, exact):
        """Nobody waits while a slot and a token are free.

        `exact`: every token that was spent shows as a visit.
        """
        keys = {Key.named(name): record for name, record in snapshot.items()}
        lent = sum(r.in_flight for key, r in keys.items() if self.config.borrows(key))
        for key, record in keys.items():
            fields = self.config.of(key)
            bulkhead, rule = fields["bulkhead"], fields.get("rate_limit")
            if bulkhead is not None:
                assert record.limit <= bulkhead.limit
            if not record.queued:
                continue
            held = record.in_flight
            if bulkhead is not None:
                unreserved = bulkhead.limit - bulkhead.reserved
                if held >= max(1, record.limit * unreserved // bulkhead.limit):
                    continue
            if self.config.borrows(key):
                if (
                    held >= self.cap - self.cap // 3 - lent
                    if held
                    else lent >= self.cap
                ):
                    continue
            assert rule is not None, f"waits beside a free slot: {key} {record}"
            if exact:
                times = [v.began for v in visits if self.key_of(v) == key]
                assert (
                    self._tokens(rule, times, now) < 1 + _TICK
                ), f"lost a token: {key}"

    def _tokens(self, rule, times, now):
        """At least this many are in the bucket."""
        tokens, then = 0, self._last_steered(now)
        for time in [time for time in times if time > then]:
            tokens, then = min(rule.burst, tokens + (time - then) * rule.rate) - 1, time
        return min(rule.burst, tokens + (now - then) * rule.rate)
