"""A stored request, in the form that every store holds."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import httpx

from ..._settings.policy import Policy
from ..._settings.provider import partition_label

State = Literal["waiting", "claimed", "dead"]


class Opened(NamedTuple):
    request: httpx.Request
    removed: list[str]  # The names of the credentials that it had.


class Letter(NamedTuple):
    id: str
    upstream: str  # Letters for one upstream never wait behind those for another.
    head: bytes
    body: bytes
    age: float = 0
    attempts: int = 0
    error: str | None = None
    state: State = "waiting"

    @classmethod
    def of(
        cls, request: httpx.Request, body: bytes, removed: Sequence[str], upstream: str
    ) -> "Letter":
        head = {
            "method": request.method,
            "url": str(request.url),
            "headers": [
                (name.decode("latin-1"), value.decode("latin-1"))
                for name, value in request.headers.raw
            ],
            "removed": removed,
            "partition": partition_label(request),
            "sni_hostname": request.extensions.get("sni_hostname"),
        }
        # The time comes first, so that ids sort in the order of acceptance.
        name = f"{time.time_ns() // 1000:013x}{secrets.token_hex(5)}"
        return cls(name, upstream, json.dumps(head).encode(), body)

    @property
    def size(self) -> int:
        return len(self.head) + len(self.body)

    def open(self) -> Opened | None:
        """A new request, or `None` if what is stored does not describe one."""
        try:
            head = json.loads(self.head)
            extensions = {}
            if head["partition"] is not None:
                extensions["resilience"] = Policy(partition=head["partition"])
            if head["sni_hostname"] is not None:
                extensions["sni_hostname"] = head["sni_hostname"]
            request = httpx.Request(
                head["method"],
                head["url"],
                headers=[
                    (name.encode("latin-1"), value.encode("latin-1"))
                    for name, value in head["headers"]
                ],
                stream=httpx.ByteStream(self.body),
                extensions=extensions,
            )
            request.read()
            return Opened(request, [str(name) for name in head["removed"]])
        except (ValueError, LookupError, TypeError, AttributeError, httpx.InvalidURL):
            return None
