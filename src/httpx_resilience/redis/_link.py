"""One event loop's way to Redis, which never hangs and never raises a surprise."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from redis.asyncio import Redis
from redis.exceptions import ReadOnlyError, RedisError, ResponseError

from .._errors import redact
from .._events import logger
from .._timers import jitter
from ._address import Address

T = TypeVar("T")
Operation = Callable[["Redis[bytes]"], Awaitable[T]]

_CONNECTIONS = 8
_PAUSE = 0.5  # Between tries while Redis is away.
_REMEMBERED_COMPLAINTS = 256


class Unavailable(Exception):
    """Redis did not confirm an operation.

    Attributes:
        sent: Whether Redis may have carried it out all the same.
    """

    def __init__(self, message: str, *, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent


class Link:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self.up = True
        self.quiet = False  # Whoever uses it reports an outage in its own words.
        self._loop = asyncio.get_running_loop()
        self._client = address.client()
        self._pool: Any = self._client.connection_pool
        self._room = asyncio.Semaphore(_CONNECTIONS)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._retry_at = 0.0
        self._complaints: set[str] = set()
        self._closed = False

    async def run(self, operation: Operation[T], timeout: float | None = None) -> T:
        """What `operation(client)` returns. While Redis is away it fails at once.

        The operation has a task of its own, which outlives a cancelled caller: redis-py
        can swallow a cancellation.

        Raises:
            Unavailable: For a timeout and for every error of Redis or the network.
        """
        await self._room.acquire()
        if self._closed or (not self.up and self._loop.time() < self._retry_at):
            self._room.release()
            raise Unavailable(f"Redis at {self.address} is unavailable", sent=False)
        self._retry_at = self._loop.time() + _PAUSE
        task = self.spawn(self._supervise(operation, timeout or self.timeout))
        task.add_done_callback(lambda _: self._room.release())
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("The transport has been closed", sent=True)
        return task.result()

    async def script(
        self, source: str, keys: Sequence[str], args: Sequence[Any] = ()
    ) -> Any:
        """Run Lua, which is sent only to a server that does not have it yet."""
        return await self.run(lambda client: client.register_script(source)(keys, args))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that inherits no caller's deadline, and ends with the link."""
        task = self._loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def complain(self, message: str) -> None:
        """Log a warning, unless this very one was logged before."""
        if message not in self._complaints:
            if len(self._complaints) >= _REMEMBERED_COMPLAINTS:
                self._complaints.pop()
            self._complaints.add(message)
            logger.warning("%s", message)

    async def aclose(self) -> None:
        self._closed = True
        while self._tasks:
            await stop(self._tasks)
            await asyncio.sleep(0)
        await self._disconnect()

    async def _supervise(self, operation: Operation[T], timeout: float) -> T:
        async def attempt() -> T:
            # redis-py would use a connection that the server has closed. And those from
            # before an outage may be dead without a sign.
            for idle in self._pool._available_connections:
                if idle.is_connected and (not self.up or _ended(idle)):
                    await abort(idle)
            return await operation(self._client)

        task = self.spawn(attempt())
        # In steps, so that a blocked loop uses up one of them and not all the time.
        for _ in range(4):
            if not task.done():
                await asyncio.wait([task], timeout=timeout / 4)
        if not task.done():
            await stop({task})
            raise self.lost(f"no answer in {timeout:g} s")
        try:
            result = task.result()
        except ReadOnlyError:
            await self._disconnect()  # After a failover, its name leads elsewhere.
            raise self.lost("it is a replica", sent=False) from None
        except ResponseError as error:
            message = f"Redis at {self.address} refused a command: {_describe(error)}"
            self.complain(message)
            raise Unavailable(message, sent=False) from None
        except (RedisError, OSError) as error:
            refused = isinstance(error.__context__, ConnectionRefusedError)
            raise self.lost(_describe(error), sent=not refused) from None
        if not self.up:
            self.up = True
            logger.info("Redis at %s is back", self.address)
        return result

    def lost(self, why: str, sent: bool = True) -> Unavailable:
        message = f"Redis at {self.address} is unavailable ({why})"
        if self.up and not (self._closed or self.quiet):
            logger.warning("%s. This worker carries on with local state.", message)
        self.up = False
        self._retry_at = self._loop.time() + _PAUSE * jitter.uniform(0.5, 1)
        return Unavailable(message, sent=sent)

    async def _disconnect(self) -> None:
        pool = self._pool
        for connection in (*pool._available_connections, *pool._in_use_connections):
            await abort(connection)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Whoever waited for it may have gone.


async def stop(tasks: set[asyncio.Task[Any]]) -> None:
    """Cancel until they end, since redis-py can swallow a cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.01)


async def abort(connection: Any) -> None:
    """A polite close would wait for a server that may have stopped reading."""
    if connection.is_connected:
        connection._writer.transport.abort()
        await connection.disconnect(nowait=True)


def _ended(connection: Any) -> bool:
    return bool(connection._reader.at_eof() or connection._writer.is_closing())


def _describe(error: Exception) -> str:
    """Without the arguments that Redis quotes, which can be a password or a body."""
    redact(error)
    return str(error).partition(", with args")[0].rstrip(".") or type(error).__name__
