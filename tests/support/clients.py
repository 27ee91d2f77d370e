"""Clients to test through, and what to ask of them."""

import asyncio
import inspect

import httpx

from httpx_resilience import Policy, ResilientTransport

URL = "http://upstream.test"

_POLICY_FIELDS = set(inspect.signature(Policy).parameters)
_CLIENT_ARGUMENTS = {"base_url", "timeout", "follow_redirects", "headers", "auth"}


def protected(base_url=URL, **settings):
    """A client. Each setting goes to its default policy, itself or its transport."""
    policy = {k: settings.pop(k) for k in _POLICY_FIELDS & set(settings)}
    client = {k: settings.pop(k) for k in _CLIENT_ARGUMENTS & set(settings)}
    if base_url.startswith("http://") and "transport" not in settings:
        settings.setdefault("verify", False)  # Loading the authorities takes a while.
    transport = ResilientTransport(default=Policy(**policy), **settings)
    return httpx.AsyncClient(transport=transport, base_url=base_url, **client)


def transport_of(client):
    return client._transport


def record(client):
    """The snapshot of a client's only partition."""
    (only,) = transport_of(client).snapshot().values()
    return only


def own(**fields):
    """The `extensions` that give one request a policy."""
    return {"resilience": Policy(**fields)}


def now():
    return asyncio.get_running_loop().time()


async def result_of(call):
    """A response's status, or the class of the httpx error."""
    try:
        return (await call).status_code
    except httpx.HTTPError as error:
        return type(error)


async def eventually(condition, within=5):
    """Wait for something that the other end of a real socket will bring about."""
    async with asyncio.timeout(within):
        while not condition():
            await asyncio.sleep(0.002)
