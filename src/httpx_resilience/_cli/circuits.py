"""`circuits REDIS_URL list|force-open|force-closed|reset`."""

import argparse
import asyncio
import json
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from .._settings.patterns import segments
from .._steering import whole_url
from .._upstreams.registry import Place
from .._upstreams.routing import Router
from ._common import CommandError, Commands

if TYPE_CHECKING:
    from ..redis._board import Board, Entry, Kind

_ORDERS: "dict[str, tuple[Kind, str]]" = {
    "force-open": ("forced_open", "refuse every call until a reset"),
    "force-closed": ("forced_closed", "let every call through until a reset"),
    "reset": ("reset", "close a circuit, and hand it back to the breaker"),
}
_STATES = {"probing": "half_open", "reset": "closed"}


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("circuits", help="show and steer a fleet's circuits")
    parser.set_defaults(run=_run, json=False)
    parser.add_argument("redis", metavar="REDIS_URL", help="as given to the Fleet")
    actions = parser.add_subparsers(metavar="ACTION", dest="action")

    listing = actions.add_parser("list", help="print a line for each (the default)")
    listing.add_argument("--json", action="store_true", help="as JSON lines")
    for name, (_, text) in _ORDERS.items():
        order = actions.add_parser(name, help=text)
        order.add_argument("url", metavar="URL", help="https://host, or a listed name")
        order.add_argument("--partition", help="a partition's label")
        order.add_argument(
            "--path", action="store_true", help="the URL's path has its own partition"
        )
    for each in (parser, *actions.choices.values()):
        text = "as given to the Fleet"
        each.add_argument("--prefix", default=argparse.SUPPRESS, help=text)


async def _run(arguments: argparse.Namespace) -> None:
    from ..redis import Fleet
    from ..redis._link import Unavailable

    options = {"prefix": arguments.prefix} if "prefix" in arguments else {}
    try:
        fleet = Fleet(arguments.redis, timeout=5, **options)
        async with aclosing(fleet._connect()) as link:
            link.quiet = True
            action = _order if arguments.action in _ORDERS else _list
            await action(fleet._board(link), arguments)
    except (Unavailable, ValueError) as error:
        raise CommandError(error) from None


async def _list(board: "Board", arguments: argparse.Namespace) -> None:
    entries, _, workers = await board.read()
    rows = [_summary(name, entry) for name, entry in sorted(entries.items()) if entry]
    if arguments.json:
        for row in rows:
            print(json.dumps(row))
        return
    table = [["PARTITION", "STATE", "NEXT PROBE", "LAST FAILURE", "SET BY", "AGO"]]
    for row in rows:
        state = row["state"] + (" (forced)" if row["forced"] else "")
        probe = "" if row["next_probe"] is None else f"{row['next_probe']:.1f}s"
        table.append([row["partition"], state, probe, row["last_failure"] or ""])
        table[-1] += row["by"], f"{row['age']:.0f}s"
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table if rows else ():
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
    others = "Every other" if rows else "Every"
    print(f"{others} circuit is closed. Workers connected: {workers}.")


def _summary(name: str, entry: "Entry") -> dict[str, Any]:
    record, age = entry.record, asyncio.get_running_loop().time() - entry.written
    kind = record.kind
    if kind == "probing" and age > record.wait_again:
        kind = "open"  # The prober has gone silent.
    return {
        "partition": name,
        "state": _STATES.get(kind, kind.removeprefix("forced_")),
        "forced": record.forced,
        "next_probe": round(max(0, record.wait - age), 3) if kind == "open" else None,
        "last_failure": record.failure,
        "by": record.by,
        "age": round(age, 3),
    }


async def _order(board: "Board", arguments: argparse.Namespace) -> None:
    from ..redis._board import Record, Write, worker_name

    url = whole_url(arguments.url)
    prefix, label = segments(url.path), arguments.partition or url.fragment or None
    place = Place(url, Router(None, None))
    name = place.name_of(prefix, label)
    entries, _, workers = await board.read()
    # Only the workers know their policies, and an order for no circuit does nothing.
    if prefix and not arguments.path and name not in entries:
        raise CommandError(
            f"Calls to that path most likely share the circuit {place.name}. Give "
            "that, or add --path if a policy gives the path a partition of its own."
        )
    kind = _ORDERS[arguments.action][0]
    await board.write({name: Write(Record(kind, worker_name()), None)})
    print(f"{name} is {kind.replace('_', ' ')}. Workers connected: {workers}.")
