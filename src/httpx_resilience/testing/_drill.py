"""Faults in real traffic. They enter below the protections and above the engine."""

import asyncio
import random
from collections.abc import Callable, Iterable
from typing import Self

import httpx

from .. import _checks
from .._engines.inner import _NOTHING_SENT
from .._engines.interface import AWAITING, CONNECTING, Engine, Phase, Watch
from .._events import logger
from .._messages import raw_body
from .._response import Received
from .._transport import ResilientTransport
from ._bodies import as_source
from ._hosts import covers
from ._visit import Answer, Visit, afresh, check_answer


class Drill:
    """Injects a fault into a share of a transport's real attempts.

    It does nothing until it is started, or entered with `with`. The protections meet
    its faults as they would real ones, and all else goes out as it did before.

    Args:
        transport: The transport whose traffic is struck.
        fault: A fault, a status, a response, an error or a function of the request.
        share: The chance that an attempt is struck, from 0 to 1.
        hosts: Patterns, as in the transport's `hosts=`. `None` is every host.
        seed: The same seed strikes the same attempts.

    Attributes:
        struck: How many attempts were handed to the fault since the last start.
    """

    def __init__(
        self,
        transport: ResilientTransport,
        fault: Answer,
        *,
        share: float,
        hosts: str | Iterable[str] | None = None,
        seed: int | None = None,
    ) -> None:
        _checks.instance("transport", transport, ResilientTransport)
        check_answer("fault", fault)
        _checks.share("share", share, zero=True)
        if seed is not None:
            _checks.count("seed", seed, minimum=0)
        if hosts is not None:
            hosts = _checks.collection(
                "hosts", [hosts] if isinstance(hosts, str) else hosts
            )
        self.struck = 0
        self._transport = transport
        self._fault = fault
        self._share = share
        self._hosts = hosts
        self._covers = None if hosts is None else covers(hosts)
        self._seed = seed
        self._wrap: Callable[[Engine], Engine] | None = None

    @property
    def running(self) -> bool:
        """Whether it has been started and not stopped."""
        return self._wrap is not None

    def start(self) -> None:
        """Begin, with the fault as new. Does nothing if the drill is running."""
        if self.running:
            return
        self.struck = 0
        self._random = random.Random(self._seed)
        self._present = afresh(self._fault, self._random.getrandbits(32))
        loop = asyncio._get_running_loop()
        self._began = None if loop is None else loop.time()
        self._wrap = lambda engine: _DrilledEngine(engine, self)
        self._transport._keeper.set_drills(
            (*self._transport._keeper.drills, self._wrap)
        )
        logger.warning("A drill has begun: %r", self)

    def stop(self) -> None:
        """Strike no more calls. Those that were struck run their course."""
        wrap, self._wrap = self._wrap, None
        if wrap is not None:
            others = (
                drill for drill in self._transport._keeper.drills if drill is not wrap
            )
            self._transport._keeper.set_drills(tuple(others))
            logger.warning("A drill has ended: %r", self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        # Only the fault's kind: this is logged, and its parts are the user's text.
        fault = self._fault
        kind = fault if isinstance(fault, int) else type(fault).__name__
        hosts = "every host" if self._hosts is None else list(self._hosts)
        return f"<Drill {kind} share={self._share} on {hosts} struck={self.struck}>"

    def _strikes(self, request: httpx.Request) -> bool:
        # A call keeps its engine, so a retry may come here after the drill has ended.
        if not self.running or (self._covers and not self._covers(request.url)):
            return False
        return self._random.random() < self._share


class _DrilledEngine:
    def __init__(self, engine: Engine, drill: Drill) -> None:
        self._engine = engine
        self._drill = drill

    async def send(self, request: httpx.Request, watch: Watch) -> httpx.Response:
        drill = self._drill
        if drill._began is None:
            drill._began = asyncio.get_running_loop().time()
        if not drill._strikes(request):
            return await self._engine.send(request, watch)
        drill.struck += 1
        visit = _RealVisit(request, watch, self._engine, drill._began)
        return await visit.make(drill._present)

    async def aclose(self) -> None:
        await self._engine.aclose()


class _RealVisit(Visit):
    """Tells the attempt what an engine would, so that the resend rule acts the same."""

    def __init__(
        self, request: httpx.Request, watch: Watch, engine: Engine, began: float
    ) -> None:
        super().__init__(request, watch.timeouts, began)
        self._watch = watch
        self._engine = engine
        self._feigned = (
            False  # The attempt takes the request for sent, though it is not.
        )
        self._passed_on = False

    async def make(self, fault: Answer) -> httpx.Response:
        try:
            response = await self.ask(fault)
        except _NOTHING_SENT:
            self._take_back()
            raise
        except httpx.TransportError:
            self._feign_sending()
            raise
        self._feign_sending()
        body = raw_body(response)
        response.stream = as_source(response) if body is None else Received((body,))
        return response

    async def _pass_on(self, healthy: httpx.Response) -> httpx.Response:
        self._take_back()
        self._passed_on = True
        self._watch.enter(CONNECTING)
        return await self._engine.send(self._request, self._watch)

    def _enter(self, phase: Phase) -> None:
        if phase is AWAITING:
            self._feign_sending()
        else:
            self._watch.enter(phase)

    def _feign_sending(self) -> None:
        if not (self._feigned or self._passed_on):
            self._feigned = True
            self._watch.sending()
            self._watch.enter(AWAITING)
            self._watch.sent()

    def _take_back(self) -> None:
        if self._feigned:
            self._feigned = False
            self._watch.unsent()
