"""The example shop on uvicorn, over real sockets."""

import signal
import subprocess
import sys

import httpx
import pytest

from examples.shop.app import DEADLINE_HEADER, POPULAR
from examples.shop.run import running_shop
from examples.shop.upstreams import NAMES
from tests.support.clients import eventually
from tests.support.programs import running
from tests.support.servers import free_port


@pytest.fixture
async def shop(tmp_path):
    async with running_shop(tmp_path / "outbox.db") as shop:
        yield shop


@pytest.fixture
async def browser(shop):
    async with httpx.AsyncClient(base_url=shop.url, verify=False, timeout=30) as client:
        yield client


async def switch(browser, name, mode):
    (await browser.put(f"/upstreams/{name}/{mode}")).raise_for_status()


async def test_the_page_survives_each_of_its_upstreams_in_turn(browser):
    async def page(sections):
        """On a busy machine, a healthy section may miss its deadline too."""
        for _ in range(20):
            shown = (await browser.get("/products/1")).json()
            real = {name for name in NAMES if shown.get(name, POPULAR) != POPULAR}
            if real == sections:
                break
        assert real == sections
        return shown

    whole = await page({"recommendations", "reviews"})
    await switch(browser, "recommendations", "hung")
    assert await page({"reviews"}) == whole | {"recommendations": POPULAR}
    await switch(browser, "recommendations", "healthy")
    await switch(browser, "reviews", "failing")
    del whole["reviews"]
    assert await page({"recommendations"}) == whole
    assert (await browser.get("/products/99")).status_code == 404


async def test_a_receipt_is_delivered_once_notifications_are_back(shop, browser):
    await switch(browser, "notifications", "failing")
    order = (await browser.post("/checkout/1")).json()
    assert shop.upstreams.received == {"payments": [order], "notifications": []}
    await eventually(lambda: shop.upstreams.refused["notifications"])
    await switch(browser, "notifications", "healthy")
    await eventually(lambda: shop.upstreams.received["notifications"] == [order], 15)


async def test_with_every_upstream_down_only_checkout_fails(shop, browser):
    await switch(browser, "payments", "hung")
    hurried = await browser.post("/checkout/1", headers={DEADLINE_HEADER: "100"})
    assert hurried.status_code == 504
    for name in NAMES:
        await switch(browser, name, "failing")
    checkouts = [await browser.post("/checkout/1") for _ in range(6)]
    assert [response.status_code for response in checkouts] == [502] * 5 + [503]
    assert "Retry-After" in checkouts[-1].headers
    assert shop.upstreams.received == {"payments": [], "notifications": []}

    page = await browser.get("/products/1")
    assert page.json() == {"name": "Teapot", "recommendations": POPULAR}
    assert (await browser.get("/health")).status_code == 200
    assert shop.urls["payments"] in (await browser.get("/metrics")).text


def test_one_command_starts_it_and_ctrl_c_stops_it(pytestconfig):
    port = free_port()
    command = [sys.executable, "-m", "examples.shop", "--port", port]
    options = {"cwd": pytestconfig.rootpath, "stderr": subprocess.PIPE}
    with running(command, port, **options) as process:
        page = httpx.get(f"http://127.0.0.1:{port}/products/1", timeout=30)
        assert page.json()["name"] == "Teapot"
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, b"")
