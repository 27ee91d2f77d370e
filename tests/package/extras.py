"""Uses each extra's feature. scripts/check-package runs this in bare environments.

`EXTRA` uses that one's feature, `--without` checks that each asks for its extra, and
`--list` prints the extras that the installed package declares.
"""

import asyncio
import importlib.metadata
import importlib.util
import io
import os
import sys

import httpx

from httpx_resilience import Policy, ResilientTransport, Static, degraded
from httpx_resilience.testing import Down, Report, simulate


def falls_back(instrument=lambda transport: transport, **settings):
    """Make a call that fails, since nothing listens on a port that we hold."""

    async def call():
        listener = await asyncio.start_server(id, "127.0.0.1", start_serving=False)
        url = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        given = {k: v.format(url) if k == "proxy" else v for k, v in settings.items()}
        transport = ResilientTransport(default=Policy(fallback=Static()), **given)
        async with listener, httpx.AsyncClient(transport=instrument(transport)) as c:
            return degraded(await c.get(f"http://{url}")).cause

    assert isinstance(asyncio.run(call()), httpx.ConnectError)


def http2():
    falls_back(http1=False, http2=True)
    importlib.import_module("httpx_resilience._engines.native.http2")


def socks():
    falls_back(proxy="socks5://{}")


def redis():
    from httpx_resilience.redis import Fleet

    falls_back(fleet=Fleet(f"unix://{os.path.abspath('no-such-socket')}"))


def prometheus():
    from httpx_resilience import prometheus

    falls_back(prometheus.instrument)
    assert b"fallbacks_total{" in sys.modules["prometheus_client"].generate_latest()


def opentelemetry():
    from httpx_resilience import opentelemetry

    falls_back(opentelemetry.instrument)


def testing():
    report = simulate(Policy(fallback=Static()), Down(), rate=10, duration=1)
    assert report.fallbacks == report.calls > 0


def plot():
    picture = io.BytesIO()
    if importlib.util.find_spec("looptime") is None:
        Report.plot(None)  # Without simulate there is no report, but it must still ask.
    simulate(Policy(), Down(), rate=10, duration=1).plot(picture)
    assert picture.getvalue().startswith(b"\x89PNG")


if __name__ == "__main__":
    extras = importlib.metadata.metadata("httpx-resilience").get_all("Provides-Extra")
    if sys.argv[1] == "--list":
        print(*extras, sep="\n")
    elif sys.argv[1] == "--without":
        for extra in extras:
            try:
                globals()[extra]()
            except ImportError as error:
                assert f"httpx-resilience[{extra}]" in str(error), error
            else:
                sys.exit(f"{extra} worked without its extra")
    else:
        globals()[sys.argv[1]]()
