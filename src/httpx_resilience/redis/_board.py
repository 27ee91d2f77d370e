"""The fleet's circuits as Redis holds them: one hash, and a channel for its changes.

A field is a partition's name, and its value is `<revision> <expiry> <JSON>`. Both
numbers are microseconds on Redis's clock, so a revision also tells a record's age.
"""

import asyncio
import json
import math
import os
import re
import secrets
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, get_args

from .. import _checks
from ._link import Link

Kind = Literal["open", "probing", "closed", "forced_open", "forced_closed", "reset"]

# How long a record outlives its cooldown. A circuit that nobody has called since is
# no longer news.
_LINGER = 60.0

_PRELUDE = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local function whole(number) return string.format('%.0f', number) end
local kind = redis.call('TYPE', KEYS[1]).ok
local garbage = kind ~= 'hash' and kind ~= 'none' and redis.call('DEL', KEYS[1]) or 0
"""

_READ = """
redis.call('HSETNX', KEYS[1], 'epoch', whole(now))
local all, live = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #all, 2 do
  local expiry = tonumber(string.match(all[i + 1], '^%d+ (%d+) ') or 0)
  if expiry > 0 and expiry < now then
    redis.call('HDEL', KEYS[1], all[i])
  else
    live[#live + 1] = {all[i], all[i + 1]}
  end
end
local info = redis.pcall('INFO', 'server')
local run = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
return {garbage, now, live, redis.call('PUBSUB', 'NUMSUB', ARGV[1])[2], run}
"""

_WRITE = """
local results = {}
for i = 2, #ARGV, 4 do
  local name, expected, life = ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2])
  local value = redis.call('HGET', KEYS[1], name)
  local old = value and string.match(value, '^(%d+) %d+ ')
  local won = not old or expected == '*' or expected == old
  if won then
    -- Revisions keep rising if the clock steps back, but not from a nonsense one.
    local revision = tonumber(old or 0) + 1
    if revision < now or revision > now + 1e11 then revision = now end
    local expiry = life > 0 and now + life or 0
    value = whole(revision) .. ' ' .. whole(expiry) .. ' ' .. ARGV[i + 3]
    redis.call('HSET', KEYS[1], name, value)
    redis.call('PUBLISH', ARGV[1], name .. ' ' .. value)
  end
  results[#results + 1] = {won and 1 or 0, value}
end
return {garbage, now, results}
"""


def worker_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Record:
    """What one worker has told the fleet about a circuit."""

    kind: Kind
    by: str
    wait: float = 0  # Until a worker may probe,
    wait_again: float = 0  # or one whose own calls have just failed.
    failed_probes: int = 0
    passed: int = 0
    failure: str | None = None

    def __post_init__(self) -> None:
        _checks.number("wait", self.wait, zero=True)
        _checks.number("wait_again", self.wait_again, zero=True)
        _checks.count("failed_probes", self.failed_probes, minimum=0)
        _checks.count("passed", self.passed, minimum=0)
        texts = self.by + ("" if self.failure is None else self.failure)
        if self.kind not in get_args(Kind) or not texts.isprintable():
            raise ValueError("Not a record")

    @property
    def open(self) -> bool:
        """Opened by a breaker, and not yet closed by a probe."""
        return self.kind in ("open", "probing")

    @property
    def forced(self) -> bool:
        return self.kind in ("forced_open", "forced_closed")

    @property
    def in_effect(self) -> bool:
        """Other records only mark that one like this has ended."""
        return self.open or self.forced

    @property
    def life(self) -> float:
        return math.inf if self.forced else self.wait_again + _LINGER


class Entry(NamedTuple):
    record: Record
    revision: int
    written: float  # On this loop's clock.


class Write(NamedTuple):
    record: Record
    over: int | None  # The revision that it may replace. `None`: any.


class Reading(NamedTuple):
    entries: dict[str, Entry | None]  # `None` is garbage.
    epoch: bytes  # Changes when Redis may have lost data.
    workers: int


class Board:
    def __init__(self, link: Link, key: str, channel: str) -> None:
        self._link = link
        self._key = key
        self._channel = channel

    async def read(self) -> Reading:
        reply = await self._link.script(_PRELUDE + _READ, [self._key], [self._channel])
        garbage, now, pairs, workers, run = reply
        self._check_key(garbage)
        values = dict(pairs)
        epoch = values.pop(b"epoch") + run
        entries = {_name(k): self._entry(_name(k), v, now) for k, v in values.items()}
        return Reading(entries, epoch, workers)

    async def write(
        self, writes: Mapping[str, Write]
    ) -> dict[str, tuple[bool, Entry | None]]:
        """Whether each record was taken, and what now stands under its name."""
        args: list[str | int] = [self._channel]
        for name, (record, over) in writes.items():
            life = 0 if record.forced else round(record.life * 1e6)
            args += name, "*" if over is None else over, life
            args.append(json.dumps(asdict(record), separators=(",", ":")))
        reply = await self._link.script(_PRELUDE + _WRITE, [self._key], args)
        garbage, now, results = reply
        self._check_key(garbage)
        return {
            name: (bool(won), self._entry(name, value, now))
            for name, (won, value) in zip(writes, results, strict=True)
        }

    def news(self, message: bytes) -> tuple[str, Entry | None]:
        name, _, value = message.partition(b" ")
        return _name(name), self._entry(_name(name), value, 0)

    def _entry(self, name: str, value: bytes, now: int) -> Entry | None:
        try:
            revision, _, text = value.split(b" ", 2)
            record = Record(**json.loads(text))
            age = max(0, now - int(revision)) / 1e6
        except (ValueError, TypeError, RecursionError):
            self._link.complain(f"Ignored garbage for {name[:200]} in {self._key}")
            return None
        return Entry(record, int(revision), asyncio.get_running_loop().time() - age)

    def _check_key(self, garbage: int) -> None:
        if garbage:
            self._link.complain(f"Replaced garbage in {self._key}")


def _name(raw: bytes) -> str:
    """A real name is plain ASCII. Any other must still be safe to print."""
    return re.sub(rb"[^!-~]", b"?", raw).decode()
