"""Last good answers in Redis, written in the background and read only in a need."""

import asyncio
import json
from contextlib import suppress

from .._fallbacks.answers import Entry, Memory, Store
from .._fallbacks.credentials import is_credential
from .._scopes import time_left
from .._settings.provider import Station
from ._link import Link, Unavailable
from ._place import Place

_FORMAT = "v1"
_WRITE_EVERY = 0.1  # However busy a request is, its answer is written once in this.
_LONGEST_READ = 0.2
_BACKLOG_BYTES, _BATCH_BYTES = 8 * 2**20, 256 * 1024

_GET = """
local value = redis.call('HGET', KEYS[1], ARGV[1])
local stored_at = redis.call('ZSCORE', KEYS[2], ARGV[1])
local forgotten_at = redis.call('ZSCORE', KEYS[3], ARGV[1])
if forgotten_at and not stored_at then value, stored_at = '', forgotten_at end
local time = redis.call('TIME')
return stored_at and value and {tostring(time[1] + time[2] / 1e6 - stored_at), value}
"""
# An empty value says that the answer was withdrawn. It replaces even a newer one, but
# takes new room only in a set of its own, so that 404s cannot push good answers out.
_PUT = """
local answers, times, forgotten = KEYS[1], KEYS[2], KEYS[3]
local keep, max_bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
local used = tonumber(redis.call('HGET', answers, 'bytes')) or 0
local function remove(key)
    if redis.call('HEXISTS', answers, key) == 1 then
        used = used - 200 - redis.call('HSTRLEN', answers, key)
    end
    redis.call('HDEL', answers, key)
    redis.call('ZREM', times, key)
end
for i = 3, #ARGV, 3 do
    local key, stored_at, value = ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2]
    local before = tonumber(redis.call('ZSCORE', times, key))
    if 200 + #value > max_bytes then value = '' end
    local latest = before or tonumber(redis.call('ZSCORE', forgotten, key)) or 0
    if value == '' then
        redis.call('ZADD', forgotten, math.max(latest, stored_at), key)
    end
    if value == '' and before or value ~= '' and latest <= stored_at then
        remove(key)
        redis.call('HSET', answers, key, value)
        redis.call('ZADD', times, math.max(before or 0, stored_at), key)
        used = used + 200 + #value
    end
end
redis.call('ZREMRANGEBYRANK', forgotten, 0, -10001)
while used > max_bytes do
    local oldest = redis.call('ZRANGE', times, 0, 0)[1]
    if not oldest then return redis.call('DEL', answers) end
    remove(oldest)
end
redis.call('HSET', answers, 'bytes', used)
for _, key in ipairs(KEYS) do
    if redis.call('PTTL', key) < keep then redis.call('PEXPIRE', key, ARGV[1]) end
end
"""


class LastGoodStore(Place):
    """Shares the answers of a `LastGood` among a fleet's workers.

    Attributes:
        fleet: The Redis server and the prefix.
        name: Stores of different names hold different answers.
    """

    _kind = "last-good"

    def _open_last_good(self, station: Station) -> Store:
        return station.service(
            self, lambda: _Session(self._key, self.fleet._link(station))
        )


class _Session:
    def __init__(self, key: str, link: Link) -> None:
        self._keys = [f"{key}:{_FORMAT}:{n}" for n in ("answers", "times", "forgotten")]
        self._link = link
        self._time = asyncio.get_running_loop().time
        self._unwritten = Memory(_BACKLOG_BYTES)
        self._limits = 0, 0
        self._writer: asyncio.Task[None] | None = None

    def put(self, key: bytes, entry: Entry, max_age: float, max_bytes: int) -> None:
        self._unwritten.put(key, entry)
        # Of the providers that share this store, the most generous decides.
        keep, room = self._limits
        self._limits = max(keep, int(max_age * 1000) + 1), max(room, max_bytes)
        if self._writer is None or self._writer.done():
            self._writer = self._link.spawn(self._write_behind())

    async def get(self, key: bytes) -> Entry | None:
        if entry := self._unwritten.get(key):
            return entry
        left = time_left()
        try:
            wait = _LONGEST_READ if left is None else min(left, _LONGEST_READ)
            async with asyncio.timeout(wait):
                asked_at = self._time()
                reply = await self._link.script(_GET, self._keys, [key])
        except (Unavailable, TimeoutError):
            return None
        if reply is None:
            return None
        try:
            return _decode(reply[1], asked_at - max(0, float(reply[0])))
        except (ValueError, TypeError, AttributeError):
            self._link.complain(f"Ignoring garbage in the Redis key {self._keys[0]}")
            return None

    async def aclose(self) -> None:
        if self._writer is not None:
            self._writer.cancel()
        with suppress(Unavailable):
            await self._write()

    async def _write_behind(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_EVERY)
            with suppress(Unavailable):
                if await self._write():
                    return

    async def _write(self) -> bool:
        """True if nothing is left to write."""
        if not self._unwritten.oldest(0):
            return True
        # Ages would not do: a write that a frozen server holds would count as new.
        seconds, microseconds = await self._link.run(lambda client: client.time())
        lead = seconds + microseconds / 1e6 - self._time()
        for _ in range(_BACKLOG_BYTES // _BATCH_BYTES):
            batch = self._unwritten.oldest(_BATCH_BYTES)
            arguments: list[bytes | float] = [*self._limits]
            for key, entry in batch.items():
                arguments += key, entry.stored_at + lead, _encode(entry)
            await self._link.script(_PUT, self._keys, arguments)
            for key, entry in batch.items():
                if self._unwritten.get(key) is entry:
                    self._unwritten.forget(key)
            if sum(entry.size for entry in batch.values()) <= _BATCH_BYTES:
                break
        return not self._unwritten.oldest(0)


def _encode(entry: Entry) -> bytes:
    if not entry.status:
        return b""
    headers = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in entry.headers]
    headers = [pair for pair in headers if not is_credential(pair[0])]
    return b"%b\n%b" % (json.dumps([entry.status, headers]).encode(), entry.body)


def _decode(value: bytes, stored_at: float) -> Entry:
    if not value:
        return Entry.of(0, [], b"", stored_at)
    head, body = value.split(b"\n", 1)
    status, headers = json.loads(head)
    if status not in range(200, 300):
        raise ValueError(status)
    raw = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in headers]
    return Entry.of(status, raw, body, stored_at)
