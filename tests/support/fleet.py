"""Real worker processes, an upstream for them to call, and what befalls them.

The tests and `benchmarks.fleet` run the same trials, at different sizes. Processes are
forked, and write to a journal with the machine's monotonic clock.
"""

import asyncio
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from typing import NamedTuple

from httpx_resilience import Breaker, RateLimit, StateChanged
from httpx_resilience.redis import Fleet
from tests.support.clients import protected, result_of
from tests.support.servers import answer, serve

HANG = 0
FLAT_OUT = None

_FORK = multiprocessing.get_context("fork")


class Line(NamedTuple):
    time: float
    kind: str
    worker: int
    value: float


class Crew(contextlib.ExitStack):
    """One worker for each of `loads`: its calls a second, or `FLAT_OUT`."""

    def __init__(self, server, loads, **settings):
        super().__init__()
        self.server, self.loads, self.settings = server, loads, settings
        self._status = _FORK.RawValue("i", 200)

    def __enter__(self):
        super().__enter__()
        try:
            self._journal = self.enter_context(tempfile.TemporaryFile("a+b", 0))
            self._fork(self._upstream)
            self.url = f"http://127.0.0.1:{self.expect('port')[0].value:.0f}"
            self.workers = [self._fork(self._work, i) for i in range(len(self.loads))]
            self.expect("ready", len(self.loads))
        except BaseException:
            self.close()
            raise
        return self

    def respond(self, status):
        self._status.value = status

    def lines(self, kind, since=0, until=float("inf")):
        descriptor = self._journal.fileno()
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode()
        rows = (row.split() for row in text.split("\n")[:-1] if f" {kind} " in row)
        lines = (Line(float(t), k, int(w), float(v)) for t, k, w, v in rows)
        return sorted(line for line in lines if since <= line.time < until)

    def expect(self, kind, workers=1, since=0):
        """The first line of this kind from each of so many workers."""
        give_up = time.monotonic() + 20
        while time.monotonic() < give_up:
            first = {line.worker: line for line in self.lines(kind, since)[::-1]}
            if len(first) >= workers:
                return sorted(first.values())
            time.sleep(0.05)
        raise TimeoutError(f"{len(first)} of {workers} wrote {kind!r}")

    def watch(self, seconds):
        """Let them work. Returns when that began and when it ended."""
        began = time.monotonic()
        time.sleep(seconds)
        return began, time.monotonic()

    def _note(self, kind, worker, value=0):
        self._journal.write(f"{time.monotonic()} {kind} {worker} {value}\n".encode())

    def _fork(self, main, *args):
        def run():
            # A test run's tracing, debugging and heap would slow it several times over.
            sys.settrace(None)
            gc.freeze()
            asyncio.run(main(*args), debug=False)

        process = _FORK.Process(target=run)
        process.start()
        self.callback(process.join)
        self.callback(process.kill)
        return process

    async def _upstream(self):
        async def script(peer):
            while True:
                request, status = await peer.request(), self._status.value
                _, worker, began = request.path.split("/")
                self._note("hang" if status == HANG else "seen", worker, began)
                if status == HANG:
                    return await peer.hang()
                await peer.send(answer(status=status))

        async with serve(script) as server:
            self._note("port", 0, server.port)
            await asyncio.Future()

    async def _work(self, index):
        def listen(event):
            if isinstance(event, StateChanged):
                self._note(event.new, index)

        async def call():
            began = time.monotonic()
            good = await result_of(client.get(f"/{index}/{began}")) == 200
            self._note("good" if good else "bad", index, time.monotonic() - began)

        async def call_on():
            while True:
                await call()

        fleet, load = Fleet(self.server.url), self.loads[index]
        client = protected(self.url, fleet=fleet, listeners=[listen], **self.settings)
        async with client, asyncio.TaskGroup() as group:
            while self.server.listeners() < len(self.loads):
                await asyncio.sleep(0.02)
            self._note("ready", index)
            for _ in range(4 if load is FLAT_OUT else 0):
                group.create_task(call_on())
            due, chance = time.monotonic(), random.Random(index)
            while load:
                due += chance.expovariate(load)
                await asyncio.sleep(due - time.monotonic())
                group.create_task(call())
            await asyncio.Future()


class Outage(NamedTuple):
    spread: float  # From the first worker's opening to the last one's.
    probes: int
    closest: float  # The least time between two probes.
    recovery: float  # From killing the prober until every other worker has closed.


def upstream_outage(server, workers, cooldown, cooldowns):
    # Alone, a quiet worker would take a second to see so many failures.
    breaker = Breaker(failures=40, failure_rate=None, cooldown=cooldown)
    with Crew(server, [200] + [40] * (workers - 1), breaker=breaker) as crew:
        crew.expect("good", workers)
        crew.respond(503)
        opened = crew.expect("open", workers)
        began, ended = crew.watch(cooldown * cooldowns)
        # Earlier calls may still have been on their way.
        probes = [line for line in crew.lines("seen", 0, ended) if line.value > began]
        gaps = [b.time - a.time for a, b in itertools.pairwise(probes)]

        crew.respond(HANG)
        prober = crew.expect("hang")[0]
        crew.workers[prober.worker].kill()
        killed = time.monotonic()
        crew.respond(200)
        closed = crew.expect("closed", workers - 1, since=killed)
    spread = opened[-1].time - opened[0].time
    return Outage(spread, len(probes), min(gaps), closed[-1].time - killed)


def rates_seen(server, loads, seconds, *events):
    """Requests a second under a limit of 200: at first, and after each event."""
    with Crew(server, loads, rate_limit=RateLimit(rate=200)) as crew:
        crew.watch(1)
        spans = [crew.watch(seconds)]
        for event in events:
            event()
            spans.append(crew.watch(seconds))
        return [len(crew.lines("seen", a, b)) / (b - a) for a, b in spans]


class Phase(NamedTuple):
    calls: int
    failed: int
    p99: float


def redis_outage(server, workers, load, seconds):
    """How calls fare while Redis is up, frozen, dead, and restarted empty."""
    limit = RateLimit(rate=4 * workers * load, burst=10 * workers)
    with Crew(server, [load] * workers, rate_limit=limit) as crew:
        crew.watch(0.5)
        spans = {"up": crew.watch(seconds)}
        events = {"frozen": server.freeze, "dead": server.kill, "back": server.start}
        for name, event in events.items():
            began = time.monotonic()
            event()
            spans[name] = began, crew.watch(seconds)[1]
        phases = {}
        for name, span in spans.items():
            times = sorted(line.value for line in crew.lines("good", *span))
            failed = len(crew.lines("bad", *span))
            phases[name] = Phase(len(times), failed, times[len(times) * 99 // 100])
        give_up = time.monotonic() + 10
        while server.listeners() < workers and time.monotonic() < give_up:
            time.sleep(0.05)
        return phases, server.listeners()
