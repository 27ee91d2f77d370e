"""A fixed answer."""

from dataclasses import dataclass, field
from typing import Any

import httpx
from httpx._types import HeaderTypes

from .. import _checks
from .._messages import raw_body
from .._response import Received, Response
from .._settings.provider import Answer, Need, Provider


@dataclass(frozen=True, kw_only=True, eq=False)
class Static(Provider):
    """Answers with a fixed response, made fresh for each call.

    Attributes:
        status_code: Its status.
        json: Its body, as data to encode.
        text: Its body, as text.
        content: Its body, as bytes.
        headers: Its headers.
        methods: The methods to answer, in place of GET and HEAD.
    """

    status_code: int = 200
    json: Any = None
    text: str | None = None
    content: bytes | None = None
    headers: HeaderTypes | None = field(default=None, repr=False)

    _headers: httpx.Headers = field(init=False, repr=False)
    _body: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.status("Static.status_code", self.status_code)
        bodies = {"json": self.json, "text": self.text, "content": self.content}
        given = [name for name, body in bodies.items() if body is not None]
        if len(given) > 1:
            raise ValueError(f"Static takes one body, not {' and '.join(given)}")
        _checks.instance("Static.text", self.text or "", str)
        _checks.instance("Static.content", self.content or b"", bytes)
        try:
            model = httpx.Response(self.status_code, headers=self.headers, **bodies)
        except (TypeError, ValueError, AttributeError, httpx.DecodingError) as error:
            raise TypeError(
                f"Static cannot encode its body or headers: {error}"
            ) from None
        object.__setattr__(self, "_headers", model.headers)
        object.__setattr__(self, "_body", raw_body(model))

    @property
    def instant(self) -> bool:
        return True

    async def answer(self, need: Need) -> Answer:
        stream = Received(() if need.request.method == "HEAD" else (self._body,))
        return Answer(Response(self.status_code, headers=self._headers, stream=stream))
