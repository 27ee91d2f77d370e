"""`python -m httpx_resilience.demo`"""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import PIPE, Process

from . import report
from .story import (
    CLIENTS,
    END,
    RATE,
    SLOW_ANSWER,
    SLOW_FROM,
    SLOW_UNTIL,
    STRAGGLERS,
    Result,
)
from .upstreams import Upstream


async def start_caller(kind: str, urls: list[str]) -> Process:
    caller = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        f"{__package__}.caller",
        kind,
        *urls,
        stdin=PIPE,
        stdout=PIPE,
    )
    assert caller.stdout is not None
    if not await caller.stdout.readline():
        raise SystemExit(f"The {kind} client did not start")
    return caller


async def listen(caller: Process, results: list[Result]) -> None:
    assert caller.stdin is not None and caller.stdout is not None
    caller.stdin.write(b"go\n")
    try:
        async with asyncio.timeout(END + STRAGGLERS + 1):
            async for line in caller.stdout:
                results.append(Result(*json.loads(line)))
            await caller.wait()
    except TimeoutError:
        pass  # Its loop is too clogged to end on time. What is missing has failed.
    finally:
        if caller.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                caller.kill()
        await caller.communicate()


async def main() -> None:
    print(
        f"A page calls checkout and recommendations, {RATE} times a second each.\n"
        f"From {SLOW_FROM} s to {SLOW_UNTIL} s, recommendations takes {SLOW_ANSWER:g} s"
        " to answer. Checkout stays healthy.\n"
    )
    checkout, recommendations = Upstream(), Upstream()
    urls = [await checkout.start(), await recommendations.start()]
    callers = await asyncio.gather(*(start_caller(kind, urls) for kind in CLIENTS))
    results: report.Results = {kind: [] for kind in CLIENTS}

    loop = asyncio.get_running_loop()
    began = loop.time()
    loop.call_later(SLOW_FROM, recommendations.healthy.clear)
    loop.call_later(SLOW_UNTIL, recommendations.healthy.set)
    print(report.heading("Checkout answers in each second"), flush=True)
    async with asyncio.TaskGroup() as group:
        for kind, caller in zip(CLIENTS, callers, strict=True):
            group.create_task(listen(caller, results[kind]))
        for second in range(1, END + 1):
            await asyncio.sleep(began + second + 0.1 - loop.time())
            print(report.progress(results, second), flush=True)
    checkout.stop()
    recommendations.stop()
    print("", *report.summary(results), sep="\n")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
