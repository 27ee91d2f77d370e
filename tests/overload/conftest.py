import asyncio

import pytest


@pytest.fixture
async def without_debug():
    """For thousands of calls: in debug mode, each future costs a traceback."""
    asyncio.get_running_loop().set_debug(False)
