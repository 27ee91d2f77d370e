"""A real redis-server on loopback, which a test can freeze, kill and restart."""

import contextlib
import signal

import redis

from tests.support.programs import program, running
from tests.support.servers import free_port


class RedisServer:
    """A context manager. `options` are redis-server's: `"--appendonly", "yes"`."""

    def __init__(self, folder, *options, password=None):
        self.port = free_port()
        login = f":{password}@" if password else ""
        self.url = f"redis://{login}127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)  # For a test to look and meddle.
        self._command = [program("redis-server"), "--bind", "127.0.0.1", "--save", ""]
        self._command += ["--port", self.port, "--dir", folder, *options]
        self._command += ["--requirepass", password] if password else []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        self._process = self._stack.enter_context(running(self._command, self.port))

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self.client.connection_pool.disconnect()
        self._process.kill()
        self._stack.close()

    def listeners(self):
        """How many workers are connected to a fleet."""
        channels = self.client.pubsub_channels()
        return sum(count for _, count in self.client.pubsub_numsub(*channels))

    def statistics(self, command):
        """The `calls` of a command so far, and the `usec` that they took."""
        none = {"calls": 0, "usec": 0}
        return self.client.info("commandstats").get(f"cmdstat_{command}", none)
