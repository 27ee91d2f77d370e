"""Which parts of a request are credentials."""

import re
from urllib.parse import unquote_plus

import httpx

from .._messages import copy_request

_SECRET = re.compile("auth|key|token|secret|passw|credential|jwt")
# These say what is asked for. Without them a request would get a different answer.
_HARMLESS = re.compile(
    r"keyword|author(?!i[sz])|max[-_]?tokens|(page|next|continuation)[-_]?token"
    r"|(idempotency|sort|order|group|partition)[-_]?key"
)


def _names_secret(name: str) -> bool:
    return bool(_SECRET.search(_HARMLESS.sub(" ", name.lower())))


def is_credential(header: str) -> bool:
    return header.lower() == "cookie" or _names_secret(header)


def strip_headers(request: httpx.Request) -> tuple[httpx.Request, list[str]]:
    """Like `strip_credentials`, but leaves the URL as it is."""
    found, headers = [], []
    for name, value in request.headers.raw:
        if is_credential(name.decode("latin-1")):
            found.append(name.decode("latin-1"))
        else:
            headers.append((name, value))
    return copy_request(request, headers=httpx.Headers(headers)), found


def strip_credentials(request: httpx.Request) -> tuple[httpx.Request, list[str]]:
    """A copy without credentials, and the names of those that the request had."""
    request, found = strip_headers(request)
    if request.url.userinfo:
        found.insert(0, "userinfo")
    # Split by hand, so that the parameters that stay keep their exact spelling.
    query = []
    for pair in request.url.query.split(b"&"):
        parameter = unquote_plus(pair.partition(b"=")[0].decode())
        if _names_secret(parameter):
            found.append(parameter)
        else:
            query.append(pair)
    if found:
        request.url = request.url.copy_with(
            userinfo=b"", query=b"&".join(query) or None
        )
    return request, found
