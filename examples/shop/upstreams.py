"""Stand-ins for the services that the shop calls, with a switch to break each."""

from collections import Counter
from typing import Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Request

Name = Literal["recommendations", "reviews", "payments", "notifications"]
Mode = Literal["healthy", "failing", "hung"]
NAMES: tuple[Name, ...] = ("recommendations", "reviews", "payments", "notifications")


class Upstreams:
    """One application serves all four, each on a port of its own."""

    def __init__(self) -> None:
        self.modes: dict[str, Mode] = dict.fromkeys(NAMES, "healthy")
        self.received: dict[str, list[Any]] = {"payments": [], "notifications": []}
        self.refused: Counter[str] = Counter()
        self.app = app = FastAPI(dependencies=[Depends(self._misbehave)])

        @app.get("/recommendations/{product}")
        async def recommendations(product: int) -> list[str]:
            return [f"Spare lid for product {product}", "Tea cosy"]

        @app.get("/reviews/{product}")
        async def reviews(product: int) -> list[dict[str, Any]]:
            return [{"product": product, "stars": 5, "text": "Holds water."}]

        @app.post("/payments")
        async def pay(order: dict[str, str]) -> None:
            self.received["payments"].append(order)

        @app.post("/notifications")
        async def notify(order: dict[str, str]) -> None:
            self.received["notifications"].append(order)

    async def switch(self, name: Name, mode: Mode) -> dict[str, Mode]:
        """Break an upstream, or mend it."""
        self.modes[name] = mode
        return self.modes

    async def _misbehave(self, request: Request) -> None:
        name = request.url.path.split("/")[1]
        mode = self.modes[name]
        if mode == "hung":
            while (await request.receive())["type"] != "http.disconnect":
                pass
        if mode != "healthy":
            self.refused[name] += 1
            raise HTTPException(503)
