"""What the pytest plugin's fixtures do. It is loaded only for tests that ask."""

import contextlib
from collections.abc import Iterator

from .. import _transport
from ._recorder import Recorder


@contextlib.contextmanager
def recording() -> Iterator[Recorder]:
    """Listen to every transport, those made before and those made meanwhile."""
    recorder = Recorder()
    _transport.overhearers.append(recorder)
    for transport in list(_transport.transports):
        transport._listeners.append(recorder)
    try:
        yield recorder
    finally:
        _transport.overhearers.remove(recorder)
        for transport in list(_transport.transports):
            transport._listeners.remove(recorder)


def reset_all() -> None:
    for transport in list(_transport.transports):
        # That would reset the whole fleet, whose Redis may not be the tests' own.
        if transport._fleet is None:
            transport.reset()
