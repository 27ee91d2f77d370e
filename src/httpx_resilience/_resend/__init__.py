"""Sending a call's request more than once."""

from collections.abc import Coroutine
from typing import Any

import httpx

from .._upstreams.attempt import attempt
from .._upstreams.call import Call
from .hedge import hedged
from .retry import retried


def send(call: Call) -> Coroutine[Any, Any, httpx.Response]:
    """Make as many attempts as the call's policy asks for."""
    return _resend(call) if call.plan.resends else attempt(call)


async def _resend(call: Call) -> httpx.Response:
    partition, plan = call.partition, call.plan
    partition.budget.count_call(call.alarms.loop.time())
    once = attempt if plan.hedge is None else hedged
    partition.visitors += 1
    try:
        return await (retried(call, plan.retry, once) if plan.retry else once(call))
    finally:
        partition.visitors -= 1
