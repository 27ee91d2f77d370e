"""Share circuits, rate limits and fallback data among workers, through Redis."""

from .._extras import needs

with needs("redis"):
    import redis.asyncio  # noqa: F401

from .fleet import Fleet
from .last_good import LastGoodStore
from .outbox import OutboxStore

__all__ = ["Fleet", "LastGoodStore", "OutboxStore"]
