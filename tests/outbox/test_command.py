"""`python -m httpx_resilience outbox`."""

import asyncio
import json
import os
import runpy
import shutil
import sys

import pytest

from httpx_resilience._cli import main
from tests.outbox.support import eager, leave, letters, settled
from tests.outbox.test_file import SAMPLE, change
from tests.support.servers import free_port


@pytest.fixture
def command(capsysbinary):
    async def run(*words, status=0):
        capsysbinary.readouterr()
        assert await asyncio.to_thread(main, ["outbox", *map(str, words)]) == status
        out, err = capsysbinary.readouterr()
        return (out + err).decode(errors="surrogateescape")

    return run


@pytest.fixture
async def names(place, receiver):
    """Of a dead letter and a waiting one."""
    (dead,) = await leave(place, receiver, b"first \x1b[2J\xff")
    receiver.status = 404
    async with receiver.client(eager(place)):
        await settled(place, lambda found: found[0].state == "dead")
    return dead, *await leave(place, receiver, b"second")


async def test_list_and_show(command, address, names, receiver):
    title, dead, waiting = (await command(*address, "list")).splitlines()
    assert title.split() == ["ID", "STATE", "AGE", "ATTEMPTS", "REQUEST", "ERROR"]
    assert dead.startswith(f"{names[0]}  dead ")
    assert dead.split()[3:] == ["1", "POST", f"{receiver.url}/notify", "status", "404"]
    assert waiting.startswith(f"{names[1]}  waiting")
    only = await command(address[0], "list", "--dead", "--json", *address[1:])
    assert json.loads(only)["id"] == names[0]

    shown = await command(*address, "show", names[0].upper())
    assert "error: status 404" in shown and "idempotency-key: " in shown
    assert shown.endswith("\n\nfirst \\x1b[2J\\xff\n")
    assert await command(*address, "show", names[0], "--body") == "first \x1b[2J\udcff"


async def test_requeue_and_drop(command, address, names, place):
    assert await command(*address, "requeue", "--dead") == "Requeued 1\n"
    assert await command(*address, "drop", "--dead") == "Dropped 0\n"
    assert await command(*address, "list", "--dead") == "No dead letters\n"
    assert "no letter 'typo'" in await command(
        *address, "drop", names[0], "typo", status=1
    )
    assert "either ids or --dead" in await command(*address, "drop", status=1)
    assert len(await letters(place)) == 2
    assert await command(*address, "drop", *names) == "Dropped 2\n"
    assert await command(*address, "list") == "No letters\n"


async def test_a_listing_has_no_query_and_survives_an_unreadable_letter(command, path):
    shutil.copy(SAMPLE, path)
    change(path, "UPDATE letters SET head = 'nonsense' WHERE due_at IS NULL")
    listing = await command(path, "list")
    assert "/posts" in listing and "lang" not in listing and "unreadable" in listing
    name = listing.splitlines()[-1].split()[0]
    assert "nonsense" in await command(path, "show", name)


async def test_a_wrong_place_is_an_error_and_is_not_created(command, path):
    assert "There is no outbox at" in await command(path, "list", status=1)
    assert not path.exists()
    path.touch()
    assert "There is no outbox at" in await command(path, "list", status=1)
    path.write_text("Dear diary\n" * 100)
    assert "is no outbox" in await command(path, "drop", "--dead", status=1)
    assert "A Redis URL is" in await command("mysql://127.0.0.1", "list", status=1)
    away = f"redis://127.0.0.1:{free_port()}"
    assert "is unavailable" in await command(away, "list", status=1)


async def test_it_runs_as_a_module_and_ends_quietly_when_its_reader_does(
    path, monkeypatch
):
    def run():
        with pytest.raises(SystemExit) as caught:
            runpy.run_module("httpx_resilience", run_name="__main__")
        return caught.value.code

    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(
        sys, "argv", ["", "outbox", str(shutil.copy(SAMPLE, path)), "list"]
    )
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert await asyncio.to_thread(run) == 0
