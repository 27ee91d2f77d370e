"""A listener that remembers, for tests to ask."""

import dataclasses
import functools
from itertools import groupby
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import httpx

from .. import _checks
from .._events import Event, State, StateChanged
from .._scopes import _now
from ._hosts import covers

E = TypeVar("E", bound=Event)

_MOST_LINES = 40


class Recorder:
    """A listener that keeps every event. The `resilience_events` fixture gives one.

    Its methods pick events by class and by the values of their fields. `partition`
    may be any host pattern that the partition's origin fits, such as `"api.test"`.

    Attributes:
        events: All events so far, oldest first.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._times: list[float] = []

    def __call__(self, event: Event) -> None:
        self.events.append(event)
        self._times.append(_now())

    def of(self, kind: type[E], /, **fields: Any) -> list[E]:
        """The events of this class whose fields have these values."""
        _check_query(kind, fields)
        partition = fields.pop("partition", None)
        belongs = functools.cache(_belongs)  # It builds a router each time.
        return [
            event
            for event in self.events
            if isinstance(event, kind)
            and (partition is None or belongs(event.partition, partition))
            and all(getattr(event, name) == value for name, value in fields.items())
        ]

    def states(self, partition: str | None = None) -> list[State]:
        """The states that circuits have entered, in order."""
        return [event.new for event in self.of(StateChanged, partition=partition)]

    def assert_seen(
        self, kind: type[Event], /, *, times: int | None = None, **fields: Any
    ) -> None:
        """Fail, listing what did happen, unless such an event came (`times` times)."""
        __tracebackhide__ = True
        if times is not None:
            _checks.count("times", times, minimum=0)
        seen = len(self.of(kind, **fields))
        if seen == times or (seen and times is None):
            return
        given = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        wanted = "at least 1" if times is None else times
        raise AssertionError(
            f"Expected {wanted} of {kind.__name__}({given}), but saw {seen}.\n{self}"
        )

    def assert_none(self, kind: type[Event], /, **fields: Any) -> None:
        """Fail, listing what did happen, if such an event came."""
        __tracebackhide__ = True
        self.assert_seen(kind, times=0, **fields)

    def clear(self) -> None:
        """Forget the events so far."""
        self.events.clear()
        self._times.clear()

    def __repr__(self) -> str:
        return f"<Recorder of {len(self.events)} events>"

    def __str__(self) -> str:
        """A timeline, with a run of like events on one line."""
        if not self.events:
            return "No event was recorded."
        lines = []
        timed = zip(self._times, self.events, strict=True)
        for _, run in groupby(timed, lambda pair: _describe(pair[1], skip="latency")):
            (at, event), *more = run
            line = f"{at - self._times[0]:9.3f} s  {_describe(event)}"
            lines.append(f"{line}  (and {len(more)} like it)" if more else line)
        if (extra := len(lines) - _MOST_LINES) > 0:
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [f"... {extra} more lines"]
        return "\n".join(lines)


def _check_query(kind: type[Event], fields: dict[str, Any]) -> None:
    """A misspelling would match nothing, and so `assert_none` would always pass."""
    if not (isinstance(kind, type) and issubclass(kind, Event)):
        raise TypeError(f"Expected a class of events, not {kind!r}")
    types = get_type_hints(kind)
    for name, value in fields.items():
        if name not in types:
            raise TypeError(
                f"{kind.__name__} has no field {name!r}, only {', '.join(types)}"
            )
        choices = get_args(types[name])
        if get_origin(types[name]) is Literal and value not in choices:
            raise ValueError(
                f"{kind.__name__}.{name} is one of {choices}, not {value!r}"
            )


def _describe(event: Event, skip: str = "") -> str:
    words = [event.partition, type(event).__name__]
    for field in dataclasses.fields(event):
        value = getattr(event, field.name)
        if field.name not in ("partition", skip) and value is not None:
            shown = f"{value:.4g}" if isinstance(value, float) else value
            words.append(f"{field.name}={shown}")
    return " ".join(words)


def _belongs(name: str, wanted: str) -> bool:
    return name == wanted or ("#" not in wanted and covers([wanted])(httpx.URL(name)))
