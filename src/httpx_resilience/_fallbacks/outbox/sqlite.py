"""Letters in an SQLite file.

`due_at` is when a letter may next be claimed: for a claimed one the end of its lease,
and for a dead one never. Each statement covers many letters, since after every one the
thread must win the GIL back from a busy loop.
"""

import asyncio
import json
import secrets
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..._settings.provider import Station
from .database import Database
from .letter import Letter
from .store import Deposit, OutboxError, Verdict

T = TypeVar("T")

_ROWS_AT_ONCE = 150  # An SQLite from before 2020 takes 999 parameters.
_PAGE = 1000
_NAMED = "id IN (SELECT value FROM json_each(:names))"
_SELECT = """
    SELECT id, upstream, CAST(head AS BLOB), CAST({} AS BLOB),
        max(0, :now - accepted_at), attempts, error,
        CASE WHEN due_at IS NULL THEN 'dead'
            WHEN owner IS NOT NULL AND due_at > :now THEN 'claimed'
            ELSE 'waiting' END
    FROM letters
"""
_WHOLE, _HEADS = _SELECT.format("body"), _SELECT.format("''")
# Hops from one upstream to the next in the index, whatever the backlog.
_UPSTREAMS = """
    WITH RECURSIVE found(name) AS (
        SELECT min(upstream) FROM letters WHERE due_at IS NOT NULL
        UNION ALL
        SELECT (
            SELECT min(upstream) FROM letters
            WHERE due_at IS NOT NULL AND upstream > name
        ) FROM found WHERE name IS NOT NULL
    )
    SELECT name FROM found
    WHERE EXISTS (SELECT 1 FROM letters WHERE upstream = name AND due_at <= :now)
"""


@dataclass(frozen=True)
class File:
    path: Path

    def _open_outbox(self, station: Station | None) -> "SQLiteStore":
        if station is None and not (self.path.is_file() and self.path.stat().st_size):
            raise OutboxError(f"There is no outbox at {self.path}")
        return SQLiteStore(self.path)


class SQLiteStore:
    def __init__(self, path: Path) -> None:
        self._database = Database(path)
        self._database.check()
        self._loop = asyncio.get_running_loop()
        self._began = self._lead()
        self._owner = secrets.token_hex(8)
        # Its own, so that a slow disk and slow DNS cannot hold each other up.
        self._thread = ThreadPoolExecutor(1, "httpx-resilience-outbox")

    async def add(self, take: Callable[[], Sequence[Deposit]]) -> list[bool]:
        def add(connection: sqlite3.Connection) -> list[bool]:
            (used,) = connection.execute("SELECT bytes FROM usage").fetchone()
            now, fitted, rows = self._now(), [], []
            for letter, delay, max_bytes in take():
                fitted.append(used + letter.size <= max_bytes)
                if fitted[-1]:
                    used += letter.size
                    rows.append((*letter[:4], now, now + delay))
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                connection.execute(
                    "INSERT INTO letters (id, upstream, head, body, accepted_at,"
                    f" due_at) VALUES {', '.join(['(?, ?, ?, ?, ?, ?)'] * len(some))}",
                    [value for row in some for value in row],
                )
            return fitted

        return await self._write(add, durable=True)

    async def hasten(self) -> None:
        await self._change(
            "UPDATE letters SET due_at = :now WHERE due_at > :now AND owner IS NULL"
        )

    async def upstreams(self) -> list[str]:
        return [name for name, in await self._read(_UPSTREAMS)]

    async def claim(self, wanted: Mapping[str, int], lease: float) -> list[Letter]:
        def claim(connection: sqlite3.Connection) -> list[Letter]:
            letters = [
                Letter(*row)
                for upstream, count in wanted.items()
                for row in connection.execute(
                    f"{_WHOLE} WHERE upstream = :upstream AND due_at <= :now"
                    " ORDER BY due_at LIMIT :count",
                    self._values(upstream=upstream, count=count),
                )
            ]
            connection.execute(
                "UPDATE letters SET owner = :me, due_at = :now + :lease"
                f" WHERE {_NAMED}",
                self._values([letter.id for letter in letters], lease=lease),
            )
            return letters

        return await self._write(claim)

    async def renew(self, letters: Sequence[Letter], lease: float) -> None:
        await self._change(
            f"UPDATE letters SET due_at = :now + :lease WHERE owner = :me AND {_NAMED}",
            [letter.id for letter in letters],
            lease=lease,
        )

    async def settle(self, verdicts: Sequence[Verdict]) -> None:
        def settle(connection: sqlite3.Connection) -> None:
            done = [v.letter.id for v in verdicts if v.outcome == "delivered"]
            connection.execute(
                f"DELETE FROM letters WHERE {_NAMED}", self._values(done)
            )
            for letter, outcome, delay in verdicts:
                if outcome != "delivered":
                    due_at = None if outcome == "dead" else self._now() + delay
                    connection.execute(
                        "UPDATE letters SET owner = NULL, due_at = ?, attempts = ?,"
                        " error = ? WHERE id = ? AND owner = ?",
                        (due_at, letter.attempts, letter.error, letter.id, self._owner),
                    )

        await self._write(settle)

    async def release(self) -> None:
        await self._change(
            "UPDATE letters SET owner = NULL, due_at = :now WHERE owner = :me"
        )

    async def page(self, after: str) -> list[Letter]:
        query = f"{_HEADS} WHERE id > :after ORDER BY id LIMIT {_PAGE}"
        return [Letter(*row) for row in await self._read(query, after=after)]

    async def get(self, name: str) -> Letter | None:
        rows = await self._read(f"{_WHOLE} WHERE id = :name", name=name)
        return Letter(*rows[0]) if rows else None

    async def requeue(self, names: Sequence[str]) -> int:
        return await self._change(
            "UPDATE letters SET accepted_at = :now, due_at = :now, owner = NULL,"
            " attempts = 0, error = NULL"
            f" WHERE {_NAMED} AND (owner IS NULL OR due_at <= :now)",
            names,
        )

    async def drop(self, names: Sequence[str]) -> int:
        return await self._change(f"DELETE FROM letters WHERE {_NAMED}", names)

    async def aclose(self) -> None:
        closed = self._loop.run_in_executor(self._thread, self._database.close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(closed)

    def _now(self) -> float:
        """Wall time, plus what a loop on virtual time has skipped in a test."""
        return time.time() + max(0, self._lead() - self._began)

    def _lead(self) -> float:
        # uvloop is never virtual, and its clock stands still while it is blocked.
        standard = isinstance(self._loop, asyncio.BaseEventLoop)
        return self._loop.time() - time.monotonic() if standard else 0

    def _values(self, names: Sequence[str] = (), **values: Any) -> dict[str, Any]:
        return dict(values, now=self._now(), me=self._owner, names=json.dumps(names))

    async def _read(self, query: str, **values: Any) -> list[Any]:
        def read() -> list[Any]:
            with self._database.reading() as connection:
                return connection.execute(query, self._values(**values)).fetchall()

        return await self._loop.run_in_executor(self._thread, read)

    async def _change(self, sql: str, names: Sequence[str] = (), **values: Any) -> int:
        return await self._write(
            lambda db: db.execute(sql, self._values(names, **values)).rowcount
        )

    async def _write(
        self, work: Callable[[sqlite3.Connection], T], durable: bool = False
    ) -> T:
        """Only `add` needs to be durable: losing anything else repeats a delivery."""

        def write() -> T:
            with self._database.writing(durable=durable) as connection:
                return work(connection)

        return await self._loop.run_in_executor(self._thread, write)
