"""The command line. Each command's module has an `add_command`."""

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence

from . import circuits, outbox
from ._common import CommandError

_COMMANDS = (circuits, outbox)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m httpx_resilience")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        module.add_command(commands)
    arguments = parser.parse_args(argv)
    try:
        asyncio.run(arguments.run(arguments))
        sys.stdout.flush()
    except (CommandError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # As after `| head`. Python would flush again at exit, and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
