"""Each peer, set up for a job. It yields a function that makes and checks one call."""

import contextlib
from functools import partial

import httpx

import httpx_resilience as hr

from . import rows, transports
from .job import WrongAnswer


def _client(transport):
    return httpx.AsyncClient(
        transport=transport, timeout=transports.TIMEOUT, trust_env=False
    )


def _fetching(client, job, status=200):
    method, headers = job.method, job.row.headers

    async def fetch(url, extensions=None):
        response = await client.request(
            method, url, headers=headers, content=job.content(), extensions=extensions
        )
        job.check(response.status_code, response.content, status)
        return response

    async def stream(url):
        async with client.stream(method, url) as response:
            offset = 0
            async for piece in response.aiter_bytes():
                offset = job.check_piece(piece, offset)
        job.check_end(response.status_code, offset)

    return stream if job.streams_answer else fetch


def _raising(call, *errors):
    async def fail(url):
        try:
            await call(url)
        except errors:
            return
        raise WrongAnswer(f"An answer came in place of {errors[0].__name__}")

    return fail


def _expiring(call, job, *errors):
    return _raising(call, *errors) if job.row.deadline else call


@contextlib.asynccontextmanager
async def _through(make_transport, job):
    transport = make_transport(job)
    if not job.row.direct:
        async with _client(transport) as client:
            yield _expiring(
                _fetching(client, job), job, TimeoutError, httpx.TimeoutException
            )
        return

    async with _client(transport) as client:
        request = client.build_request("GET", job.urls[0])

        async def call(url):
            response = await transport.handle_async_request(request)
            job.check(
                response.status_code, b"".join([p async for p in response.stream])
            )

        yield call


def _stock(job):
    row = job.row
    transport = httpx.AsyncHTTPTransport(
        verify=job.site.context(),
        http2=row.route == "h2",
        proxy=job.proxy and httpx.Proxy(job.proxy),
        # It scans its whole pool for each request. With many hosts, to connect again
        # costs far less than that.
        limits=httpx.Limits(
            max_connections=None,
            max_keepalive_connections=None if row.hosts == 1 else 0,
            keepalive_expiry=None,
        ),
    )
    return (
        transports.Queued(transport, row.slots, row.deadline)
        if row.slots
        else transport
    )


@contextlib.asynccontextmanager
async def _aiohttp(job):
    async with transports.aiohttp_session(job) as session:

        async def call(url):
            async with session.request(
                job.method,
                url,
                headers=job.row.headers,
                data=job.content(),
                proxy=job.proxy,
            ) as response:
                if not job.streams_answer:
                    return job.check(response.status, await response.read())
                offset = 0
                async for piece in response.content.iter_any():
                    offset = job.check_piece(piece, offset)
            job.check_end(response.status, offset)

        yield _expiring(call, job, TimeoutError)


def _our_transport(job):
    row, settings = job.row, dict(job.row.transport)
    policy = dict(row.policy(job) if callable(row.policy) else row.policy)
    if row.in_flight > hr.Bulkhead().limit and not row.slots:
        policy["bulkhead"] = hr.Bulkhead(limit=row.in_flight)
    if row.hosts > 1 and row.location != "close":
        settings["max_connections"] = 3 * row.hosts
    if row.slots:
        policy["bulkhead"] = hr.Bulkhead(limit=row.slots)
    if row.deadline:
        policy["deadline"] = row.deadline
    if row.state == "open":
        policy["breaker"] = hr.Breaker(failures=1, cooldown=3600)
    return hr.ResilientTransport(
        default=hr.Policy(**policy),
        hosts=dict.fromkeys(_patterns(job), hr.Policy(deadline=transports.TIMEOUT)),
        verify=job.site.context(),
        http2=row.route == "h2",
        proxy=job.proxy,
        keepalive_expiry=None,
        trust_env=False,
        **settings,
    )


def _patterns(job):
    """The first one matches. The others are prefixes beside it, hosts and wildcards."""
    shapes = ("*.zone-{}.test", "127.0.0.1/path-{}", "host-{}.test")
    return [
        shapes[n % 3].format(n) if n else f"127.0.0.1/{job.row.location}"
        for n in range(job.row.patterns)
    ]


async def _bring_about(state, client, job, stack):
    await _fetching(client, job)(job.urls[0])  # Spends the token, or is stored.
    origin = job.site.origin("plain")
    if state == "open":
        await client.put(f"{origin}/failing/{job.row.size}")
    elif state == "full":
        await stack.enter_async_context(client.stream("GET", f"{origin}/slow/"))


@contextlib.asynccontextmanager
async def _ours(job):
    row = job.row
    if row.direct:
        async with _through(_protected, job) as call:
            yield call
        return

    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(_client(_our_transport(job)))
        fetch = _fetching(client, job, 503 if row.failing else 200)
        if row.state:
            await _bring_about(row.state, client, job, stack)

        async def degraded(url):
            if row.provider is hr.Outbox:
                response = await client.post(url, content=job.content())
                if response.status_code != 202:
                    raise WrongAnswer(f"{row.name}: status {response.status_code}")
            else:
                response = await fetch(url)
            mark = hr.degraded(response)
            if mark is None or type(mark.provider) is not row.provider:
                raise WrongAnswer(f"{row.name}: the provider did not answer")

        if row.provider:
            yield degraded
        elif row.refusal:
            yield _raising(fetch, row.refusal)
        elif row.failing:
            failing = job.urls[0].replace(row.location, "failing")
            yield lambda url: fetch(failing)
        elif row.own_policy:
            yield lambda url: fetch(url, {"resilience": hr.Policy(deadline=30)})
        else:
            yield _expiring(fetch, job, hr.DeadlineExceeded)


def _protected(job, **policy):
    return hr.ResilientTransport(
        default=hr.Policy(**policy), transport=transports.Null(job)
    )


PEERS = {
    rows.OURS: _ours,
    rows.STOCK: partial(_through, _stock),
    rows.ADAPTER: partial(_through, transports.OverAiohttp),
    rows.AIOHTTP: _aiohttp,
    rows.NULL: partial(_through, transports.Null),
    rows.OURS_RETRYING: partial(
        _through, partial(_protected, retry=hr.Retry(), fallback=hr.Static())
    ),
    rows.TENACITY: partial(_through, transports.with_tenacity),
    rows.HYX: partial(_through, transports.with_hyx),
    rows.AIOBREAKER: partial(_through, transports.with_aiobreaker),
}
