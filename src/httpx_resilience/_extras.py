"""Imports that need an extra."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Make a failed import inside the block name the extra to install."""
    try:
        yield
    except ImportError as error:
        message = f"{error.msg}: install httpx-resilience[{extra}]"
        raise ImportError(message, name=error.name) from error
