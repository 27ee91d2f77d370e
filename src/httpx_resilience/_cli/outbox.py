"""`outbox PATH list|show|requeue|drop`."""

import argparse
import json
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from .._fallbacks.outbox.letter import Letter
from .._fallbacks.outbox.provider import locate
from .._fallbacks.outbox.store import Location, OutboxError, Store
from ._common import CommandError, Commands

_ROW = "{id:23}  {state:7}  {age:>7}  {attempts:>8}  {request:40}  {error}"


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("outbox", help="look into an outbox, and tidy it")
    parser.set_defaults(run=_run)
    parser.add_argument("path", metavar="PATH", help="an outbox's file, or a Redis URL")
    actions = parser.add_subparsers(required=True, metavar="ACTION", dest="action")

    listing = actions.add_parser("list", help="print a line for each letter")
    listing.add_argument("--dead", action="store_true", help="only dead letters")
    listing.add_argument("--json", action="store_true", help="as JSON lines")
    show = actions.add_parser("show", help="print one letter's request")
    show.add_argument("id", metavar="ID")
    show.add_argument("--body", action="store_true", help="only its body, as it is")
    for name, text in ("requeue", "deliver letters afresh"), ("drop", "delete letters"):
        change = actions.add_parser(name, help=text)
        change.add_argument("ids", metavar="ID", nargs="*")
        change.add_argument("--dead", action="store_true", help="every dead letter")

    # Before the action or after it, wherever one thinks of them.
    for each in (parser, *actions.choices.values()):
        for flag, owner in ("--prefix", "Fleet"), ("--name", "OutboxStore"):
            text = f"with Redis, as given to the {owner}"
            each.add_argument(flag, default=argparse.SUPPRESS, help=text)


async def _run(arguments: argparse.Namespace) -> None:
    action = {"list": _list, "show": _show}.get(arguments.action, _change)
    try:
        async with aclosing(_locate(arguments)._open_outbox(None)) as store:
            await action(store, arguments)
    except OutboxError as error:
        raise CommandError(error) from None


def _locate(arguments: argparse.Namespace) -> Location:
    def given(name: str) -> dict[str, Any]:
        return {name: getattr(arguments, name)} if name in arguments else {}

    try:
        if "://" not in arguments.path:
            return locate(arguments.path)
        from ..redis import Fleet, OutboxStore

        fleet = Fleet(arguments.path, timeout=5, **given("prefix"))
        return OutboxStore(fleet, **given("name"))
    except ValueError as error:
        raise CommandError(error) from None


async def _pages(store: Store, only_dead: bool) -> AsyncIterator[list[Letter]]:
    after = ""
    while page := await store.page(after):
        after = page[-1].id
        yield [letter for letter in page if letter.state == "dead" or not only_dead]


async def _list(store: Store, arguments: argparse.Namespace) -> None:
    count = 0
    async for page in _pages(store, arguments.dead):
        for letter in page:
            row = _summary(letter)
            if arguments.json:
                print(json.dumps(row))
                continue
            if not count:
                _print(_ROW.format_map({name: name.upper() for name in row}))
            row.update(age=f"{letter.age:.0f}s", error=letter.error or "")
            _print(_ROW.format_map(row).rstrip())
            count += 1
    if not count and not arguments.json:
        print("No dead letters" if arguments.dead else "No letters")


def _summary(letter: Letter) -> dict[str, Any]:
    request = "unreadable"
    if opened := letter.open():
        url = opened.request.url.copy_with(query=None, fragment=None)
        request = f"{opened.request.method} {url}"
    return {
        "id": letter.id,
        "state": letter.state,
        "age": round(letter.age, 3),
        "attempts": letter.attempts,
        "request": request,
        "error": letter.error,
    }


async def _show(store: Store, arguments: argparse.Namespace) -> None:
    letter = await _find(store, arguments.id)
    if arguments.body:
        sys.stdout.buffer.write(letter.body)
        return
    facts = _summary(letter) | {"request": None, "upstream": letter.upstream}
    lines = [letter.head.decode(errors="backslashreplace")]
    if opened := letter.open():
        request = opened.request
        facts["credentials removed"] = ", ".join(opened.removed) or None
        lines = [f"{request.method} {request.url}"]
        lines += [f"{name}: {value}" for name, value in request.headers.multi_items()]
    known = [f"{name}: {value}" for name, value in facts.items() if value is not None]
    body = letter.body.decode(errors="backslashreplace").splitlines()
    for line in (*known, "", *lines, "", *body):
        _print(line)


async def _change(store: Store, arguments: argparse.Namespace) -> None:
    if bool(arguments.ids) == arguments.dead:
        raise CommandError(f"{arguments.action} takes either ids or --dead")
    requeue = arguments.action == "requeue"
    change = store.requeue if requeue else store.drop
    # One mistyped id changes nothing.
    count = await change([(await _find(store, name)).id for name in arguments.ids])
    if arguments.dead:
        async for page in _pages(store, only_dead=True):
            count += await change([letter.id for letter in page])
    print(f"{'Requeued' if requeue else 'Dropped'} {count}")


async def _find(store: Store, name: str) -> Letter:
    letter = await store.get(name.strip().lower())
    if letter is None:
        raise CommandError(f"There is no letter {name!r}")
    return letter


def _print(line: str) -> None:
    """A request holds strangers' text, which must not steer the terminal."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
