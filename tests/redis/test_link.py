import asyncio
import contextlib
import subprocess
import sys
import time

import pytest
import redis
import trustme

from httpx_resilience import ResilientTransport, deadline, time_left
from httpx_resilience.redis import Fleet
from httpx_resilience.redis._link import Unavailable
from tests.redis.workers import Worker, become, said
from tests.support.clients import eventually
from tests.support.redis import RedisServer
from tests.support.servers import free_port


def linked(url, **settings):
    return contextlib.aclosing(Fleet(url, **settings)._connect())


def ping(client):
    return client.ping()


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@localhost",
        "localhost:6379",
        "redis://:hunter2/x@localhost",
        "redis://user:1234/hunter2@localhost",
        "redis://user:1234#hunter2@localhost",
        "redis://:hunter2@localhost/first",
        "redis://:hunter2@localhost?colour=red",
        "unix://:hunter2@redis.sock",
        "unix://var/run/redis.sock",
        "unix://",
    ],
)
def test_a_bad_url_is_refused_without_showing_it(url):
    with pytest.raises(ValueError, match="A Redis URL is") as refusal:
        Fleet(url)
    assert "hunter2" not in str(refusal.value) and not refusal.value.__context__


def test_other_mistakes_are_named():
    with pytest.raises(
        TypeError, match="redis.asyncio.Redis, not a redis.client.Redis"
    ):
        Fleet(redis.Redis())
    with pytest.raises(ValueError, match="Fleet.prefix"):
        Fleet("redis://localhost", prefix=":")
    with pytest.raises(ValueError, match="Fleet.timeout"):
        Fleet("redis://localhost", timeout=0)
    with pytest.raises(TypeError, match="Fleet, not a str$"):
        ResilientTransport(fleet="redis://:hunter2@localhost")


def test_a_repr_shows_the_server_and_no_login():
    fleet = Fleet(" REDIS://me:hunter2@localhost/2/\n", prefix="shop:")
    assert repr(fleet) == "<Fleet localhost:6379/2 prefix='shop'>"
    fleet = Fleet("unix://:hunter2@/run/redis.sock?db=2", prefix="shop")
    assert repr(fleet) == "<Fleet /run/redis.sock/2 prefix='shop'>"


def test_redis_is_needed_only_by_those_who_use_it():
    code = """if True:
        import sys
        sys.modules["redis"] = None
        import httpx_resilience._cli
        httpx_resilience.ResilientTransport(verify=False)
        import httpx_resilience.redis
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install httpx-resilience[redis]" in run.stderr


async def test_a_users_client_lends_its_settings_and_stays_open(hire, redis_server):
    own = redis.asyncio.from_url(redis_server.url, decode_responses=True)
    await own.set("mine", "kept")
    first, second = await hire(Fleet(own)), await hire()
    await second.trip()
    await become("open", first)
    await first.client.aclose()
    assert await own.get("mine") == "kept"
    await own.close(close_connection_pool=True)


def test_a_transport_rejoins_on_each_loop_and_leaves_no_connection(redis_server):
    worker = Worker(redis_server.url)

    async def use():
        worker.gate = asyncio.Event()
        worker.gate.set()
        assert await worker.call() == 200
        await eventually(lambda: redis_server.listeners() == 1)

    for _ in range(2):
        asyncio.run(use())
        asyncio.run(eventually(lambda: len(redis_server.client.client_list()) == 1))


@pytest.mark.parametrize(
    "options", [("--requirepass", "another"), ("--rename-command", "AUTH", "")]
)
async def test_a_failed_login_is_logged_without_the_password(tmp_path, caplog, options):
    with RedisServer(tmp_path, *options) as server:
        async with linked(server.url.replace("//", "//:hunter2@")) as link:
            with pytest.raises(Unavailable) as error:
                await link.run(ping)
    assert said(caplog, "Redis at") == 1
    assert "hunter2" not in caplog.text + str(error.value)


async def test_tls_checks_the_servers_name(tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    pem = authority.issue_cert("localhost").private_key_and_cert_chain_pem
    pem.write_to_path(tmp_path / "pem")
    options = ["--tls-port", port, "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", tmp_path / "pem", "--tls-key-file", tmp_path / "pem"]
    rest = f":{port}?ssl_ca_certs={tmp_path / 'ca'}"
    with RedisServer(tmp_path, *options):
        async with linked(f"rediss://localhost{rest}", timeout=5) as link:
            assert await link.run(ping)
        async with linked(f"rediss://127.0.0.1{rest}", timeout=5) as link:
            with pytest.raises(Unavailable, match="Error"):
                await link.run(ping)


async def test_a_cancelled_caller_does_not_leave_its_reply_to_the_next(redis_server):
    async with linked(redis_server.url, timeout=5) as link:
        for turns in range(25):
            doomed = asyncio.create_task(link.run(lambda client: client.echo("old")))
            for _ in range(turns):
                await asyncio.sleep(0)
            if doomed.cancel():
                with pytest.raises(asyncio.CancelledError):
                    await doomed
            assert await link.run(lambda client: client.echo("new")) == b"new"


async def test_while_redis_is_away_operations_fail_at_once_and_unsent(redis_server):
    redis_server.freeze()
    async with linked(redis_server.url, timeout=0.05) as link:
        runs = [link.run(ping) for _ in range(20)]
        errors = await asyncio.gather(*runs, return_exceptions=True)
    assert [error.sent for error in errors] == [True] * 8 + [False] * 12


async def test_an_idle_connection_that_redis_closed_is_no_outage(redis_server):
    async with linked(redis_server.url, timeout=5) as link:
        await link.run(ping)
        redis_server.client.client_kill_filter(_type="normal", skipme=True)
        await asyncio.sleep(0.02)
        assert await link.run(ping)


async def test_closing_ends_an_operation_that_hangs(redis_server):
    redis_server.freeze()
    async with linked(redis_server.url, timeout=60) as link:
        hung = asyncio.create_task(link.run(ping))
        await asyncio.sleep(0.02)
    with pytest.raises(Unavailable, match="closed"):
        await hung


async def test_a_blocked_loop_is_not_taken_for_a_silent_redis(redis_server):
    async def block(client):
        await client.ping()
        asyncio.get_running_loop().call_soon(time.sleep, 0.45)
        return await client.ping()

    async with linked(redis_server.url, timeout=0.4) as link:
        assert await link.run(block)


async def test_a_server_that_became_a_replica_is_dialled_anew(redis_server):
    with RedisServer(redis_server.client.config_get("dir")["dir"]) as primary:
        redis_server.client.replicaof("127.0.0.1", primary.port)
        async with linked(redis_server.url) as link:
            with pytest.raises(Unavailable, match="replica"):
                await link.run(lambda client: client.set("a", 1))
            clients = redis_server.client.client_list
            await eventually(lambda: len(clients("normal")) == 1)


async def test_background_work_inherits_no_deadline(redis_server):
    async def look(client):
        return time_left()

    async with linked(redis_server.url) as link:
        with deadline(5):
            assert await link.run(look) is None


async def test_complaints_are_remembered_within_bounds(redis_server, caplog):
    async with linked(redis_server.url) as link:
        for number in range(300):
            link.complain(f"garbage {number}")
            link.complain(f"garbage {number}")
        assert said(caplog, "garbage") == 300
        assert len(link._complaints) < 300
