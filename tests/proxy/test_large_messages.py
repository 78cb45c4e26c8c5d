"""Large messages share bounded room, and those that wait for it come to no harm."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from session.common import refused

from support import wait_until
from support.clocked import clocked
from support.wire import Parse, Q, Sync, dial

MB = 1_000_000
LOCK = "UPDATE accounts SET balance = balance + 1 WHERE id = 1"


def large(sql, size=13 * MB):
    """Quick for the proxy and the server to read, for all its size."""
    return f"{sql} /* {'x' * size} */"


def memory(proxy, field):
    status = Path(f"/proc/{proxy.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(20)
    yield pool
    pool.shutdown(wait=False)


def test_a_crowd_stays_within_the_bound_and_leaves_nothing_behind(db, guard, threads):
    proxy = guard(private=True)
    clients = [dial(proxy) for _ in range(12)]
    before = memory(proxy, "VmRSS")

    def send(number):
        sql = large(f"INSERT INTO t VALUES ({number})")
        if number % 2:
            return clients[number].run(Q(f"BEGIN; {sql}; COMMIT")).ok()
        clients[number].run(Parse(sql, "kept"), Sync).ok()
        return clients[number].run(Q("BEGIN; EXECUTE kept; COMMIT")).ok()

    list(threads.map(send, range(12)))
    assert db.ids() == list(range(12))
    assert memory(proxy, "VmHWM") - before < 200 * MB
    wait_until(lambda: memory(proxy, "VmRSS") - before < 12 * MB, "the memory to go back")


def fill_the_room(db, proxy, threads):
    """Gives a session with a row lock, and scripts that keep their room while they wait for it."""
    blocker = dial(proxy)
    blocker.each("BEGIN", LOCK)
    script = Q(f"BEGIN; {LOCK}; {large('SELECT 1')}; COMMIT")
    blocked = [threads.submit(dial(proxy).run, script) for _ in range(4)]
    wait_until(lambda: db.blocked() == 3, "the room to fill")
    return blocker, blocked


def test_holders_that_wait_for_a_lock_do_not_keep_out_its_owner(db, guard, threads):
    proxy = guard(max_rows_changed=10)
    blocker, blocked = fill_the_room(db, proxy, threads)
    assert dial(proxy).sql("SELECT 1").value == "1"
    blocker.each(large("INSERT INTO t VALUES (1)"), "COMMIT")
    for each in blocked:
        each.result().ok()
    assert (db.ids(), db.balances()[0]) == ([1], 505)


def test_a_statement_that_the_server_has_needs_no_room(db, guard, threads):
    proxy = guard(max_rows_changed=10)
    blocker = dial(proxy)
    blocker.each("BEGIN", LOCK)
    sent = [threads.submit(dial(proxy).each, "BEGIN", large(LOCK), "COMMIT") for _ in range(6)]
    wait_until(lambda: db.blocked() == 6, "every statement to reach the server")
    blocker.each("COMMIT")
    for each in sent:
        each.result()
    assert db.balances()[0] == 507


def test_a_waiter_is_not_idle_and_its_cancel_is_not_lost(db, guard, threads):
    proxy = guard(max_rows_changed=10)
    blocker, blocked = fill_the_room(db, proxy, threads)
    proxy.reload(max_rows_changed=10, idle_in_transaction_timeout="1s")
    patient, hasty = dial(proxy), dial(proxy)
    replies = []
    for number, client in enumerate((patient, hasty)):
        message = Q(large(f"INSERT INTO t VALUES ({number}); COMMIT", MB))
        client.each("BEGIN")
        replies.append(threads.submit(client.run, message))
    idle = dial(proxy)
    idle.each("BEGIN")
    assert idle.read_to_end().rule == "timeout"
    hasty.cancel()
    assert not any(each.done() for each in replies)
    blocker.each("COMMIT")
    replies[0].result().ok()
    assert replies[1].result().sqlstate == "57014"
    for each in blocked:
        each.result().ok()
    assert db.ids() == [0]


def test_silent_senders_lose_their_room_to_a_waiter(db, guard, threads):
    proxy = guard()
    silent = [dial(proxy) for _ in range(4)]
    message = Q(large("SELECT 1"))
    for client in silent:
        threads.submit(client.send, message[:400_000]).result()
    assert dial(proxy).run(message).value == "1"
    assert "too slowly" in silent[0].read_to_end().error.message


@pytest.mark.parametrize("form", [Q, lambda sql: Parse(sql) + Sync], ids=["query", "parse"])
def test_a_message_that_gets_no_room_is_refused_and_the_session_goes_on(db, form):
    client = clocked(db)
    client.each("BEGIN", "INSERT INTO t VALUES (1)")
    message = form(large("INSERT INTO t VALUES (2)", MB))
    client.send(message[:400_000])
    assert client.session.wants_room() > MB
    client.session.room_given(False, client.now)
    client.send(message[400_000:])
    assert "waited too long" in refused(client.read(), "too_large").message
    client.each("ROLLBACK", "BEGIN", "INSERT INTO t VALUES (3)", "COMMIT")
    assert db.ids() == [3]
