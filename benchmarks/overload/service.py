"""A FastAPI service whose capacity is set by a pool of workers, not by the CPU."""

import asyncio
import sys

import uvicorn
from fastapi import FastAPI

from httpx_resilience import Priority
from httpx_resilience.asgi import LoadShedder

WORKERS, SERVICE = 10, 0.1
HEADER = "X-Request-Timeout-Ms"


def make_app(shed: bool) -> FastAPI:
    app, pool = FastAPI(), asyncio.Semaphore(WORKERS)

    @app.get("/{feature}")
    async def work() -> None:
        async with pool:
            await asyncio.sleep(SERVICE)

    if shed:
        app.add_middleware(
            LoadShedder,
            limit=WORKERS,
            priorities={"/buy": Priority.CRITICAL, "/browse": Priority.OPTIONAL},
            deadline_header=HEADER,
            health="/health",
        )
    return app


if __name__ == "__main__":
    app = make_app(shed="--shed" in sys.argv)
    uvicorn.run(app, port=int(sys.argv[-1]), log_level="error")
