import pickle

import httpx
import pytest

from httpx_resilience import (
    Breaker,
    BulkheadFull,
    CircuitOpen,
    DeadlineExceeded,
    RateLimited,
    Rejected,
    Static,
    degraded,
)
from tests.watching.support import NAME, scripted


def travelled(error):
    return pickle.loads(pickle.dumps(error))


def test_the_except_clauses_of_httpx_catch_our_errors():
    assert issubclass(DeadlineExceeded, httpx.TimeoutException)
    assert issubclass(BulkheadFull, httpx.PoolTimeout)
    assert issubclass(Rejected, httpx.TransportError)
    assert all(
        issubclass(k, Rejected) for k in (CircuitOpen, BulkheadFull, RateLimited)
    )


@pytest.mark.looptime
async def test_errors_are_pickled_with_their_facts_and_without_their_request():
    async with scripted(deadline=2, breaker=Breaker(failures=1, cooldown=7)) as client:
        with pytest.raises(DeadlineExceeded) as late:
            await client.get("/200/9")
        with pytest.raises(CircuitOpen) as refused:
            await client.get("/200")
    late, refusal = travelled(late.value), travelled(refused.value)
    assert (late.upstream, late.budget) == (NAME, 2)
    assert late.phase == "waiting for the response"
    assert (type(refusal), str(refusal)) == (CircuitOpen, str(refused.value))
    assert (refusal.upstream, refusal.retry_after) == (NAME, 7)
    with pytest.raises(RuntimeError, match="request property has not been set"):
        _ = refusal.request


async def test_a_pickled_failure_status_keeps_only_its_status():
    async with scripted(fallback=Static()) as client:
        cause = travelled(degraded(await client.get("/503")).cause)
    assert isinstance(cause, httpx.HTTPStatusError)
    assert (cause.response.status_code, cause.response.headers) == (503, {})
