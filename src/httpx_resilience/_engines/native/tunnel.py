"""Getting a channel through any proxy and TLS, to where a request can be sent."""

import base64
import ssl

import httpcore
import httpx
from httpx._transports.default import map_httpcore_exceptions

from ..._errors import redact
from ..._settings.patterns import DEFAULT_PORTS
from ..interface import CONNECTING, TUNNELLING, Origin, Watch
from ..options import Options
from ..pool import Connection
from .channel import Channel
from .dial import Dialer
from .trace import Step
from .writer import Headers, with_defaults

_PROXY_PORTS = DEFAULT_PORTS | {"socks5": 1080}


async def establish(
    connection: Connection,
    request: httpx.Request,
    watch: Watch,
    options: Options,
    dialer: Dialer,
) -> tuple[Channel, Headers | None]:
    """The channel and, if it ends at a forwarding proxy, the headers for that proxy."""
    origin = first_hop = watch.origin
    _check(origin)
    proxy = options.proxy_for(request.url)
    if proxy is not None:
        url = proxy.url
        port = url.port or _PROXY_PORTS[url.scheme]
        first_hop = Origin(url.scheme, url.raw_host.decode(), port)
    try:
        channel = await _connect(request, first_hop, dialer)
        connection.attach(channel)
        if proxy is not None:
            if first_hop.secure:
                await _secure(channel, request, watch, options.proxy_context, first_hop)
            if first_hop.scheme != "socks5" and not origin.secure:
                return channel, _proxy_headers(proxy)
            watch.enter(TUNNELLING)
            with map_httpcore_exceptions():
                tunnel = _socks if first_hop.scheme == "socks5" else _http_connect
                await tunnel(channel, request, origin, proxy)
        if origin.secure:
            named = origin._replace(
                host=request.extensions.get("sni_hostname") or origin.host
            )
            await _secure(
                channel, request, watch, options.context, named, options.http2
            )
    except httpx.ProtocolError as error:
        redact(error)
        raise
    except OSError as error:
        raise httpx.ConnectError(str(error) or type(error).__name__) from error
    if connection.closed:
        raise httpx.ConnectError("The transport has been closed")
    return channel, None


def _check(origin: Origin) -> None:
    if origin.scheme not in DEFAULT_PORTS:
        raise httpx.UnsupportedProtocol(
            f"A URL must start with http:// or https://, not {origin.scheme!r}"
        )
    if not origin.host:
        raise httpx.UnsupportedProtocol("The URL has no host")


async def _connect(request: httpx.Request, hop: Origin, dialer: Dialer) -> Channel:
    timeout = request.extensions.get("timeout", {}).get("connect")
    details: dict[str, object]
    if dialer.uds is not None:
        name, details = "connect_unix_socket", {"path": dialer.uds}
    else:
        name = "connect_tcp"
        details = {"host": hop.host, "port": hop.port}
        details["local_address"] = dialer.local_address
    channel = None
    try:
        async with Step(
            request,
            f"connection.{name}",
            **details,
            timeout=timeout,
            socket_options=None,
        ) as step:
            channel = await dialer.connect(hop.host, hop.port)
            step.result = channel.stream
    except BaseException:
        if channel is not None:
            channel.abort()
        raise
    return channel


async def _secure(
    channel: Channel,
    request: httpx.Request,
    watch: Watch,
    context: ssl.SSLContext,
    peer: Origin,
    http2: bool = False,
) -> None:
    async with Step(
        request,
        "connection.start_tls",
        ssl_context=context,
        server_hostname=peer.host,
        timeout=watch.timeouts.get("connect"),
    ) as step:
        watch.enter(CONNECTING)
        # Set at each handshake, since other transports may share the user's context.
        context.set_alpn_protocols(["http/1.1", "h2"] if http2 else ["http/1.1"])
        await channel.start_tls(context, peer.host)
        step.result = channel.stream


def _proxy_headers(proxy: httpx.Proxy) -> Headers:
    if proxy.raw_auth is None:
        return proxy.headers.raw
    secret = base64.b64encode(b":".join(proxy.raw_auth))
    return [(b"Proxy-Authorization", b"Basic " + secret), *proxy.headers.raw]


async def _http_connect(
    channel: Channel, request: httpx.Request, origin: Origin, proxy: httpx.Proxy
) -> None:
    target = origin.authority.encode()
    url = httpcore.URL(scheme=b"http", host=proxy.url.raw_host, port=80, target=target)
    defaults = [(b"Host", target), (b"Accept", b"*/*")]
    connect = httpcore.Request(
        b"CONNECT",
        url,
        headers=with_defaults(defaults, _proxy_headers(proxy)),
        extensions={"trace": request.extensions.get("trace")},
    )
    speaker = httpcore.AsyncHTTP11Connection(url.origin, channel.stream)
    answer = await speaker.handle_async_request(connect)
    if not 200 <= answer.status < 300:
        reason = answer.extensions["reason_phrase"].decode("ascii", "ignore")
        raise httpx.ProxyError(f"{answer.status} {reason}")


async def _socks(
    channel: Channel, request: httpx.Request, origin: Origin, proxy: httpx.Proxy
) -> None:
    from httpcore._async.socks_proxy import _init_socks5_connection  # Needs an extra.
    from socksio import SOCKSError

    host = origin.host.encode()
    try:
        await _init_socks5_connection(
            channel.stream, host=host, port=origin.port, auth=proxy.raw_auth
        )
    except SOCKSError as error:
        raise httpx.ProxyError(f"The SOCKS proxy's answer was bad: {error}") from error
    except OverflowError:
        raise httpx.ProxyError("SOCKS takes names of at most 255 bytes") from None
