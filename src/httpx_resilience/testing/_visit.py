"""How faults are put together, and what passes through them: one attempt's visit."""

import asyncio
import copy
import inspect
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import httpx

from .. import _checks
from .._engines.interface import AWAITING, Phase, Timeouts
from .._messages import raw_body, unread
from .._timers import whole_microseconds

Answer: TypeAlias = (
    "Fault | httpx.Response | int | Exception"
    " | Callable[..., httpx.Response | Awaitable[httpx.Response] | Exception]"
)

_HEALTHY = httpx.Response(200, json={})


def check_answer(name: str, value: object) -> None:
    if isinstance(value, int):
        _checks.status(name, value)
    elif isinstance(value, type) and issubclass(value, Fault):
        raise TypeError(f"{name} must be {value.__name__}(...), not the class itself")
    elif isinstance(value, httpx.Response):
        if not value.is_closed and raw_body(value) is None:
            raise ValueError(
                f"{name} is a streamed response, which can be read only once: "
                "give a function that makes one"
            )
    elif not (callable(value) or isinstance(value, Exception)):
        raise TypeError(
            f"{name} must be a fault, a status, a response, an error or a function, "
            f"not {value!r}"
        )


class Memory:
    """What a fault keeps from one visit to the next."""

    def __init__(self, seed: str) -> None:
        self.calls = 0
        self.random = random.Random(seed)
        self.free_at: list[float] = []  # A heap: when each busy worker is done.
        self.backlog: deque[float] = deque()  # When each waiting call gets a worker.


@dataclass(eq=False)
class Fault:
    """The base of the failing upstreams. Each is a respx side effect.

    Where a fault takes a `then` or a `fault`, give another fault, a status, an
    `httpx.Response`, an error, or a function of the request, sync or async. Without a
    `then`, what gets through is answered `200 {}` or, in a drill, by the real upstream.
    """

    def __post_init__(self) -> None:
        if vars(self).get("fault", True) is None:
            check_answer(f"{type(self).__name__}.fault", None)
        for name, part in self._parts().items():
            check_answer(f"{type(self).__name__}.{name}", part)
        self._memory = self._new_memory(0)
        loop = asyncio._get_running_loop()
        self._began: float | None = None if loop is None else loop.time()

    @property
    def calls(self) -> int:
        """The attempts that reached it. respx leaves out those that were cut short."""
        return self._memory.calls

    async def __call__(
        self, request: httpx.Request, /, **groups: Any
    ) -> httpx.Response:
        if self._began is None:
            self._began = asyncio.get_running_loop().time()
        timeouts = request.extensions.get("timeout") or {}
        response = await Visit(request, timeouts, self._began, **groups).ask(self)
        response.request = request
        return response

    async def _meet(self, visit: "Visit", memory: Memory) -> httpx.Response:
        raise NotImplementedError

    def _new_memory(self, seed: int) -> Memory:
        # With its settings, so that two faults with the default seed draw differently.
        settings = [v for v in vars(self).values() if isinstance(v, int | float)]
        return Memory(f"{seed} {settings}")

    def _parts(self) -> dict[str, Answer]:
        parts = {name: vars(self).get(name) for name in ("fault", "then")}
        return {name: part for name, part in parts.items() if part is not None}


def afresh(answer: Answer, seed: int, made: dict[Fault, Fault] | None = None) -> Answer:
    """A copy that has seen no call. A fault that is used twice in it stays one."""
    made = {} if made is None else made
    if not isinstance(answer, Fault):
        return answer
    if answer not in made:
        new = made[answer] = copy.copy(answer)
        new._began = None
        new._memory = new._new_memory(seed)
        for name, part in answer._parts().items():
            setattr(new, name, afresh(part, seed, made))
    return made[answer]


def faults_in(answer: Answer) -> Iterator[Fault]:
    if isinstance(answer, Fault):
        yield answer
        for part in answer._parts().values():
            yield from faults_in(part)


class Visit:
    """One attempt on its way through the faults. It keeps httpx's timeouts."""

    def __init__(
        self, request: httpx.Request, timeouts: Timeouts, began: float, /, **groups: Any
    ) -> None:
        self._request = request
        self._timeouts = timeouts
        self._origin = began
        self._groups = groups  # What respx's URL pattern captured.
        self._silent = 0.0  # How long the head has been awaited.

    def elapsed(self) -> float:
        return round(asyncio.get_running_loop().time() - self._origin, 6)

    async def wait(self, seconds: float, phase: Phase = AWAITING) -> None:
        """Let `seconds` pass, unless the phase's timeout comes first."""
        if seconds > self._patience(phase):
            raise await self.hang(phase)
        self._enter(phase)
        await asyncio.sleep(whole_microseconds(seconds))
        self._silent += seconds

    async def hang(self, phase: Phase) -> httpx.TransportError:
        """Wait out the phase's timeout, for ever if it has none, and give its error."""
        self._enter(phase)
        patience = self._patience(phase)
        if patience == math.inf:
            await asyncio.Event().wait()
        await asyncio.sleep(whole_microseconds(patience))
        timeout = self._timeouts[phase.timeout]
        return injected(phase.error, f"Timed out after {timeout:g} s {phase.doing}")

    async def ask(
        self, answer: "Answer | None", healthy: httpx.Response = _HEALTHY
    ) -> httpx.Response:
        """A new, unread response from `answer`."""
        if answer is None:
            return await self._pass_on(healthy)
        if isinstance(answer, Fault):
            answer._memory.calls += 1
            return await answer._meet(self, answer._memory)
        if isinstance(answer, int):
            return _copy(httpx.Response(answer))
        if isinstance(answer, httpx.Response):
            return _copy(answer)
        if isinstance(answer, Exception):
            raise answer.with_traceback(None)
        if isinstance(answer, type) and issubclass(answer, Exception):
            raise answer("Injected fault")
        made = answer(self._request, **self._groups)
        response = await made if inspect.isawaitable(made) else made
        if not isinstance(response, httpx.Response):
            raise TypeError(f"{answer!r} must return a response, not {response!r}")
        return _copy(response)

    async def _pass_on(self, healthy: httpx.Response) -> httpx.Response:
        return _copy(healthy)

    def _enter(self, phase: Phase) -> None:
        """A drill tells its attempt what it waits for. A mock has nobody to tell."""

    def _patience(self, phase: Phase) -> float:
        timeout = self._timeouts.get(phase.timeout)
        if timeout is None:
            return math.inf
        return timeout - self._silent if phase is AWAITING else timeout


def injected(kind: type[httpx.TransportError], message: str) -> httpx.TransportError:
    """An error that nobody who meets it in a log will take for a real one."""
    return kind(f"{message} (injected fault)")


def _copy(response: httpx.Response) -> httpx.Response:
    response = unread(response)
    body = raw_body(response)
    if body is not None:
        response.stream = httpx.ByteStream(body)  # What respx takes for a whole body.
    return response
