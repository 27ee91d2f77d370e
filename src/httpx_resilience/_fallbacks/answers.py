"""Where `LastGood` keeps its answers: in memory, and perhaps in a shared store too."""

import threading
from collections import OrderedDict
from typing import NamedTuple, Protocol, runtime_checkable

from .._settings.provider import Station

# What Python spends on an entry, and on a header, beyond their bytes.
_ENTRY_OVERHEAD, _HEADER_OVERHEAD = 500, 140


class Entry(NamedTuple):
    status: int  # 0 records that there is no longer an answer to give.
    headers: list[tuple[bytes, bytes]]
    body: bytes
    stored_at: float  # On the loop's clock.
    size: int

    @classmethod
    def of(
        cls, status: int, headers: list[tuple[bytes, bytes]], body: bytes, now: float
    ) -> "Entry":
        size = sum([_HEADER_OVERHEAD + len(k) + len(v) for k, v in headers])
        return cls(status, headers, body, now, size + _ENTRY_OVERHEAD + len(body))


class Memory:
    """Drops the least recently used entries beyond `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._room = self._max_bytes = max_bytes
        self._lock = threading.Lock()  # Transports on two threads may share a policy.

    def get(self, key: bytes) -> Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, entry: Entry) -> None:
        with self._lock:
            self._drop(key)
            if entry.size <= self._max_bytes:
                while self._room < entry.size:
                    self._drop(next(iter(self._entries)))
                self._entries[key] = entry
                self._room -= entry.size

    def forget(self, key: bytes) -> None:
        with self._lock:
            self._drop(key)

    def oldest(self, max_bytes: int) -> dict[bytes, Entry]:
        """The least recently used, up to the one that passes `max_bytes`."""
        found = {}
        with self._lock:
            for key, entry in self._entries.items():
                found[key] = entry
                if (max_bytes := max_bytes - entry.size) < 0:
                    break
        return found

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._room = self._max_bytes

    def _drop(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self._room += entry.size


class Store(Protocol):
    """Answers that other workers see too. Its own troubles never reach a call."""

    def put(self, key: bytes, entry: Entry, max_age: float, max_bytes: int) -> None:
        """Store it soon, unless a newer one is there. This never waits."""

    async def get(self, key: bytes) -> Entry | None:
        """The entry, if it can be had in a moment."""


@runtime_checkable
class Location(Protocol):
    def _open_last_good(self, station: Station) -> Store:
        """This transport's session, which closes with it."""
