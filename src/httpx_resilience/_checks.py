"""Checks on the values that users give. Each error names the field and the value."""

import inspect
import math
import re
from collections.abc import Iterable
from typing import Any

TOKEN = r"[-!#$%&'*+.^_`|~0-9a-zA-Z]"


def shown(value: object) -> str:
    """The value, for an error's message, unless it may hold userinfo or a query."""
    text = repr(value)
    return f"a {type(value).__name__}" if "@" in text or "?" in text else text


def number(field: str, value: object, *, zero: bool = False) -> None:
    """Require a finite number above zero or, with `zero`, not below it."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{field} must be a number, not {value!r}")
    if not (0 < value < math.inf or (zero and value == 0)):
        bound = "0 or more" if zero else "above 0"
        raise ValueError(f"{field} must be finite and {bound}, not {value!r}")


def share(field: str, value: Any, *, zero: bool = False) -> None:
    number(field, value, zero=zero)
    if value > 1:
        raise ValueError(f"{field} is a share, so at most 1, not {value!r}")


def count(field: str, value: object, *, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{field} must be a whole number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{field} must be at least {minimum}, not {value!r}")


def status(field: str, value: Any) -> None:
    count(field, value, minimum=200)
    if value > 599:
        raise ValueError(f"{field} must be at most 599, not {value!r}")


def instance(field: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{field} must be of type {kind.__name__}, not {shown(value)}")


def function(field: str, value: object, *arguments: str) -> None:
    """Require what can be called with these arguments, before an outage calls it."""
    if not callable(value):
        raise TypeError(f"{field} must be a function, not {shown(value)}")
    try:
        inspect.signature(value).bind(*arguments)
    except ValueError:
        pass  # Some built-in functions do not tell their signature.
    except TypeError as error:
        raise TypeError(
            f"{field} must take ({', '.join(arguments)}): {error}"
        ) from None


def sync_function(field: str, value: object, *arguments: str) -> None:
    function(field, value, *arguments)
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{field} must be a sync function, not {shown(value)}")


def token(field: str, value: Any) -> None:
    """Require what HTTP allows as a method or a header's name."""
    instance(field, value, str)
    if not re.fullmatch(f"{TOKEN}+", value):
        raise ValueError(f"{field} must be one word of plain ASCII, not {value!r}")


def collection(field: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise TypeError(f"{field} must be a list or a set, not {shown(value)}")
    return tuple(value)


def methods(field: str, value: object) -> frozenset[str] | None:
    """One method or several, in any letter case, as a set in upper case."""
    if value is None:
        return None
    names = (value,) if isinstance(value, str) else collection(field, value)
    for name in names:
        token(field, name)
    return frozenset(name.upper() for name in names)
