import secrets

import pytest

from httpx_resilience.redis import Fleet, OutboxStore
from tests.outbox.support import receiving
from tests.support.redis import RedisServer


@pytest.fixture
async def receiver():
    async with receiving() as receiver:
        yield receiver


@pytest.fixture
def path(tmp_path):
    return tmp_path / "outbox.db"


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), "--appendonly", "yes") as server:
        yield server


@pytest.fixture
def in_redis(shared_redis):
    return OutboxStore(Fleet(shared_redis.url, timeout=5), secrets.token_hex(4))


@pytest.fixture(params=["path", "in_redis"])
def place(request):
    """Each kind of store in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def address(place, shared_redis):
    """The same, as words for another process."""
    if isinstance(place, OutboxStore):
        return [shared_redis.url, "--name", place.name]
    return [str(place)]
