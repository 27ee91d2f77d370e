"""The SQLite file: its format, and files that are something else."""

import os
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx
import pytest

from httpx_resilience import Outbox, OutboxError
from httpx_resilience._fallbacks.outbox import database
from tests.outbox.support import NEVER, are, eager, leave, letters, settled
from tests.support.clients import protected

SAMPLE = Path(__file__).with_name("format-1.db")


def change(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        for statement in statements:
            db.execute(statement)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


async def test_a_file_of_format_1_is_delivered(path):
    """The sample stays as it is: every later release must open it."""
    shutil.copy(SAMPLE, path)
    seen = []
    transport = httpx.MockTransport(lambda r: seen.append(r) or httpx.Response(200))
    outbox = eager(path, max_age=1e12, auth=lambda request: None)
    async with protected(transport=transport, fallback=outbox):
        (dead,) = await settled(path, are("dead"))
    assert (dead.error, dead.attempts) == ("status 422", 1)
    assert {(str(r.url), r.headers["Idempotency-Key"], r.content) for r in seen} == {
        ("https://notify.example/posts?lang=en", "waiting", b'{"post": 1}'),
        ("https://notify.example/photos", "claimed", b"\x00\xff"),
    }


async def test_new_files_have_the_samples_format(path, receiver, tmp_path):
    def layout(file):
        with closing(sqlite3.connect(file)) as db:
            return db.execute(
                "SELECT sql, application_id, user_version"
                " FROM sqlite_master, pragma_application_id, pragma_user_version"
            ).fetchall()

    await leave(path, receiver, b"1")
    assert layout(path) == layout(shutil.copy(SAMPLE, tmp_path))


@pytest.mark.parametrize("exists", [False, True])
async def test_only_its_owner_can_read_it(tmp_path, receiver, exists):
    path = tmp_path / "odd ?#% name.db"
    if exists:
        path.touch(0o644)
    async with receiver.client(Outbox(path, backoff=NEVER)) as client:
        await client.post("/")
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [
            0o600
        ] * 3


def newer(path):
    shutil.copy(SAMPLE, path)
    change(path, "PRAGMA user_version = 2")


@pytest.mark.parametrize(
    "make, why",
    [
        (lambda path: path.write_text("Dear diary\n" * 100), "corrupt or is no outbox"),
        (lambda path: path.write_text("x"), "another program"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:6000]), "corrupt"),
        (lambda path: change(path, "CREATE TABLE users (name)"), "another program"),
        (newer, "format 2, and this release reads format 1"),
    ],
)
async def test_another_kind_of_file_is_refused_and_left_alone(path, make, why):
    make(path)
    before = contents(path.parent)
    with pytest.raises(OutboxError, match=why) as caught:
        async with protected(fallback=Outbox(path)):
            pass
    assert str(path) in str(caught.value) and contents(path.parent) == before


async def test_another_programs_log_is_not_folded_into_its_file(path, tmp_path):
    with closing(sqlite3.connect(tmp_path / "live", isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TABLE users (name)")
        for suffix in "", "-wal":
            shutil.copy(tmp_path / f"live{suffix}", f"{path}{suffix}")
    before = contents(tmp_path)
    with pytest.raises(OutboxError, match="another program"):
        await protected(fallback=Outbox(path)).__aenter__()
    assert before.items() <= contents(tmp_path).items()


async def test_damage_deep_inside_is_found_before_any_write(path, receiver, caplog):
    await leave(path, receiver, bytes(50_000))
    with path.open("r+b") as file:
        file.seek(-5 * 4096, os.SEEK_END)
        file.write(bytes(4096))
    before = contents(path.parent)
    async with receiver.client(eager(path)) as client:
        assert (await client.post("/")).status_code == 503
    assert "is corrupt" in caplog.text and contents(path.parent) == before


@pytest.mark.parametrize("name, why", [("a/b", "does not exist"), ("", "is a folder")])
async def test_a_path_that_can_never_serve_is_refused(tmp_path, name, why):
    with pytest.raises(OutboxError, match=why):
        await protected(fallback=Outbox(tmp_path / name)).__aenter__()


async def test_a_file_that_was_deleted_is_made_again(path, receiver):
    async with receiver.client(Outbox(path, backoff=NEVER)) as client:
        await client.post("/")
        for file in path.parent.iterdir():
            file.unlink()
        name = (await client.post("/")).json()["outbox_id"]
    assert [letter.id for letter in await letters(path)] == [name]


async def test_a_relative_path_stays_where_it_was(path, receiver, monkeypatch):
    monkeypatch.chdir(path.parent)
    outbox = Outbox(path.name, backoff=NEVER)
    monkeypatch.chdir(path.parent.parent)
    async with receiver.client(outbox) as client:
        await client.post("/")
    assert len(await letters(path)) == 1


async def test_it_goes_on_after_a_fork_has_closed_its_connection(path, receiver):
    async with receiver.client(Outbox(path, backoff=NEVER)) as client:
        await client.post("/")
        database._before_fork()
        left_open = Path(f"{path}-wal").exists()
        database._after_fork()
        assert (await client.post("/")).status_code == 202 and not left_open


async def test_a_damaged_file_can_be_replaced_while_it_is_in_use(path, receiver):
    await leave(path, receiver, b"1")
    sound = path.read_bytes()
    path.write_bytes(sound[:4096] + bytes(len(sound) - 4096))
    async with receiver.client(Outbox(path, backoff=NEVER)) as client:
        assert (await client.post("/")).status_code == 503
        path.with_name("backup").write_bytes(sound)
        path.with_name("backup").replace(path)
        assert (await client.post("/")).status_code == 202


async def test_it_waits_for_a_process_that_starts_with_it(path, receiver, monkeypatch):
    """SQLite itself does not, when it changes the journal's mode."""
    shutil.copy(SAMPLE, path)
    change(path, "PRAGMA journal_mode = DELETE", "DELETE FROM letters")
    refusals = [sqlite3.SQLITE_BUSY] * 3

    class Contended(sqlite3.Connection):
        def execute(self, statement, *values):
            if "journal_mode" in statement and refusals:
                error = sqlite3.OperationalError("database is locked")
                error.sqlite_errorcode = refusals.pop()
                raise error
            return super().execute(statement, *values)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Contended))
    assert await leave(path, receiver, b"1") and not refusals
