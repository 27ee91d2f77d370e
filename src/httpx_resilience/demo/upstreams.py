"""The two services, on loopback."""

import asyncio
import contextlib

from .story import SLOW_ANSWER

_ANSWER = b'HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\n{"ok": true}'


class Upstream:
    def __init__(self) -> None:
        self.healthy = asyncio.Event()
        self.healthy.set()

    async def start(self) -> str:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", backlog=512)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def stop(self) -> None:
        self._server.close()

    async def _serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        endings = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*endings):
            while True:
                await reader.readuntil(b"\r\n\r\n")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SLOW_ANSWER):
                        await self.healthy.wait()
                writer.write(_ANSWER)
