"""What the pytest plugin's fixtures do. It is loaded only for tests that ask."""

import asyncio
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
        transport._keeper.listeners.append(recorder)
    try:
        yield recorder
    finally:
        _transport.overhearers.remove(recorder)
        for transport in list(_transport.transports):
            transport._keeper.listeners.remove(recorder)


def stop_all_on(loop: asyncio.AbstractEventLoop) -> None:
    """End the background work of module-level transports, before their loop closes."""
    for transport in list(_transport.transports):
        runtime = transport._keeper.runtime
        if runtime.running_on is loop:
            loop.run_until_complete(runtime.stop())


def reset_all() -> None:
    for transport in list(_transport.transports):
        # That would reset the whole fleet, whose Redis may not be the tests' own.
        if transport._keeper.fleet is None:
            transport.reset()
