"""The transport: the order of the stack, and what users call."""

import asyncio
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import NoReturn, Self

import httpx
from httpx._types import CertTypes, VerifyTypes

from . import _checks
from ._engines.options import Options
from ._events import Listener, Snapshot
from ._fallbacks.chain import with_fallback
from ._guards.breaker import Circuit
from ._keeper import Keeper
from ._resend import send
from ._runtime import Runtime
from ._settings.policy import INHERIT, Inherit, Policy
from ._steering import CircuitControl, whole_url
from ._upstreams.call import Call
from ._upstreams.peers import BaseFleet
from ._upstreams.registry import Limits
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
        router = Router(default, hosts)
        limits = Limits(
            max_connections, max_hosts, keepalive_expiry, max_connection_age
        )
        if not isinstance(fleet, BaseFleet | None):
            # Only its type: a URL would show its password.
            raise TypeError(
                "fleet must be an httpx_resilience.redis.Fleet, "
                f"not a {type(fleet).__name__}"
            )
        if transport is not None:
            _checks.instance("transport", transport, httpx.AsyncBaseTransport)
            given = (
                verify is not True,
                not http1,
                http2,
                cert,
                proxy,
                uds,
                local_address,
            )
            if any(given):
                raise ValueError(
                    "With transport=, give TLS, HTTP/2, proxy and socket settings to "
                    "that transport: here they would have no effect"
                )
            reach: httpx.AsyncBaseTransport | Options = transport
        else:
            reach = Options(
                verify=verify,
                cert=cert,
                http1=http1,
                http2=http2,
                trust_env=trust_env,
                proxy=proxy,
                uds=uds,
                local_address=local_address,
            )
        self._inner = transport
        self._keeper = Keeper(router, limits, fleet, reach)
        for listener in (*_checks.collection("listeners", listeners), *overhearers):
            self.add_listener(listener)
        transports.add(self)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        runtime = self._keeper.runtime
        loop = asyncio._get_running_loop()
        if loop is None or runtime.running_on is not loop:
            runtime = await self._keeper.start()

        # Deadline, fallback, retry and hedge, breaker, rate limit, bulkhead, engine.
        call = Call(request, runtime.registry, runtime.engine, runtime.alarms)
        if call.plan.fallback:
            response = await with_fallback(call, runtime)
        else:
            response = await send(call)
        if 300 < response.status_code < 400 and response.has_redirect_location:
            call.pass_on(response)
        return response

    def snapshot(self) -> dict[str, Snapshot]:
        """Every partition as it is now, by name."""
        partitions = list(self._keeper.runtime.registry.partitions.values())
        return {partition.name: partition.snapshot() for partition in partitions}

    def add_listener(self, listener: Listener) -> None:
        """Let `listener` receive every event from now on, like those in `listeners`."""
        _checks.sync_function("A listener", listener, "event")
        self._keeper.listeners.append(listener)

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

        return CircuitControl(
            lambda action: self._keeper.steer(lambda r: act(r, action))
        )

    def reset(self) -> None:
        """Clear every partition, and the data that fallbacks hold in memory.

        With a `fleet`, this resets the circuits of every worker.
        """

        def reset(runtime: Runtime) -> None:
            runtime.registry.reset(runtime.now())
            for provider in (*self._keeper.router.providers(), *runtime.providers):
                provider.reset()

        self._keeper.steer(reset)

    def configure(
        self,
        *,
        default: Policy | None | Inherit = INHERIT,
        hosts: Mapping[str, Policy] | None | Inherit = INHERIT,
    ) -> None:
        """Replace `default`, `hosts` or both. States, connections and waiters stay."""
        keeper = self._keeper
        with keeper.lock:
            keeper.router = Router(
                keeper.router.default if default is INHERIT else default,
                keeper.router.hosts if hosts is INHERIT else hosts,
            )

        def configure(runtime: Runtime) -> None:
            runtime.registry.configure(keeper.router, runtime.now())
            runtime.adopt_configured()

        keeper.steer(configure)

    async def __aenter__(self) -> Self:
        if self._inner is not None:
            await self._inner.__aenter__()
        if asyncio._get_running_loop() is not None:
            peers = (await self._keeper.start()).registry.peers
            if peers is not None:
                await peers.ready()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None = None,
        exc_value: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        if await self._keeper.stop() and self._inner is not None:
            await self._inner.__aexit__(exc_type, exc_value, traceback)

    async def aclose(self) -> None:
        if await self._keeper.stop() and self._inner is not None:
            await self._inner.aclose()

    def handle_request(self, *_: object) -> NoReturn:
        raise TypeError("ResilientTransport is for httpx.AsyncClient, not httpx.Client")

    __enter__ = __exit__ = handle_request

    def __repr__(self) -> str:
        records = self.snapshot().values()
        return (
            f"<ResilientTransport partitions={len(records)}"
            f" open={sum(record.state != 'closed' for record in records)}"
            f" in_flight={sum(record.in_flight for record in records)}"
            f" queued={sum(record.queued for record in records)}>"
        )
