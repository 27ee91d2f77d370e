"""Group commit: all who arrive during one commit share the next."""

import asyncio
import contextvars
from collections import deque

from ..._errors import Unconfirmed
from ..._scopes import time_left
from ..._timers import call_at
from .store import Deposit, OutboxError, Store

_GROUP_LETTERS, _GROUP_BYTES = 500, 4 * 2**20


class _Ticket:
    __slots__ = ("_deposit", "result")

    def __init__(self, deposit: Deposit, result: asyncio.Future[Exception | None]):
        self._deposit = [deposit]
        self.result = result

    def take(self) -> Deposit | None:
        """The store's thread and a caller who gives up race for it, and one wins."""
        try:
            return self._deposit.pop()
        except IndexError:
            return None

    def resolve(self, error: Exception | None) -> None:
        if not self.result.done():
            self.result.set_result(error)

    def expire(self) -> None:
        if self.take() is not None:
            self.resolve(OutboxError("The outbox was busy until the call's deadline"))


class Intake:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Ticket] = deque()
        self._task: asyncio.Task[None] | None = None

    async def add(self, deposit: Deposit) -> Exception | None:
        """`None` once it is durable. An `OutboxError` if it is certain not to be."""
        loop, left = self._loop, time_left()
        ticket = _Ticket(deposit, loop.create_future())
        self._waiting.append(ticket)
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._run(), context=contextvars.Context())
        timer = left is not None and call_at(loop, loop.time() + left, ticket.expire)
        try:
            return await ticket.result
        finally:
            ticket.take()
            if timer:
                timer.cancel()

    async def aclose(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._waiting:
            await self._commit_group()

    async def _commit_group(self) -> None:
        group: list[_Ticket] = []

        def take() -> list[Deposit]:
            deposits, size = [], 0
            while self._waiting and len(group) < _GROUP_LETTERS and size < _GROUP_BYTES:
                ticket = self._waiting.popleft()
                if deposit := ticket.take():
                    group.append(ticket)
                    deposits.append(deposit)
                    size += deposit.letter.size
            return deposits

        failure: Exception = Unconfirmed("The outbox was stopped during a commit")
        try:
            fitted = await self._store.add(take)
            for ticket, fits in zip(group, fitted, strict=True):
                ticket.resolve(None if fits else OutboxError("The outbox is full"))
        except Exception as error:
            failure = error
            while self._waiting and not group:  # It could not even begin.
                self._waiting.popleft().resolve(error)
        finally:
            for ticket in group:
                ticket.resolve(failure)
