"""What a transport holds for one event loop in one process."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable
from typing import cast

import httpx

from ._engines.interface import Engine
from ._errors import transport_closed
from ._events import Event, emit, logger
from ._resend import send
from ._settings.provider import Provider, S, Service
from ._upstreams.alarms import Alarms
from ._upstreams.call import Call
from ._upstreams.registry import Registry

# A forked child shares sockets and files with its parent. Finalizing its copies could
# disturb the parent, so it keeps them untouched.
_inherited: list["Runtime"] = []

Wrapper = Callable[[Engine], Engine]


class Runtime:
    def __init__(self, registry: Registry, engine: Engine, identity: str) -> None:
        self.registry = registry
        self.engine = self._bare_engine = engine
        self.identity = identity
        self.loop: asyncio.AbstractEventLoop | None = None
        self.running_on: asyncio.AbstractEventLoop | None = None  # None once stopped.
        self.providers: weakref.WeakSet[Provider] = weakref.WeakSet()
        self._pid = os.getpid()
        self._services: dict[Hashable, Service] = {}
        self._lifetime: AsyncGenerator[None, None] | None = None

    def belongs_here(self) -> bool:
        """False once its loop or its process is behind us."""
        if self._pid != os.getpid():
            return False
        loop, current = self.loop, asyncio._get_running_loop()
        if loop is None or loop is current or loop.is_running():
            return True
        return current is None and not loop.is_closed()

    def on_another_thread(self) -> bool:
        loop = self.loop
        running = loop is not None and loop.is_running()
        return running and loop is not asyncio._get_running_loop()

    def needs_its_loop(self) -> bool:
        """Whether a change must be left to the loop, which alone serves waiters."""
        if self.loop is None or self.loop.is_running():
            return self.on_another_thread()
        return any(p.snapshot().queued for p in self.registry.partitions.values())

    def now(self) -> float:
        return 0.0 if self.loop is None else self.loop.time()

    async def start(self) -> None:
        """Completes without yielding, so that no other call sees it half done."""
        assert self.loop is not None
        self.alarms = Alarms(self.loop, self)
        self.registry.open()
        self.running_on = self.loop
        self._lifetime = self._live()
        await anext(self._lifetime)
        try:
            if self.registry.peers is not None:
                self.registry.peers.start(self)
            self.adopt_configured()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        lifetime, self._lifetime = self._lifetime, None
        if lifetime is not None:
            await lifetime.aclose()

    def abandon(self) -> None:
        """Let go of what is left from another loop or another process."""
        if self._pid != os.getpid():
            _inherited.append(self)
        elif self.running_on is not None and not self.running_on.is_closed():
            # That loop is only paused. It closes the sockets if it ever runs again.
            self.registry.close()

    def wrap_engine(self, wrappers: Iterable[Wrapper]) -> None:
        self.engine = self._bare_engine
        for wrap in wrappers:
            self.engine = wrap(self.engine)

    def call(self, request: httpx.Request) -> Call:
        return Call(request, self.registry, self.engine, self.alarms)

    def adopt(self, provider: Provider) -> None:
        self.providers.add(provider)
        provider.start(self)

    def adopt_configured(self) -> None:
        if self.running_on is not None:
            for provider in self.registry.router.providers():
                self.adopt(provider)

    def service(self, key: Hashable, start: Callable[[], S]) -> S:
        if key not in self._services:
            if self.running_on is None:
                raise transport_closed()
            self._services[key] = start()
        return cast(S, self._services[key])

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await send(self.call(request))

    def emit(self, event: Event) -> None:
        emit(self.registry.listeners, event)

    async def _live(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators as it ends, even if nobody closes us."""
        try:
            yield
        finally:
            self.running_on = None
            services = list(self._services.values())[::-1]
            self._services.clear()
            self.registry.close()
            await asyncio.shield(self._wind_down(services))

    async def _wind_down(self, services: list[Service]) -> None:
        for service in services:
            try:
                await service.aclose()
            except Exception:
                logger.exception("Could not close %s", type(service).__name__)
        await self.engine.aclose()
        await asyncio.sleep(0)  # An aborted socket is closed in the loop's next turn.
