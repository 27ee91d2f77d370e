"""From a host and port to a connected channel."""

import asyncio
import contextlib
import errno
import ipaddress
import itertools
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .channel import Channel

_STAGGER = 0.25
_BACKLOG_PAUSE = 0.005
# More than TLS yields from one read, so that none of it waits while the peer closes.
_BUFFER_SIZE = 512 * 1024
# Threads start only as needed. With few, a few hung names would stall every lookup.
_MOST_LOOKUPS = 1024

# This machine ran out of something. The upstream is not to blame.
LOCAL_ERRNOS = frozenset(
    {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}
)

Address = tuple[int, Any]  # A family, and what `connect` takes for it.
Route = tuple[int, Any, Any]  # The same, and what `bind` takes, if anything.


class Dialer:
    def __init__(self, uds: str | None, local_address: str | None) -> None:
        self.uds = uds
        self.local_address = local_address
        self._buffer = memoryview(bytearray(_BUFFER_SIZE))
        self._lookups: dict[tuple[str, int], asyncio.Future[list[Address]]] = {}
        self._threads: ThreadPoolExecutor | None = None

    async def connect(self, host: str, port: int) -> Channel:
        """Raises `OSError`."""
        if self.uds is not None:
            sock = await _open_unix(self.uds)
        else:
            routes = await self._routes(host, port)
            sock = await (_race(routes) if routes[1:] else _open(routes[0]))
        channel, loop = Channel(sock, self._buffer), asyncio.get_running_loop()
        # Cancelled here, uvloop would close the descriptor but leave it to `sock` too,
        # which would later close whatever had been given that number since.
        adopting = loop.create_task(loop.create_connection(lambda: channel, sock=sock))
        try:
            await asyncio.shield(adopting)
        except BaseException:
            adopting.add_done_callback(lambda task: _drop(task, channel))
            raise
        return channel

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(wait=False)
            self._threads = None

    async def _routes(self, host: str, port: int) -> list[Route]:
        if not 0 <= port < 65536:
            raise OSError(f"The port must be at most 65535, not {port}")
        addresses = await self._resolve(host, port)
        if self.local_address is None:
            return [(family, target, None) for family, target in addresses]
        sources = dict(reversed(await self._resolve(self.local_address, 0)))
        routes = [(f, target, sources[f]) for f, target in addresses if f in sources]
        if not routes:
            raise OSError(f"{host} has no address in the family of local_address")
        return routes

    async def _resolve(self, host: str, port: int) -> list[Address]:
        try:
            version = ipaddress.ip_address(host).version
            return [(socket.AF_INET if version == 4 else socket.AF_INET6, (host, port))]
        except ValueError:
            pass
        key = (host, port)
        if key not in self._lookups:
            if self._threads is None:
                self._threads = ThreadPoolExecutor(
                    _MOST_LOOKUPS, "httpx-resilience-dns"
                )
            loop = asyncio.get_running_loop()
            lookup = loop.run_in_executor(self._threads, _look_up, host, port)
            self._lookups[key] = lookup
            # Asking for the exception marks it as seen, in case every caller has left.
            lookup.add_done_callback(lambda _: self._lookups.pop(key).exception())
        return await asyncio.shield(self._lookups[key])


async def _open(route: Route) -> socket.socket:
    family, target, source = route
    with _new_socket(family) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if source is not None:
            sock.bind(source)
        await asyncio.get_running_loop().sock_connect(sock, target)
        return sock


async def _open_unix(path: str) -> socket.socket:
    with _new_socket(socket.AF_UNIX) as sock:
        while True:
            try:
                sock.connect(path)
                return sock
            except BlockingIOError:
                # The backlog is full. `sock_connect` would take that for success.
                await asyncio.sleep(_BACKLOG_PAUSE)


@contextlib.contextmanager
def _new_socket(family: int) -> Iterator[socket.socket]:
    """Closed only if the block raises."""
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        yield sock
    except BaseException:
        sock.close()
        raise


async def _race(routes: list[Route]) -> socket.socket:
    """Try every address, each a little after the one before (RFC 8305)."""
    waiting = routes[::-1]
    running: list[asyncio.Task[socket.socket]] = []
    errors: list[BaseException] = []
    try:
        while waiting or running:
            if waiting:
                running.append(asyncio.create_task(_open(waiting.pop())))
            await asyncio.wait(
                running,
                timeout=_STAGGER if waiting else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for task in [task for task in running if task.done()]:
                running.remove(task)
                if (error := task.exception()) is None:
                    return task.result()
                errors.append(error)
    finally:
        for task in running:
            task.cancel()
            task.add_done_callback(_close_loser)
    # A family that this machine cannot use says least about the upstream.
    raise min(errors, key=lambda e: getattr(e, "errno", None) in LOCAL_ERRNOS)


def _look_up(host: str, port: int) -> list[Address]:
    """A name's addresses, with the families taking turns."""
    try:
        records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(f"Not a valid host name: {error}") from None
    except socket.gaierror:
        # Out of descriptors, the resolver blames the name. Then this raises the truth.
        socket.socket().close()
        raise
    families: dict[int, list[Address]] = {}
    for family, _, _, _, target in records:
        families.setdefault(family, []).append((family, target))
    rounds = itertools.zip_longest(*families.values())
    return [address for turn in rounds for address in turn if address]


def _close_loser(task: asyncio.Task[socket.socket]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().close()


def _drop(adopting: asyncio.Task[Any], channel: Channel) -> None:
    if adopting.cancelled() or adopting.exception():
        channel.sock.close()
    else:
        channel.abort()
