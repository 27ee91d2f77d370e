"""Copying and inspecting httpx's requests and responses."""

from typing import Any

import httpx
from httpx._multipart import FileField, MultipartStream

from ._response import Received, Response

FETCHES = frozenset({"GET", "HEAD"})
READS = FETCHES | {"OPTIONS"}

# The response extension that marks a failure or a 429.
UNWELL = "resilience.unwell"


def header(headers: httpx.Headers, name: bytes) -> bytes:
    """A header's values in lower case, joined by commas. `name` is in lower case."""
    # `Headers.get` would first decode every header to guess their encoding.
    return b",".join([v for _, k, v in headers._list if k == name]).lower()


def raw_body(message: httpx.Request | httpx.Response) -> bytes | None:
    """The body as it is on the wire, if it is wholly in memory."""
    stream = message.stream
    if isinstance(stream, httpx.ByteStream):
        return stream._stream
    chunks = stream.chunks if isinstance(stream, Received) else None
    return None if chunks is None else b"".join(chunks)


def replayable(request: httpx.Request) -> bool:
    """Whether reading the body again gives the same bytes."""
    stream = request.stream
    if not isinstance(stream, MultipartStream):
        return isinstance(stream, httpx.ByteStream)
    files = (field.file for field in stream.fields if isinstance(field, FileField))
    return all(
        isinstance(file, (str, bytes)) or getattr(file, "seekable", bool)()
        for file in files
    )


def copy_request(request: httpx.Request, **changes: Any) -> httpx.Request:
    """A copy with headers of its own, so that the caller's request stays as it was."""
    copy = object.__new__(httpx.Request)
    vars(copy).update(vars(request), headers=request.headers.copy())
    vars(copy).update(changes)
    return copy


def unread(response: httpx.Response) -> httpx.Response:
    """A new response for the client to read, from one that may have been read."""
    headers, stream = response.headers, response.stream
    if response.is_closed:
        body = raw_body(response)
        if body is None:
            # Only the decoded content is left, so the headers must describe that.
            body, headers = response.content, headers.copy()
            if headers.pop("content-encoding", None) and "content-length" in headers:
                headers["content-length"] = str(len(body))
        stream = Received((body,))
    extensions = {k: v for k, v in response.extensions.items() if k != UNWELL}
    return Response(
        response.status_code, headers=headers, stream=stream, extensions=extensions
    )


def preview(response: httpx.Response, request: httpx.Request) -> httpx.Response:
    """A copy for users' functions: read if the body is in memory, else closed."""
    body = raw_body(response)
    copy = httpx.Response(
        response.status_code,
        headers=response.headers,
        stream=httpx.ByteStream(body or b""),
        request=request,
        extensions=response.extensions,
    )
    if body is None:
        copy.close()
        return copy
    try:
        copy.read()
    except httpx.DecodingError:
        pass  # It stays unread. The caller meets the same error on the original.
    return copy
