"""From a host and port to a connected channel."""

import asyncio
import errno
import ipaddress
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .channel import Channel

_STAGGER = 0.25
_BUFFER_SIZE = 256 * 1024
# Threads start only as needed. With few, a few hung names would stall every lookup.
_MOST_LOOKUPS = 1024

# This machine ran out of something. The upstream is not to blame.
LOCAL_ERRNOS = frozenset(
    {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}
)

Address = tuple[int, Any]  # A family, and what `connect` takes for it.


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
            addresses: list[Address] = [(socket.AF_UNIX, self.uds)]
        elif not 0 <= port < 65536:
            raise OSError(f"The port must be at most 65535, not {port}")
        else:
            addresses = await self._resolve(host, port)
        if len(addresses) == 1:
            sock = await self._open(addresses[0])
        else:
            sock = await self._race(addresses)
        channel = Channel(sock, self._buffer)
        # From here the transport owns the socket, and closes it on any exception.
        await asyncio.get_running_loop().create_connection(lambda: channel, sock=sock)
        return channel

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(wait=False)
            self._threads = None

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

    async def _open(self, address: Address) -> socket.socket:
        family, target = address
        sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            sock.setblocking(False)
            if self.uds is None:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if self.local_address is not None:
                    sock.bind((self.local_address, 0))
            await asyncio.get_running_loop().sock_connect(sock, target)
        except BaseException:
            sock.close()
            raise
        return sock

    async def _race(self, addresses: list[Address]) -> socket.socket:
        """Try every address, each a little after the one before (RFC 8305)."""
        waiting = addresses[::-1]
        running: list[asyncio.Task[socket.socket]] = []
        errors: list[BaseException] = []
        try:
            while waiting or running:
                if waiting:
                    running.append(asyncio.create_task(self._open(waiting.pop())))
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
    families: dict[int, list[Address]] = {}
    for family, _, _, _, target in records:
        families.setdefault(family, []).append((family, target))
    rounds = itertools.zip_longest(*families.values())
    return [address for turn in rounds for address in turn if address]


def _close_loser(task: asyncio.Task[socket.socket]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().close()
