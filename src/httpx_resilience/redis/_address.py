"""Where a Redis server is and how to log in. No message here quotes what was given."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import ConnectionPool, Redis, SSLConnection

# Replies stay bytes. Timeouts are the link's: redis-py's own can swallow a
# cancellation, and its retries would run a command twice.
_FIXED: dict[str, Any] = {
    "decode_responses": False,
    "encoding": "utf-8",
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "retry": None,
    "retry_on_timeout": False,
    "retry_on_error": [],
    "health_check_interval": 0,
}


class Address:
    def __init__(self, source: "str | Redis[Any]") -> None:
        if isinstance(source, str):
            pool = _parse(source.strip())
        elif isinstance(source, Redis):
            pool = source.connection_pool
        else:
            kind = type(source)
            raise TypeError(
                "Fleet takes a URL or a redis.asyncio.Redis, "
                f"not a {kind.__module__}.{kind.__name__}"
            )
        self._kind = pool.connection_class
        self._options: dict[str, Any] = {**pool.connection_kwargs, **_FIXED}
        self.database = self._options.get("db", 0)

    def __str__(self) -> str:
        get = self._options.get
        place = get("path") or f"{get('host', 'localhost')}:{get('port', 6379)}"
        return f"{place}/{self.database}"

    def client(self) -> "Redis[bytes]":
        """A new one, since a client serves one loop in one process."""
        pool = ConnectionPool(connection_class=self._kind, **self._options)
        return Redis(connection_pool=pool)


def _parse(url: str) -> ConnectionPool:
    try:
        pool = ConnectionPool.from_url(url)
        pool.connection_class(**pool.connection_kwargs)  # Checks the query's options.
        parts = urlsplit(url)
        if parts.scheme == "unix":
            # With two slashes, redis-py would drop the first part of the path.
            sound = bool(parts.path) and not parts.hostname
        else:
            # It would take database 0, or part of an unquoted password for the host.
            sound = bool(re.fullmatch(r"/?\d*/?", parts.path))
    except Exception:
        sound = False
    if not sound or parts.fragment:
        raise ValueError(
            "A Redis URL is redis://[user:password@]host[:port][/database], the same "
            "with rediss://, or unix:///path. Its password must be percent-encoded, "
            "and its query holds only options of redis-py."
        )
    options = pool.connection_kwargs
    if pool.connection_class is SSLConnection:
        verified = options.get("ssl_cert_reqs") != "none"
        options.setdefault("ssl_check_hostname", verified)
    return pool
