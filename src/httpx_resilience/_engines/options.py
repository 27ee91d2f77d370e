"""How to reach upstreams: the arguments that httpx's own transport takes."""

import os
import ssl
from functools import cached_property

import httpx
from httpx._types import CertTypes, VerifyTypes
from httpx._utils import URLPattern, get_environment_proxies

from .. import _checks
from .._extras import needs
from .._identity import identity_of
from .interface import Origin


def _proxy(value: httpx.Proxy | httpx.URL | str) -> httpx.Proxy:
    try:
        proxy = value if isinstance(value, httpx.Proxy) else httpx.Proxy(value)
    except httpx.InvalidURL:
        # httpx's message may quote a password, having taken it for the port.
        raise ValueError(
            "proxy is not a URL. Percent-encode any / ? or # in its password"
        ) from None
    except ValueError:
        # httpx's message quotes the URL, which may hold a user's name.
        raise ValueError("A proxy's scheme must be http, https or socks5") from None
    if not proxy.url.host:
        raise ValueError("A proxy's URL must have a host")
    if proxy.url.scheme == "socks5":
        with needs("socks"):
            import socksio  # noqa: F401
    return proxy


class Options:
    def __init__(
        self,
        *,
        verify: VerifyTypes,
        cert: CertTypes | None,
        http1: bool,
        http2: bool,
        trust_env: bool,
        proxy: httpx.Proxy | httpx.URL | str | None,
        uds: str | os.PathLike[str] | None,
        local_address: str | None,
    ) -> None:
        for name, flag in ("http1", http1), ("http2", http2), ("trust_env", trust_env):
            _checks.instance(name, flag, bool)
        if not (http1 or http2):
            raise ValueError("http1 and http2 cannot both be False")
        if proxy is not None and uds is not None:
            raise ValueError("proxy and uds cannot be given together")
        if uds is not None:
            uds = os.fspath(uds) if isinstance(uds, os.PathLike) else uds
            _checks.instance("uds", uds, str)
        if local_address is not None:
            _checks.instance("local_address", local_address, str)
        if http2:
            with needs("http2"):
                import h2  # noqa: F401
        self.http1 = http1
        self.http2 = http2
        self.uds: str | None = uds
        self.local_address = local_address or None
        self.context = httpx.create_ssl_context(
            verify=verify, cert=cert, trust_env=trust_env
        )
        self._trust_env = trust_env

        self._proxies: list[tuple[URLPattern, httpx.Proxy | None]] = []
        if proxy is not None:
            self._proxies = [(URLPattern("all://"), _proxy(proxy))]
        elif trust_env and uds is None:
            for pattern, url in get_environment_proxies().items():
                self._proxies.append(
                    (URLPattern(pattern), _proxy(url) if url else None)
                )
            self._proxies.sort(key=lambda entry: entry[0])

        # Who we are to an upstream. A context may hold a certificate of its own.
        certificate = cert[0] if isinstance(cert, (tuple, list)) else cert
        context = identity_of(verify) if isinstance(verify, ssl.SSLContext) else None
        ways = [(str(p.url), p.auth, p.headers.raw) for _, p in self._proxies if p]
        self.identity = repr((certificate, context, uds, ways))

    def proxy_for(self, url: httpx.URL) -> httpx.Proxy | None:
        return next((proxy for key, proxy in self._proxies if key.matches(url)), None)

    def may_multiplex(self, origin: Origin) -> bool:
        return self.http2 and (origin.secure or not self.http1)

    @cached_property
    def proxy_context(self) -> ssl.SSLContext:
        """Trusts the public authorities and the user's, and shows no client cert."""
        context = httpx.create_ssl_context(trust_env=self._trust_env)
        if authorities := self.context.get_ca_certs(binary_form=True):
            context.load_verify_locations(cadata=b"".join(authorities))
        return context
