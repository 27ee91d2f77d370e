"""Real programs, started on loopback for as long as a test needs them."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest


def program(name):
    """Its path. Without it the test is skipped, except in CI, which installs it."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing")
    return path


@contextlib.contextmanager
def running(command, port, **options):
    """Run a command until the block ends, and wait until it listens on `port`."""
    options.setdefault("stdout", subprocess.DEVNULL)
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            _await_port(process, port)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()


def _await_port(process, port):
    give_up = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < give_up:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError(f"{process.args[0]} did not start to listen on {port}")
