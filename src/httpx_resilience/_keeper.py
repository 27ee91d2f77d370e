"""Giving a transport the right runtime, across event loops, threads and processes."""

import asyncio
import threading
from collections.abc import Callable

import httpx

from ._engines.interface import Engine
from ._engines.mend import engine_for
from ._engines.options import Options
from ._engines.sockets import SocketEngine
from ._events import Listener
from ._identity import identity_of
from ._runtime import Runtime, Wrapper
from ._upstreams.peers import BaseFleet
from ._upstreams.registry import Limits, Registry
from ._upstreams.routing import Router


class Keeper:
    """Holds what outlives a runtime, and builds each new one from it."""

    def __init__(
        self,
        router: Router,
        limits: Limits,
        fleet: BaseFleet | None,
        reach: httpx.AsyncBaseTransport | Options,
    ) -> None:
        self.router = router
        self.fleet = fleet
        self.listeners: list[Listener] = []  # Every partition holds this very list.
        self.drills: tuple[Wrapper, ...] = ()
        self.lock = threading.RLock()
        self._limits = limits
        self._reach = reach
        self.runtime = self._new_runtime()

    async def start(self) -> Runtime:
        loop = asyncio._get_running_loop()
        if loop is None:
            raise RuntimeError("ResilientTransport runs on asyncio only, not on trio")
        with self.lock:
            runtime = self._current()
            if runtime.on_another_thread():
                raise RuntimeError(
                    "This ResilientTransport is in use by an event loop in another "
                    "thread. Give each thread a transport of its own."
                )
            runtime.loop = loop
        if runtime.running_on is None:
            await runtime.start()
        return runtime

    async def stop(self) -> bool:
        """False if the transport is another thread's to close."""
        runtime = self._current()
        if runtime.on_another_thread():
            return False
        await runtime.stop()
        return True

    def steer(self, action: Callable[[Runtime], None]) -> None:
        """Act on the runtime now or, from another thread, in its loop's next turn."""
        runtime = self._current()
        if runtime.loop is not None and runtime.needs_its_loop():
            runtime.loop.call_soon_threadsafe(action, runtime)
        else:
            action(runtime)

    def set_drills(self, drills: tuple[Wrapper, ...]) -> None:
        self.drills = drills
        self.steer(lambda runtime: runtime.wrap_engine(drills))

    def _current(self) -> Runtime:
        """The runtime, begun afresh if it was for an earlier loop or process."""
        with self.lock:
            if not self.runtime.belongs_here():
                self.runtime.abandon()
                self.runtime = self._new_runtime()
            return self.runtime

    def _new_runtime(self) -> Runtime:
        peers = None if self.fleet is None else self.fleet._peers()
        registry = Registry(self.router, self._limits, self.listeners, peers)
        engine: Engine
        if isinstance(self._reach, Options):
            engine, identity = SocketEngine(self._reach), self._reach.identity
        else:
            engine, identity = engine_for(self._reach), identity_of(self._reach)
        runtime = Runtime(registry, engine, identity)
        runtime.wrap_engine(self.drills)
        return runtime
