"""The transport: the order of the stack, and its life across loops and processes."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Self

import httpx
from httpx._types import CertTypes, VerifyTypes

from . import _checks
from ._engines.interface import Engine
from ._engines.mend import engine_for
from ._engines.options import Options
from ._engines.sockets import SocketEngine
from ._events import Listener, Snapshot
from ._fallbacks.chain import with_fallback
from ._guards.breaker import Circuit
from ._resend import send
from ._runtime import Runtime, Wrapper
from ._settings.policy import INHERIT, Inherit, Policy
from ._settings.provider import identity_of
from ._steering import CircuitControl, whole_url
from ._upstreams.call import Call
from ._upstreams.peers import BaseFleet
from ._upstreams.registry import Limits, Registry
from ._upstreams.routing import Router

# For the test kit: every live transport, and listeners that new ones start with.
transports: weakref.WeakSet["ResilientTransport"] = weakref.WeakSet()
overhearers: list[Listener] = []


class ResilientTransport(httpx.AsyncBaseTransport):
    """Gives each upstream a deadline, a breaker, a bulkhead and a pool of its own.

    A client that is given a transport ignores its own `verify`, `cert`, `limits` and
    `http2`, so give those here.

    Args:
        default: The policy for every host.
        hosts: Stronger policies, by `[scheme://]host[:port][/prefix]`.
        max_connections: The cap shared by all partitions that were not given a bulkhead
            by name. `None` is 768, or three times their limit if that is more.
        max_hosts: Idle partitions beyond this number are dropped.
        keepalive_expiry: Seconds after which an idle connection is closed.
        max_connection_age: Seconds after which a connection takes no new request.
        listeners: Functions that receive every event.
        fleet: An `httpx_resilience.redis.Fleet`, to share circuits and rate limits
            with other workers.
        transport: A transport to protect, in place of the built-in engines.
        verify: As for `httpx.AsyncHTTPTransport`.
        cert: As for `httpx.AsyncHTTPTransport`.
        http1: As for `httpx.AsyncHTTPTransport`.
        http2: As for `httpx.AsyncHTTPTransport`. Needs the extra `http2`.
        trust_env: Whether the environment's proxy and TLS variables apply.
        proxy: An HTTP, HTTPS or SOCKS5 proxy for every request.
        uds: A Unix socket to connect to, whatever the URL's host.
        local_address: The address to connect from.
    """

    def __init__(
        self,
        *,
        default: Policy | None = None,
        hosts: Mapping[str, Policy] | None = None,
        max_connections: int | None = None,
        max_hosts: int = 1024,
        keepalive_expiry: float | None = 5.0,
        max_connection_age: float | None = 300.0,
        listeners: Iterable[Listener] = (),
        fleet: BaseFleet | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
        verify: VerifyTypes = True,
        cert: CertTypes | None = None,
        http1: bool = True,
        http2: bool = False,
        trust_env: bool = True,
        proxy: httpx.Proxy | httpx.URL | str | None = None,
        uds: str | os.PathLike[str] | None = None,
        local_address: str | None = None,
    ) -> None:
        self._router = Router(default, hosts)
        self._limits = Limits(
            max_connections, max_hosts, keepalive_expiry, max_connection_age
        )
        self._listeners: list[Listener] = []  # Every partition holds this very list.
        for listener in (*_checks.collection("listeners", listeners), *overhearers):
            self.add_listener(listener)
        if not isinstance(fleet, BaseFleet | None):
            # Only its type: a URL would show its password.
            raise TypeError(
                "fleet must be an httpx_resilience.redis.Fleet, "
                f"not a {type(fleet).__name__}"
            )
        self._fleet = fleet
        self._reach: httpx.AsyncBaseTransport | Options
        if transport is None:
            self._reach = Options(
                verify=verify,
                cert=cert,
                http1=http1,
                http2=http2,
                trust_env=trust_env,
                proxy=proxy,
                uds=uds,
                local_address=local_address,
            )
        else:
            _checks.instance("transport", transport, httpx.AsyncBaseTransport)
            if (
                verify is not True
                or not http1
                or http2
                or cert
                or proxy
                or uds
                or local_address
            ):
                raise ValueError(
                    "With transport=, give TLS, HTTP/2, proxy and socket settings to "
                    "that transport: here they would have no effect"
                )
            self._reach = transport
        self._lock = threading.RLock()
        self._drills: tuple[Wrapper, ...] = ()
        self._runtime = self._new_runtime()
        transports.add(self)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        runtime = self._runtime
        loop = asyncio._get_running_loop()
        if loop is None or runtime.running_on is not loop:
            runtime = await self._start()

        # Deadline, fallback, retry and hedge, breaker, rate limit, bulkhead, engine.
        call = Call(request, runtime.registry, runtime.engine, runtime.alarms)
        if call.plan.fallback:
            response = await with_fallback(call, runtime)
        else:
            response = await send(call)
        if 300 < response.status_code < 400 and response.has_redirect_location:
            call.pass_on()
        return response

    def snapshot(self) -> dict[str, Snapshot]:
        """Every partition as it is now, by name."""
        partitions = list(self._runtime.registry.partitions.values())
        return {partition.name: partition.snapshot() for partition in partitions}

    def add_listener(self, listener: Listener) -> None:
        """Let `listener` receive every event from now on, like those in `listeners`."""
        _checks.plain_function("A listener", listener)
        self._listeners.append(listener)

    def circuit(
        self, url: str | httpx.URL, *, partition: str | None = None
    ) -> CircuitControl:
        """The circuit that guards calls to `url`, or those with a `partition` label.

        A name from `snapshot` works as `url`, with its label.
        """
        target = whole_url(url)
        if partition is None:
            partition = target.fragment or None
        else:
            _checks.instance("partition", partition, str)

        def act(runtime: Runtime, action: Callable[[Circuit], None]) -> None:
            place = runtime.registry.place(target)
            plan, prefix, _ = place.route(target)
            label = plan.partition if partition is None else partition
            found = runtime.registry.partition(place, prefix, label, runtime.now())
            action(found.circuit)
            if found.peers is not None:
                found.peers.steered(found)

        return CircuitControl(lambda action: self._steer(lambda r: act(r, action)))

    def reset(self) -> None:
        """Clear every partition, and the data that fallbacks hold in memory.

        With a `fleet`, this resets the circuits of every worker.
        """

        def reset(runtime: Runtime) -> None:
            runtime.registry.reset(runtime.now())
            for provider in (*self._router.providers(), *runtime.providers):
                provider.reset()

        self._steer(reset)

    def configure(
        self,
        *,
        default: Policy | None | Inherit = INHERIT,
        hosts: Mapping[str, Policy] | None | Inherit = INHERIT,
    ) -> None:
        """Replace `default`, `hosts` or both. States, connections and waiters stay."""
        with self._lock:
            self._router = Router(
                self._router.default if default is INHERIT else default,
                self._router.hosts if hosts is INHERIT else hosts,
            )

        def configure(runtime: Runtime) -> None:
            runtime.registry.configure(self._router, runtime.now())
            runtime.adopt_configured()

        self._steer(configure)

    async def __aenter__(self) -> Self:
        if not isinstance(self._reach, Options):
            await self._reach.__aenter__()
        if asyncio._get_running_loop() is not None:
            await self._start()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None = None,
        exc_value: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        if await self._stop() and not isinstance(self._reach, Options):
            await self._reach.__aexit__(exc_type, exc_value, traceback)

    async def aclose(self) -> None:
        if await self._stop() and not isinstance(self._reach, Options):
            await self._reach.aclose()

    def __repr__(self) -> str:
        records = self.snapshot().values()
        return (
            f"<ResilientTransport partitions={len(records)}"
            f" open={sum(record.state != 'closed' for record in records)}"
            f" in_flight={sum(record.in_flight for record in records)}"
            f" queued={sum(record.queued for record in records)}>"
        )

    def _new_runtime(self) -> Runtime:
        peers = None if self._fleet is None else self._fleet._peers()
        registry = Registry(self._router, self._limits, self._listeners, peers)
        engine: Engine
        if isinstance(self._reach, Options):
            engine, identity = SocketEngine(self._reach), self._reach.identity
        else:
            engine = engine_for(self._reach)
            identity = identity_of(self._reach)
        runtime = Runtime(registry, engine, identity)
        runtime.wrap_engine(self._drills)
        return runtime

    def _set_drills(self, drills: tuple[Wrapper, ...]) -> None:
        self._drills = drills
        self._steer(lambda runtime: runtime.wrap_engine(drills))

    def _current(self) -> Runtime:
        """The runtime, begun afresh if it was for an earlier loop or process."""
        if not self._runtime.belongs_here():
            self._runtime.abandon()
            self._runtime = self._new_runtime()
        return self._runtime

    async def _start(self) -> Runtime:
        loop = asyncio._get_running_loop()
        if loop is None:
            raise RuntimeError("ResilientTransport runs on asyncio only, not on trio")
        with self._lock:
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

    async def _stop(self) -> bool:
        """False if the transport is another thread's to close."""
        runtime = self._current()
        if runtime.on_another_thread():
            return False
        await runtime.stop()
        return True

    def _steer(self, action: Callable[[Runtime], None]) -> None:
        with self._lock:
            runtime = self._current()
        if runtime.loop is not None and runtime.needs_its_loop():
            runtime.loop.call_soon_threadsafe(action, runtime)
        else:
            action(runtime)
