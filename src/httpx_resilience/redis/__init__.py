"""Share circuits, rate limits and fallback data among workers, through Redis."""

try:
    import redis.asyncio  # noqa: F401
except ImportError as error:
    raise ImportError(
        "httpx_resilience.redis needs redis-py: pip install 'httpx-resilience[redis]'"
    ) from error

from .fleet import Fleet
from .last_good import LastGoodStore
from .outbox import OutboxStore

__all__ = ["Fleet", "LastGoodStore", "OutboxStore"]
