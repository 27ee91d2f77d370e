"""The provider that a bare function in a policy stands for."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import ClassVar

import httpx

from .. import _checks
from .._messages import unread
from .provider import Answer, Need, Provider

Compute = Callable[
    [httpx.Request, Exception],
    httpx.Response | None | Awaitable[httpx.Response | None],
]


@dataclass(frozen=True, eq=False)
class Computed(Provider):
    """Answers with what your function returns.

    Attributes:
        function: `function(request, cause)`, sync or async. It returns a response, or
            `None` to leave the call to the next provider.
        methods: The methods to answer, in place of GET and HEAD.
    """

    function: Compute

    interruptible: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.function("A fallback function", self.function, "request", "cause")

    async def answer(self, need: Need) -> Answer | None:
        result = self.function(need.request, need.cause)
        response: object = await result if inspect.isawaitable(result) else result
        if response is None:
            return None
        if not isinstance(response, httpx.Response):
            raise TypeError(
                "A fallback function must return an httpx.Response or None, "
                f"not a {type(response).__name__}"
            )
        return Answer(unread(response))
