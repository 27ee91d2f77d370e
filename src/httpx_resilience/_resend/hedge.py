"""A second attempt that races a slow first one."""

import asyncio

import httpx

from .._events import Hedged
from .._messages import READS, UNWELL
from .._settings.protections import Retry
from .._timers import whole_microseconds
from .._upstreams.attempt import attempt
from .._upstreams.body import discard
from .._upstreams.call import Call

_DEFAULT_BUDGET = Retry().budget
# When nearly all answers take the same time, the percentile itself would hedge many.
_MARGIN = 1.1

Runner = asyncio.Task[httpx.Response]


async def hedged(call: Call, queue: bool = True) -> httpx.Response:
    after = _delay(call)
    if after is None:
        return await attempt(call, queue)
    loop = call.alarms.loop
    runners = [loop.create_task(attempt(call, queue))]
    winner = None
    try:
        await asyncio.wait(runners, timeout=after)
        if not runners[0].done() and _may_hedge(call, after):
            runners.append(loop.create_task(attempt(call, False)))
        chosen = await _choose(runners)
        call.race_won = True
        if running := [runner for runner in runners if runner.cancel()]:
            await asyncio.wait(running)
        call.race_won = False
        winner = chosen
        return winner.result()
    finally:
        for runner in runners:
            if runner is not winner:
                runner.cancel()
                if runner.done():
                    _close(runner)
                else:
                    runner.add_done_callback(_close)
        runners.clear()  # A task holds its error, whose traceback holds this frame.
        winner = chosen = runner = None  # type: ignore[assignment]


def _delay(call: Call) -> float | None:
    request, hedge = call.prepared, call.plan.hedge
    assert hedge is not None
    if request.method not in READS or type(request.stream) is not httpx.ByteStream:
        return None
    if hedge.after is not None:
        return whole_microseconds(hedge.after)
    p95 = call.partition.latency.p95()
    return p95 and whole_microseconds(p95 * _MARGIN)


def _may_hedge(call: Call, after: float) -> bool:
    partition, now = call.partition, call.alarms.loop.time()
    share = call.plan.retry.budget if call.plan.retry else _DEFAULT_BUDGET
    if (
        partition.circuit.state.name != "closed"
        or not partition.slots.has_room(call.priority)
        or (partition.bucket is not None and partition.bucket.delay(0, now))
        or not partition.budget.spend(share, now)
    ):
        return False
    partition.hedges += 1
    if partition.listeners:
        partition.emit(Hedged(partition.name, after))
    return True


async def _choose(runners: list[Runner]) -> Runner:
    """The first good answer. A failure counts only once no attempt is running."""
    while True:
        for runner in runners:
            if runner.done() and _rank(runner) >= 2:
                return runner
        running = [runner for runner in runners if not runner.done()]
        if not running:
            return max(runners, key=_rank)  # On a tie, the first: it was not refused.
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)


def _rank(runner: Runner) -> int:
    error = runner.exception()
    if error is None:
        return 1 if UNWELL in runner.result().extensions else 2
    # Anything else is a bug or a failed assertion, which must reach the caller.
    return 0 if isinstance(error, httpx.TransportError) else 3


def _close(runner: Runner) -> None:
    if not runner.cancelled() and runner.exception() is None:
        discard(runner.result())
