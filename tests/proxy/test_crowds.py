"""Many connections at once: the session limit, and logins that never finish."""

import asyncio
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from proxy.common import fall_asleep, knock, rejections, turned_away

from pgguard.proxy import login_queue
from pgguard.proxy.login_queue import LoginQueue
from support import wait_until, wire
from support.wire import dial

CROWD = 1000


@pytest.fixture
def descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * CROWD), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_max_sessions_refuses_one_more_until_one_leaves(db, guard):
    proxy = guard(flags=["--max-sessions", "2"])
    first = dial(proxy)
    knock(proxy)  # a connection that has not logged in takes no place
    second = dial(proxy)
    error = turned_away(proxy.dsn)
    assert (error.sqlstate, "--max-sessions" in error.message) == ("53300", True)
    assert rejections(proxy, "too_many_sessions") == 1

    fall_asleep(first, db)
    first.cancel()
    assert first.read().sqlstate == "57014"

    second.close()
    wait_until(lambda: proxy.metric("pgguard_sessions_active") == 1, "a place")

    def try_to_log_in(_):
        try:
            return dial(proxy).sql("SELECT 1").value
        except wire.LoginError as error:
            return error.reply.sqlstate

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(try_to_log_in, range(8))) == ["1"] + ["53300"] * 7


def test_a_thousand_silent_connections_and_a_thousand_stalled_keep_nobody_out(
    db, guard, descriptors
):
    proxy = guard(flags=["--login-timeout", "100"])
    earlier = dial(proxy)
    startup = wire.Startup(user="agent", database=db.name)
    for _ in range(CROWD):
        knock(proxy)
    assert dial(proxy).sql("SELECT 1").value == "1"

    stalled = [knock(proxy) for _ in range(CROWD)]
    for client in stalled:
        client.send(startup)
    assert earlier.sql("SELECT 1").value == "1"
    wait_until(
        lambda: sum(not each.is_silent(0) for each in stalled) >= login_queue.MAX_SERVER_LOGINS
    )
    db.connect().execute("SELECT 1")  # the server still has room
    assert proxy.connect().execute("SELECT 1").fetchone() == (1,)
    assert sum(each.is_silent(0) for each in stalled) > CROWD / 2
    proxy.kill()  # or the whole crowd would be let through to the server as it leaves


def test_a_burst_of_real_clients_all_log_in(db, guard):
    proxy = guard()
    with ThreadPoolExecutor(80) as threads:
        connections = list(threads.map(lambda _: proxy.connect(), range(80)))
    assert len(db.sessions()) == len(connections)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
def test_running_out_of_descriptors_harms_no_session_and_passes(db, guard):
    proxy = guard(private=True)
    earlier = dial(proxy)
    limit = len(list(Path(f"/proc/{proxy.pid}/fd").iterdir())) + 10
    resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE, (limit, limit))
    crowd = [knock(proxy) for _ in range(20)]
    wait_until(lambda: proxy.events("accept_failed"), "the descriptors to run out")
    assert earlier.sql("SELECT 1").value == "1"
    for client in crowd:
        client.close()
    assert dial(proxy).sql("SELECT 1").value == "1"


async def test_the_oldest_login_makes_way_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(login_queue, "MAX_LOGINS", 2)
    queue, finish = LoginQueue(), asyncio.Event()

    async def log_in():
        async with queue.login(60):
            await finish.wait()

    oldest, *others = (asyncio.create_task(log_in()) for _ in range(3))
    with pytest.raises(TimeoutError):
        await oldest
    finish.set()
    await asyncio.gather(*others)


async def test_a_slow_server_is_not_held_against_the_client(monkeypatch):
    monkeypatch.setattr(login_queue, "MAX_SERVER_LOGINS", 1)
    queue = LoginQueue()
    async with queue.login(60) as slow, queue.login(60) as waiting:
        await queue.await_turn(slow)
        turn = asyncio.create_task(queue.await_turn(waiting))
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(
            loop, "time", lambda real=loop.time: real() + 2 * login_queue.STALL_SECONDS
        )
        slow.await_client()
        await asyncio.sleep(0.3)  # a sweep passes
        slow.heard_client()
        assert not turn.done()
        turn.cancel()
