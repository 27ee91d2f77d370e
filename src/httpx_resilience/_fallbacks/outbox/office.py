"""What one transport runs for one location, however many `Outbox` objects name it."""

import asyncio
import math
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import httpx

from ..._events import logger
from ..._settings.provider import Station
from ..chain import ChainStation
from .delivery import Delivery
from .intake import Intake

if TYPE_CHECKING:
    from .provider import Outbox

_QUIET = 60.0  # Seconds before the same complaint is logged again.
_REMEMBERED_COMPLAINTS = 256


class Office:
    def __init__(self, first: "Outbox", station: Station) -> None:
        self._station = cast(ChainStation, station)
        self._location = first._location
        # One upstream's credentials must never go to another.
        self._for_strangers = replace(first, auth=None)
        self._on_requests: dict[tuple[str, bytes], "Outbox"] = {}
        self._complaints: dict[str, float] = {}
        self._store = self._location._open_outbox(station)
        self.intake = Intake(self._store)
        self.delivery = Delivery(self._store, station, self.outbox_for, self.complain)

    def partition_of(self, request: httpx.Request) -> str:
        return self._station.call(request).partition.name

    def meet(self, outbox: "Outbox", request: httpx.Request) -> None:
        """Remember an outbox that is in no policy of the transport."""
        if outbox.auth is None and self._configured_for(request) is None:
            self._on_requests[request.url.scheme, request.url.netloc] = outbox

    def outbox_for(self, request: httpx.Request) -> "Outbox":
        """The one whose settings apply when this request is delivered."""
        origin = request.url.scheme, request.url.netloc
        known = self._configured_for(request) or self._on_requests.get(origin)
        return known or self._for_strangers

    def complain(self, message: str, bug: Exception | None = None) -> None:
        now = asyncio.get_running_loop().time()
        if now >= self._complaints.get(message, -math.inf) + _QUIET:
            if len(self._complaints) >= _REMEMBERED_COMPLAINTS:
                self._complaints.clear()
            self._complaints[message] = now
            logger.error("%s", message, exc_info=bug)

    async def aclose(self) -> None:
        try:
            await self.delivery.aclose()
            await self.intake.aclose()
        finally:
            await self._store.aclose()

    def _configured_for(self, request: httpx.Request) -> "Outbox | None":
        for provider in self._station.call(request).host_plan.fallback:
            if getattr(provider, "_location", None) == self._location:
                outbox = cast("Outbox", provider)
                if outbox.takes(request.method):
                    return outbox
        return None
