"""A transport, its callers and its upstream, on a loop with virtual time."""

import asyncio
import gc
import math

import httpx

from httpx_resilience import AttemptFinished, Policy, Priority, ResilientTransport
from tests.chaos.caller import Call, reach
from tests.chaos.choices import LONGEST_COOLDOWN, Moment, Order, Reply
from tests.chaos.judge import Config, Judge, Key
from tests.chaos.upstream import Upstream
from tests.support.clients import now

_PLAIN = {
    "deadline": 5,
    "attempt_timeout": None,
    "retry": None,
    "hedge": None,
    "fallback": None,
    "priority": Priority.CRITICAL,
}


def _arguments(policies):
    hosts = {pattern: Policy(**fields) for pattern, fields in policies.items()}
    return {"default": hosts.pop(None), "hosts": hosts}


class World:
    def __init__(self, policies, limits, socket):
        """With the path of a `socket` it uses the native engine, else `transport=`."""
        self.calls = []
        self.upstream = Upstream(self.calls)
        self.judge = Judge(policies, limits)
        self._socket = socket
        way = (
            {"uds": socket, "verify": False} if socket else {"transport": self.upstream}
        )
        self.transport = ResilientTransport(
            **_arguments(policies),
            **limits,
            **way,
            listeners=[self._hear],
        )
        self._client = httpx.AsyncClient(
            transport=self.transport, event_hooks={"request": [self._note_config]}
        )
        self._server = None
        self._tasks = []
        self._complaints = []
        self._attempt_ended = asyncio.Event()

    async def open(self):
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._complaints.append(context)
        )
        if self._socket:
            self._server = await self.upstream.listen(self._socket)

    async def close(self):
        await self._client.aclose()
        if self._server is not None:
            self._server.close()
        await asyncio.sleep(0.001)

    def _hear(self, event):
        self.judge.hear(event, now())
        if isinstance(event, AttemptFinished):
            self._attempt_ended.set()
            self._attempt_ended.clear()

    async def _note_config(self, request):
        self.calls[int(request.headers["x-call"])].config = self.judge.config

    def start(self, order):
        call = Call(len(self.calls), order)
        self.calls.append(call)
        self._tasks.append(asyncio.create_task(call.run(self._client)))
        return call

    def at(self, moment, action, *arguments):
        async def act():
            if moment.seconds is None:
                await self._attempt_ended.wait()
            await reach(moment)
            action(*arguments)

        self._tasks.append(asyncio.create_task(act()))

    def cancel(self, every):
        for call in self.calls[::every]:
            call.cancel()

    def configure(self, policies):
        self.judge.configs.append((now(), Config(policies)))
        self.judge.steered.append(now())
        # A partition whose prefix has lost its policy is cleared.
        for key in self.judge.forced:
            if key != self.judge.config.key(key.host, key.prefix, key.label):
                self._unforce(key)
        self.transport.configure(**_arguments(policies))

    def reset(self):
        self.judge.steered.append(now())
        for key in self.judge.forced:
            self._unforce(key)
        self.transport.reset()

    def steer(self, action, host, path, label):
        key = self.judge.config.key(host, path, label)
        self._unforce(key)
        if action == "force_open":
            self.judge.forced.setdefault(key, []).append([now(), math.inf])
        circuit = self.transport.circuit(f"http://{host}{path}", partition=label)
        getattr(circuit, action)()

    def _unforce(self, key):
        for span in self.judge.forced.get(key, ()):
            span[1] = min(span[1], now())

    async def advance(self, seconds):
        """Let time pass, and judge all that has happened."""
        await asyncio.sleep(seconds)
        # Time moves only when all is quiet. The grid is left for a microsecond.
        await asyncio.sleep(0.000001)
        for task in self._tasks:
            if task.done():
                task.result()
        assert not self._complaints
        visits = self.upstream.visits
        self.judge.judge_visits(visits)
        for call in self.calls:
            if hasattr(call, "config"):
                self.judge.judge_call(call, now())
        self.judge.judge_queues(
            self.transport.snapshot(), visits, now(), exact=not self._socket
        )

    async def wind_down(self):
        """End every call, and show that all is back by using all of it."""
        await self.advance(3)
        self._attempt_ended.set()  # Or what waits for it would wait for ever.
        self.cancel(every=1)
        await self.advance(0)
        for call in self.calls:
            if call.kept is not None:
                await call.kept.aclose()
        gc.collect()
        await self.advance(0)
        gc.collect()  # An abandoned generator lets go of its body only once closed.
        await self.advance(0)
        self._check_idle()

        self.upstream.moods.clear()
        for name, record in self.transport.snapshot().items():
            key = Key.named(name)
            if key == self.judge.config.key(key.host, key.prefix, key.label):
                if record.forced:
                    self.steer("reset", key.host, key.prefix or "/", key.label)
                await self._use_all_of(key)
        self._check_idle()
        await self.close()
        assert not self.upstream.peers

    def _check_idle(self):
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert all(visit.ended < math.inf for visit in self.upstream.visits)
        for name, record in self.transport.snapshot().items():
            assert (record.in_flight, record.queued) == (0, 0), name

    async def _use_all_of(self, key):
        fields = self.judge.config.of(key)
        # Far less than a probe's lease, which would hide one that had been lost.
        await self.advance(LONGEST_COOLDOWN)
        for _ in range(fields["breaker"].probes if fields["breaker"] else 1):
            assert await self._served_at_once(key, 1), f"{key} takes no probe"
        record = self.transport.snapshot()[key.name]
        assert record.state == "closed"

        most = record.limit or 10
        if fields.get("rate_limit"):
            most = min(most, fields["rate_limit"].burst)
        if self.judge.config.borrows(key):
            lendable = self.judge.cap - self.judge.cap // 3
            most = min(most, (lendable + 1) // 2)
        assert await self._served_at_once(key, most), f"{key} has lost capacity"

    async def _served_at_once(self, key, count):
        order = Order(
            start=Moment(0, 0),
            method="GET",
            keyed=False,
            host=key.host,
            path=key.prefix or "/",
            own=_PLAIN | {"partition": key.label},
            timeout=5,
            replies=(Reply(None, 0.01, "whole"),),
            block=None,
            leaves_block=None,
            priority=None,
            reading="all",
            cancel_by=None,
            cancel_at=Moment(0, 0),
        )
        calls = [self.start(order) for _ in range(count)]
        await self.advance(1)  # Enough to fill any bucket again.
        return all(c.error is None and c.ended - c.began < 0.011 for c in calls)
