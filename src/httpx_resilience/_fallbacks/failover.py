"""The same request at another origin."""

import re
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import ClassVar

import httpx

from .. import _checks
from .._messages import READS, copy_request, replayable
from .._settings.provider import Answer, Need, Provider
from .._upstreams.hop import SCREEN
from .credentials import strip_credentials, strip_headers


@dataclass(frozen=True, eq=False)
class Failover(Provider):
    """Sends the request to another origin, through that origin's own partition.

    Attributes:
        url: The other origin, such as `https://backup.internal`.
        forward_credentials: Whether the other origin may see the request's credentials.
        methods: Writes that may be sent there even if the first origin saw them.
    """

    url: str | httpx.URL
    _: KW_ONLY
    forward_credentials: bool = False

    _origin: httpx.URL = field(init=False, repr=False)

    needs_time: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.instance("Failover.forward_credentials", self.forward_credentials, bool)
        if not isinstance(self.url, httpx.URL):
            _checks.instance("Failover.url", self.url, str)
        # Checked first, so that the errors below can quote the URL.
        if re.search("[@?#]", str(self.url)):
            raise ValueError("Failover.url takes no userinfo, query or fragment")
        try:
            origin = httpx.URL(str(self.url).strip())
        except httpx.InvalidURL as error:
            raise ValueError(f"Failover.url is not a URL: {error}") from None
        if (
            origin.scheme not in ("http", "https")
            or not origin.host
            or origin.path != "/"
        ):
            raise ValueError(
                f"Failover.url must be an origin like https://host, not {self.url!r}"
            )
        object.__setattr__(self, "_origin", origin)

    def accepts(self, request: httpx.Request, own: bool) -> bool:
        return replayable(request)

    async def answer(self, need: Need) -> Answer | None:
        method = need.request.method
        if need.sent and method not in READS and method not in (self.methods or ()):
            return None
        if self.forward_credentials:
            request = copy_request(need.prepared)
        else:
            request, _ = strip_credentials(need.prepared)
        request.url = self._origin.copy_with(raw_path=request.url.raw_path)
        request.headers["Host"] = request.url.netloc.decode()
        request.extensions = {
            k: v for k, v in request.extensions.items() if k != "sni_hostname"
        }
        response = await need.send(request)

        # The client would take both as coming from the origin that it asked.
        response.headers.pop("set-cookie", None)
        response.headers.pop("set-cookie2", None)
        if "location" in response.headers:
            try:
                target = request.url.join(response.headers["location"])
                response.headers["location"] = str(target)
            except (httpx.InvalidURL, ValueError):
                pass  # httpx reports it to a caller who follows it.
            if not self.forward_credentials:
                # httpx follows a redirect with the headers of the caller's request.
                screen = partial(_screen, need.request.url)
                response.extensions = {**response.extensions, SCREEN: screen}
        return Answer(response)


def _screen(home: httpx.URL, request: httpx.Request) -> httpx.Request:
    if (request.url.scheme, request.url.netloc) == (home.scheme, home.netloc):
        return request
    return strip_headers(request)[0]
