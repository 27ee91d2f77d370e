"""What a request's headers say about waiting."""

import math

from .protocol import Message

_MOST_DIGITS = 12  # Over 30 years, in milliseconds.


def header_deadline(scope: Message, name: bytes) -> float:
    """The fewest seconds that a header of this name gives. Malformed ones give none."""
    seconds = math.inf
    for key, value in scope["headers"]:
        if key == name:
            value = value.strip()
            if value.isdigit() and len(value) <= _MOST_DIGITS:
                seconds = min(seconds, int(value) / 1000)
    return seconds


def expects_continue(scope: Message) -> bool:
    return any(key == b"expect" for key, _ in scope["headers"])
