"""The shop and its upstreams on uvicorn, on loopback, in the running event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from .app import make_app
from .upstreams import NAMES, Upstreams


@dataclass(frozen=True)
class Shop:
    url: str
    urls: dict[str, str]  # Of its upstreams, by name.
    upstreams: Upstreams


@asynccontextmanager
async def running_shop(outbox: Path, port: int = 0) -> AsyncIterator[Shop]:
    with ExitStack() as stack:
        front, *backs = (
            stack.enter_context(socket.create_server(("127.0.0.1", number)))
            for number in (port, *(0 for _ in NAMES))
        )
        urls: dict[str, str] = dict(zip(NAMES, map(_url, backs), strict=True))
        upstreams = Upstreams()
        app = make_app(urls, outbox)
        app.put("/upstreams/{name}/{mode}")(upstreams.switch)
        async with serving(upstreams.app, *backs), serving(app, front):
            yield Shop(_url(front), urls, upstreams)


class _Server(uvicorn.Server):
    def install_signal_handlers(self) -> None:
        """Two servers share the loop, so Ctrl-C is left to `asyncio.run`."""


@asynccontextmanager
async def serving(app: FastAPI, *sockets: socket.socket) -> AsyncIterator[None]:
    for sock in sockets:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _Server(uvicorn.Config(app, log_config=None, ws="none"))
    task = asyncio.create_task(server.serve(list(sockets)))
    try:
        while not server.started:
            if task.done():
                raise RuntimeError("uvicorn did not start")
            await asyncio.sleep(0.005)
        yield
    finally:
        server.should_exit = True
        await task


def _url(sock: socket.socket) -> str:
    return f"http://127.0.0.1:{sock.getsockname()[1]}"
