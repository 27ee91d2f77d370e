"""The provider that answers 202 for a request which it has stored."""

import asyncio
import json
import os
import uuid
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import httpx

from ... import _checks
from ..._errors import Unconfirmed
from ..._messages import copy_request, header, raw_body, replayable
from ..._resend.retry import retry_after
from ..._response import Received, Response
from ..._settings.protections import Backoff
from ..._settings.provider import Answer, Need, Provider, Station
from ..credentials import strip_credentials
from .courier import Restore, delay
from .letter import Letter
from .mocking import MOCKED, under_respx
from .office import Office
from .sqlite import File
from .store import Deposit, Location, Outage, OutboxError

_LARGEST_BODY = 16 * 2**20


@dataclass(frozen=True, eq=False)
class Outbox(Provider):
    """Answers 202 once the request is safely stored, and delivers it later.

    Delivery is at least once and in no order. Every try carries the same
    `Idempotency-Key`, by which the upstream can tell a repeat.

    Attributes:
        path: An SQLite file, which several processes may share, or a
            `httpx_resilience.redis.OutboxStore`.
        auth: Restores credentials, which are never stored: an `httpx.Auth`, or a
            function (sync or async) that gets the stored request and changes it or
            returns another. Without it, a request that has credentials is declined.
        max_age: Seconds after which an undelivered request becomes a dead letter.
        max_bytes: The most to hold, dead letters included.
        deadline: Seconds for one delivery, in place of the policy's deadline.
        backoff: The pause before each delivery of one request.
        concurrency: The most deliveries in flight from one process to one partition.
        methods: The methods to accept, in place of POST.
    """

    path: str | os.PathLike[str] | Location
    _: KW_ONLY
    auth: httpx.Auth | Restore | None = field(default=None, repr=False)
    max_age: float = 24 * 3600
    max_bytes: int = 256 * 2**20
    deadline: float = 30
    backoff: Backoff = Backoff(initial=1, maximum=60)
    concurrency: int = 10

    _location: Location = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("Outbox.max_age", self.max_age)
        _checks.count("Outbox.max_bytes", self.max_bytes)
        _checks.number("Outbox.deadline", self.deadline)
        _checks.instance("Outbox.backoff", self.backoff, Backoff)
        _checks.count("Outbox.concurrency", self.concurrency)
        if not (isinstance(self.auth, httpx.Auth | None) or callable(self.auth)):
            raise TypeError(
                "Outbox.auth must be an httpx.Auth or a function, "
                f"not a {type(self.auth).__name__}"
            )
        object.__setattr__(self, "_location", locate(self.path))

    def accepts(self, request: httpx.Request, own: bool) -> bool:
        if own and self.auth is not None:
            # Letters outlive their callers, so it would sign those of other users too.
            raise ValueError(
                "An Outbox with auth= cannot be set on a request: name it in the "
                "transport's default= or hosts="
            )
        return self.takes(request.method) and replayable(request)

    def takes(self, method: str) -> bool:
        return method == "POST" if self.methods is None else method in self.methods

    def start(self, station: Station) -> None:
        self._office(station).delivery.look_every(self.backoff.initial)

    def prepare(self, request: httpx.Request) -> httpx.Request:
        if header(request.headers, b"idempotency-key"):
            return request
        request = copy_request(request)
        request.headers["Idempotency-Key"] = str(uuid.uuid4())
        return request

    async def answer(self, need: Need) -> Answer | None:
        office = self._office(need.station)
        try:
            letter = await self._write(need.prepared, office)
            deposit = Deposit(letter, delay(self, 0, _asked(need)), self.max_bytes)
            # Asked for again, as the transport may have been closed meanwhile.
            error = await self._office(need.station).intake.add(deposit)
        except OutboxError as declined:
            error = declined
        if error is None:
            return Answer(_receipt(letter, need.prepared))
        if not isinstance(error, OutboxError):
            office.complain(str(error), None if type(error) is Unconfirmed else error)
            message = f"{error}, so the request may or may not be delivered"
            raise Unconfirmed(message) from need.cause
        message = f"A request was not stored for later. {error}"
        if not isinstance(error, Outage):
            office.complain(message)
        need.cause.add_note(message)
        return None

    def _office(self, station: Station) -> Office:
        return station.service(self._location, lambda: Office(self, station))

    async def _write(self, prepared: httpx.Request, office: Office) -> Letter:
        request, removed = strip_credentials(prepared)
        if removed and self.auth is None:
            raise OutboxError(
                f"It has credentials {removed}, which an outbox never "
                "stores: give Outbox(auth=...) to restore them at delivery"
            )
        office.meet(self, request)
        if removed and office.outbox_for(request).auth != self.auth:
            raise OutboxError(
                "Another Outbox, with another auth=, delivers to this upstream from "
                "the same place. Use one, whose auth= goes by the stored request"
            )
        upstream = office.partition_of(request) + (MOCKED if under_respx() else "")
        body = raw_body(request)
        if body is None:
            body = await asyncio.to_thread(_read_files, request)
        if len(body) > _LARGEST_BODY:
            raise OutboxError(f"Its body is over {_LARGEST_BODY // 2**20} MiB")
        return Letter.of(request, body, removed, upstream)


def locate(path: object) -> Location:
    if not isinstance(path, (str, os.PathLike)):
        if isinstance(path, Location):
            return path
        raise TypeError(f"Outbox.path must be a path or an OutboxStore, not {path!r}")
    text = os.fsdecode(path)
    if "://" in text:  # Not quoted, as it may hold a password.
        raise ValueError(
            "Outbox.path is a file's path, not a URL. "
            "For Redis, give an httpx_resilience.redis.OutboxStore"
        )
    if text.strip() in ("", ":memory:"):
        raise ValueError(f"Outbox.path must name a file, not {text!r}")
    return File(Path(text).expanduser().resolve())


def _asked(need: Need) -> float:
    if isinstance(need.cause, httpx.HTTPStatusError):
        return retry_after(need.cause.response) or 0
    return 0


def _read_files(request: httpx.Request) -> bytes:
    """A multipart body, or as much of it as shows that it is too long."""
    assert isinstance(request.stream, httpx.SyncByteStream)
    body = bytearray()
    try:
        for chunk in request.stream:
            body += chunk
            if len(body) > _LARGEST_BODY:
                return bytes(body)
    except (OSError, ValueError) as error:
        raise OutboxError(f"A file of it cannot be read again: {error}") from None
    length = header(request.headers, b"content-length")
    if length and length != b"%d" % len(body):
        raise OutboxError("A file of it has changed since the request was made")
    return bytes(body)


def _receipt(letter: Letter, request: httpx.Request) -> httpx.Response:
    key = request.headers["Idempotency-Key"]
    body = json.dumps({"outbox_id": letter.id, "idempotency_key": key}).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    return Response(202, headers=headers, stream=Received((body,)))
