"""The outbox's SQLite file: its format, and a connection that a fork cannot harm."""

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..._errors import Unconfirmed
from .store import OutboxError

APPLICATION_ID = 0x48524F42  # "HROB"
VERSION = 1

_SCHEMA = (
    """CREATE TABLE letters (
        id TEXT NOT NULL UNIQUE,
        upstream TEXT NOT NULL,
        accepted_at REAL NOT NULL,
        due_at REAL,
        owner TEXT,
        attempts INTEGER NOT NULL DEFAULT 0,
        error TEXT,
        head BLOB NOT NULL,
        body BLOB NOT NULL
    )""",
    "CREATE INDEX due ON letters (upstream, due_at) WHERE due_at IS NOT NULL",
    "CREATE INDEX claims ON letters (owner) WHERE owner IS NOT NULL",
    "CREATE TABLE usage (bytes INTEGER NOT NULL)",
    "INSERT INTO usage VALUES (0)",
    """CREATE TRIGGER grow AFTER INSERT ON letters BEGIN
        UPDATE usage SET bytes = bytes + length(new.head) + length(new.body);
    END""",
    """CREATE TRIGGER shrink AFTER DELETE ON letters BEGIN
        UPDATE usage SET bytes = bytes - length(old.head) - length(old.body);
    END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_LOCK_WAIT = 5.0
# After these the commit record is not in the log. After any other error it may be.
_NOT_COMMITTED = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


class Database:
    """Its methods block, and may be called from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._sound: int | None = None  # The inode that passed the thorough check.
        self._unsound: tuple[object, str] | None = None  # What failed it, and why.
        with _registry_lock:
            _databases.add(self)

    def check(self) -> None:
        """Refuse a path that can never serve. This is quick, and waits for no lock."""
        if not self.path.parent.is_dir():
            raise OutboxError(f"The folder of the outbox {self.path} does not exist")
        if self.path.is_dir():
            raise OutboxError(f"The outbox {self.path} is a folder, not a file")
        # A full disk or a lock may pass, and must not keep a service from starting.
        with self._lock, self._explained():
            with contextlib.suppress(sqlite3.OperationalError):
                self._inspect(thorough=False)

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            yield self._connect()

    @contextlib.contextmanager
    def writing(self, *, durable: bool) -> Iterator[sqlite3.Connection]:
        """A transaction. A power cut may undo one that is not `durable`."""
        with self.reading() as connection:
            connection.execute(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield connection
                self._commit(connection, durable)
            finally:
                connection.rollback()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _commit(self, connection: sqlite3.Connection, durable: bool) -> None:
        try:
            connection.commit()
        except sqlite3.Error as error:
            if not durable or error.sqlite_errorcode in _NOT_COMMITTED:
                raise
            raise Unconfirmed(
                f"The outbox {self.path} could not confirm a commit ({error})"
            ) from error

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            message = f"The outbox {self.path} cannot be used: {error}"
            raise OutboxError(message) from error
        except sqlite3.DatabaseError as error:
            self._sound = None  # So that nothing more is written to it.
            raise self._refusal(f"is corrupt or is no outbox ({error})") from error

    def _refusal(self, why: str) -> OutboxError:
        return OutboxError(f"{self.path} {why}. It was left as it is.")

    def _connect(self) -> sqlite3.Connection:
        with contextlib.suppress(FileExistsError):
            # Never open an existing file: closing it would drop this process's locks.
            self.path.touch(0o600, exist_ok=False)
            self._sound = None
        stat = self.path.stat()
        if stat.st_ino != self._sound:
            # It may have been deleted or replaced, and a commit to the old one is lost.
            self._disconnect()
            self._admit((stat.st_ino, stat.st_mtime_ns, stat.st_size))
            self._sound = stat.st_ino
        if self._connection is None:
            connection = self._open("rw", _LOCK_WAIT)
            try:
                self._set_up(connection)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _admit(self, edition: object) -> None:
        """Reading the whole file takes long, so a refusal stands until it changes."""
        if self._unsound is not None and self._unsound[0] == edition:
            raise OutboxError(self._unsound[1])
        try:
            if self._inspect(thorough=True):
                self.path.chmod(0o600)
        except OutboxError as refusal:
            self._unsound = edition, str(refusal)
            raise

    def _open(self, mode: str, wait: float) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}",
            uri=True,
            timeout=wait,
            isolation_level=None,
            check_same_thread=False,
        )

    def _inspect(self, *, thorough: bool) -> bool:
        """Whether the file is blank. It raises unless it is that or our own."""
        # On closing, a writer would fold a log into the file. A reader would leave a
        # new one beside it.
        mode = "ro" if Path(f"{self.path}-wal").exists() else "rw"
        with contextlib.closing(self._open(mode, _LOCK_WAIT * thorough)) as connection:
            blank = self._is_blank(connection)
            if thorough:
                (found,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                if found != "ok":
                    raise self._refusal(f"is corrupt ({found.splitlines()[-1]})")
        return blank

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        # SQLite takes a file of one byte for an empty one.
        if not (application or version or tables or self.path.stat().st_size == 1):
            return True
        if application != APPLICATION_ID:
            raise self._refusal("belongs to another program, and is no outbox")
        if version != VERSION:
            raise self._refusal(
                f"is an outbox of format {version}, and this release reads format "
                f"{VERSION}: upgrade httpx-resilience"
            )
        return False

    def _set_up(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA fullfsync = ON")  # On macOS, fsync is not enough.
        connection.execute("BEGIN IMMEDIATE")
        if self._is_blank(connection):
            for statement in _SCHEMA:
                connection.execute(statement)
        connection.commit()
        give_up = time.monotonic() + _LOCK_WAIT
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # SQLite does not wait here, when several processes start together.
                busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > give_up:
                    raise
                time.sleep(0.005)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


# A child inherits SQLite's record of its parent's locks but not the locks, so even a
# new connection there could write to a log that the parent then deletes. So nothing is
# open during a fork, and each side reconnects when it next needs to.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_lock = threading.Lock()
_held: list[Database] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for database in _databases:
        database._lock.acquire()
        _held.append(database)
        database._disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
