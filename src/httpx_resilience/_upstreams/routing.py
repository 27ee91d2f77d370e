"""Which policy applies to a URL. Policies are merged once, not for each call."""

from collections.abc import Mapping
from typing import NamedTuple

from .. import _checks
from .._engines.interface import Origin
from .._settings.patterns import Pattern, Segments, longest_prefix, parse_pattern
from .._settings.policy import BUILT_IN, PARTITION_FIELDS, Plan, Policy
from .._settings.provider import Provider


class Route(NamedTuple):
    plan: Plan
    prefix: Segments  # Of the partition that it sends calls to.
    named: bool  # Its bulkhead was given to this host by name.


Routes = dict[Segments, Route]


class Router:
    def __init__(
        self, default: Policy | None, hosts: Mapping[str, Policy] | None
    ) -> None:
        self.default = Policy() if default is None else default
        _checks.instance("default", self.default, Policy)
        _checks.instance("hosts", {} if hosts is None else hosts, Mapping)
        self.hosts = dict(hosts or {})
        self._policies: dict[Pattern, Policy] = {}
        self._by_host: dict[str, list[Pattern]] = {}
        self._merged: dict[tuple[Pattern, ...], Routes] = {}
        for text, policy in self.hosts.items():
            pattern = parse_pattern(text)
            _checks.instance(f"hosts[{text!r}]", policy, Policy)
            if pattern in self._policies:
                raise ValueError(f"The host pattern {text!r} repeats an earlier one")
            self._policies[pattern] = policy
            self._by_host.setdefault(pattern.host, []).append(pattern)
        self._base = BUILT_IN.under(self.default._given)

    def providers(self) -> list[Provider]:
        policies = (self.default, *self._policies.values())
        return [p for policy in policies for p in policy._given.get("fallback") or ()]

    def largest_borrowed_limit(self) -> int:
        bulkheads = [self._base.bulkhead] + [
            policy._given.get("bulkhead")
            for pattern, policy in self._policies.items()
            if pattern.wildcard
        ]
        return max((bulkhead.limit for bulkhead in bulkheads if bulkhead), default=0)

    def routes(self, origin: Origin) -> Routes:
        """An origin's routes by path prefix. Its host must be in canonical form."""
        labels = origin.host.split(".")
        names = [".".join(["*", *labels[cut:]]) for cut in range(1, len(labels))]
        patterns = tuple(
            pattern
            for name in (origin.host, *names)
            for pattern in self._by_host.get(name, ())
            if pattern.covers(origin.scheme, origin.port)
        )
        if patterns not in self._merged:
            self._merged[patterns] = self._merge(patterns)
        return self._merged[patterns]

    def _merge(self, patterns: tuple[Pattern, ...]) -> Routes:
        routes: Routes = {(): Route(self._base, (), named=False)}
        for pattern in sorted(patterns, key=lambda pattern: pattern.strength):
            fields = self._policies[pattern]._given
            plan, prefix, named = longest_prefix(routes, pattern.prefix)
            if not PARTITION_FIELDS.isdisjoint(fields):
                prefix = pattern.prefix
            if "bulkhead" in fields:
                named = fields["bulkhead"] is not None and not pattern.wildcard
            routes[pattern.prefix] = Route(plan.under(fields), prefix, named)
        return routes
