"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any


class Chores:
    """Work that runs to its end even if whoever asked for it is cancelled."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(
        self, work: Coroutine[Any, Any, None], context: Context | None = None
    ) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def finish(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)
