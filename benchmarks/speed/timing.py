"""Running a row: the peers take turns, and each gets the median of its rounds."""

import asyncio
import contextlib
import gc
import itertools
import statistics
import time
from dataclasses import dataclass

import uvloop

from .job import Job
from .peers import PEERS


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # Of CPU, for a round, unless the row's size needs more.
    budget: float  # A peer that has spent this many seconds on a row sits out the rest.


class Runner:
    def __init__(self, call, job):
        self.costs = []
        self.spent = 0.0
        self.pace = 0.0  # The seconds that a call took in the last round.
        self._call = call
        self._job = job
        self._urls = itertools.cycle(job.urls)

    async def round(self, count):
        """The CPU seconds for each of `count` calls, with all threads counted."""
        call, job, urls = self._call, self._job, itertools.islice(self._urls, count)

        async def work():
            for url in urls:
                await call(url)

        gc.collect()  # So that nobody pays for another's garbage.
        began, job.checking = time.process_time(), 0.0
        async with asyncio.TaskGroup() as workers:
            for _ in range(job.row.in_flight):
                workers.create_task(work())
        spent = time.process_time() - began
        self.spent += max(spent, job.row.deadline or 0)
        self.pace = spent / count
        return (spent - job.checking) / count

    async def warm_up(self):
        """Open the connections, and visit enough hosts for partitions to be dropped."""
        row = self._job.row
        if not row.slots:
            await self.round(max(row.in_flight, min(row.hosts, 1100), 3))
            self.spent = 0.0

    async def take_turn(self, effort):
        row = self._job.row
        count = row.in_flight
        if not row.slots:
            # Several calls for each task, so that starting and ending weigh little.
            waves = 3 if 1 < count < effort.budget / 3 / self.pace else 1
            count = max(waves * count, int(effort.seconds / self.pace))
        self.costs.append(await self.round(count))


async def _measure(job, effort):
    async with contextlib.AsyncExitStack() as stack:
        runners = {}
        for peer in job.row.peers:
            call = await stack.enter_async_context(PEERS[peer](job))
            runners[peer] = Runner(call, job)
            await runners[peer].warm_up()
        order = list(runners.values())
        for _ in range(effort.rounds):
            for runner in order:
                if runner.spent < effort.budget:
                    await runner.take_turn(effort)
            order.reverse()
    return {peer: statistics.median(r.costs) * 1e6 for peer, r in runners.items()}


def measure(row, site, effort):
    """Each peer's microseconds of CPU for a call."""
    job = Job(row, site)
    with asyncio.Runner(
        loop_factory=uvloop.new_event_loop if row.uvloop else None
    ) as r:
        return r.run(_measure(job, effort))
