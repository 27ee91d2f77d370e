"""The shop. All of its protection is in `make_transport` and one `add_middleware`."""

import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import httpx
import prometheus_client
from fastapi import BackgroundTasks, FastAPI, HTTPException, Response

from httpx_resilience import (
    Bulkhead,
    DeadlineExceeded,
    Outbox,
    Policy,
    Priority,
    Rejected,
    ResilientTransport,
    Static,
)
from httpx_resilience.asgi import LoadShedder
from httpx_resilience.prometheus import instrument

PRODUCTS = {1: "Teapot", 2: "Kettle", 3: "Mug"}
POPULAR = ["Kettle", "Mug"]
DEADLINE_HEADER = "X-Request-Timeout-Ms"


def make_transport(urls: Mapping[str, str], outbox: Path) -> ResilientTransport:
    return ResilientTransport(
        default=Policy(deadline=0.5, deadline_header=DEADLINE_HEADER),
        hosts={
            urls["recommendations"]: Policy(
                bulkhead=Bulkhead(limit=20, queue=20),
                fallback=Static(json=POPULAR),
            ),
            urls["reviews"]: Policy(
                bulkhead=Bulkhead(limit=20, queue=20),
                fallback=Static(status_code=204),
            ),
            # No fallback: a payment must never look done when it was not.
            urls["payments"]: Policy(deadline=2, bulkhead=Bulkhead(limit=50)),
            urls["notifications"]: Policy(fallback=Outbox(outbox)),
        },
        trust_env=False,
    )


def make_app(urls: Mapping[str, str], outbox: Path) -> FastAPI:
    """`urls` gives each upstream's origin by name."""
    client = httpx.AsyncClient(transport=instrument(make_transport(urls, outbox)))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    app = FastAPI(title="Shop", lifespan=lifespan)
    app.add_middleware(
        LoadShedder,
        limit=100,
        reserved=20,
        priorities={
            "/products": Priority.OPTIONAL,
            "/checkout": Priority.CRITICAL,
            "/metrics": Priority.CRITICAL,
        },
        deadline=5,
        deadline_header=DEADLINE_HEADER,
        health="/health",
    )

    @app.get("/products/{product}")
    async def product_page(product: int) -> dict[str, Any]:
        page: dict[str, Any] = {"name": _name(product)}

        async def add_section(name: str) -> None:
            response = await client.get(f"{urls[name]}/{name}/{product}")
            if response.status_code == 200:
                page[name] = response.json()

        async with anyio.create_task_group() as sections:
            sections.start_soon(add_section, "recommendations")
            sections.start_soon(add_section, "reviews")
        return page

    @app.post("/checkout/{product}")
    async def checkout(product: int, tasks: BackgroundTasks) -> dict[str, str]:
        order = {"order": uuid.uuid4().hex, "product": _name(product)}
        try:
            payment = await client.post(f"{urls['payments']}/payments", json=order)
            payment.raise_for_status()
        except (Rejected, DeadlineExceeded):
            raise  # The shedder answers 503 with Retry-After, or 504.
        except httpx.HTTPError as error:
            raise HTTPException(502, "The payment was not confirmed") from error
        # After the response, where the caller's deadline no longer applies.
        tasks.add_task(send_receipt, order)
        return order

    async def send_receipt(order: dict[str, str]) -> None:
        await client.post(f"{urls['notifications']}/notifications", json=order)

    @app.get("/metrics")
    async def metrics() -> Response:
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return Response(prometheus_client.generate_latest(), headers=headers)

    return app


def _name(product: int) -> str:
    if product not in PRODUCTS:
        raise HTTPException(404, "No such product")
    return PRODUCTS[product]
