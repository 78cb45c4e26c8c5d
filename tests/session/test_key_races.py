"""Two attempts at the same work, at once or across a broken link."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from session.common import (
    CREDIT,
    DEBIT,
    DEBITED,
    MOVED,
    SLEEP,
    UNTOUCHED,
    insert,
    keyed,
    refused,
    transact,
    wait_for_sleep,
)

from support import wait_until
from support.link import TO_CLIENT, Link
from support.wire import Q, dial

pytestmark = pytest.mark.usefixtures("ledger")
LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


def race(db, proxy, connect, level):
    """A client that holds the key, and one whose write waits for it."""
    winner, loser = connect(proxy), connect(proxy)
    begin = keyed(f"BEGIN ISOLATION LEVEL {level}")
    winner.each(begin, DEBIT)
    loser.each(begin, "SELECT 1")
    loser.send(loser.request(DEBIT))
    wait_until(db.blocked, "the second transaction to wait")
    return winner, loser


@pytest.mark.parametrize("level", LEVELS)
def test_the_loser_waits_and_gets_the_winners_receipt(db, guard, connect, level):
    winner, loser = race(db, guard(), connect, level)
    winner.each("COMMIT")
    error = refused(loser.read(), "already_applied")
    assert json.loads(error.detail)["id"] == winner.show("receipt")["id"]
    loser.sql("COMMIT")
    assert db.balances() == DEBITED


@pytest.mark.parametrize("level", LEVELS[:2])
def test_the_waiter_takes_over_when_the_holder_rolls_back(db, guard, connect, level):
    holder, waiter = race(db, guard(), connect, level)
    holder.each("ROLLBACK")
    assert waiter.read().ok().tags == ["UPDATE 1"]
    waiter.each("COMMIT")
    assert db.balances() == DEBITED


def test_a_wait_for_a_key_can_be_cancelled(db, guard, connect):
    holder, waiter = race(db, guard(), connect, LEVELS[0])
    waiter.cancel()
    reply = waiter.read()
    assert (reply.sqlstate, reply.status) == ("57014", "E")
    waiter.sql("COMMIT")
    holder.each("COMMIT")
    assert db.balances() == DEBITED


def test_a_rival_that_commits_while_the_claim_is_erased_wins(db, guard, connect):
    proxy = guard()
    slow, rival = connect(proxy), connect(proxy)
    slow.each(keyed("BEGIN"), "SAVEPOINT s", DEBIT, "ROLLBACK TO s")
    rival.sql(keyed(DEBIT)).ok()
    refused(slow.sql(DEBIT, "COMMIT"), "already_applied")
    assert db.balances() == DEBITED


def test_sixteen_clients_through_two_proxies_leave_one_effect(db, guard):
    proxies = guard(), guard()
    clients = [dial(proxies[n % 2], extended=n % 4 < 2) for n in range(16)]

    def transfer(client, key):
        return transact(client, keyed(DEBIT, key), CREDIT).message.partition(":")[0]

    with ThreadPoolExecutor(16) as pool:
        for key in "abc":
            results = sorted(pool.map(transfer, clients, key * 16))
            assert results == ["", *["pgguard[already_applied]"] * 15]
    assert db.balances() == [200, 300]


def test_a_keyed_write_whose_reply_is_lost_is_applied_once(db, guard, connect):
    proxy = guard()
    with Link(proxy.port) as link:
        client = connect(proxy, port=link.port)
        link.cut_at(b"Z\0\0\0\5I", TO_CLIENT)
        assert client.sql(keyed(insert(1))).closed
    refused(connect(proxy).sql(keyed(insert(1))), "already_applied", "I")
    assert db.ids() == [1]


def test_a_server_lost_after_the_commit_leaves_the_outcome_unknown(db, guard):
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}", autocommit_writes="single")
        client = dial(proxy)
        client.each(keyed("BEGIN", "order-7"), DEBIT, CREDIT)
        link.cut_at(b"COMMIT\0", TO_CLIENT)
        assert "order-7" in refused(client.sql("COMMIT"), "outcome_unknown").message
        assert dial(proxy).show("receipt")["outcome"] == "unknown"
        assert dial(proxy).sql("SELECT status FROM pgguard.outcome('order-7')").value == "committed"
        assert db.balances() == MOVED

        for extended in False, True:
            link.cut_at(b"INSERT 0 1", TO_CLIENT)
            reply = dial(proxy, extended=extended).sql(insert(int(extended)))
            committed = int(extended) in db.ids()
            assert reply.rule == "outcome_unknown" or not committed


def test_a_server_lost_before_any_commit_means_nothing_was_kept(db, guard):
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}")
        client = dial(proxy)
        client.each(keyed("BEGIN"), DEBIT)
        link.cut()
        refused(client.read_to_end(), "upstream_lost")
        assert dial(proxy).show("receipt")["outcome"] == "rolled_back"
    assert db.balances() == UNTOUCHED


def test_a_query_with_a_commit_ahead_is_not_called_rolled_back_when_the_link_breaks(db, guard):
    with Link(db.port) as link:
        client = dial(guard(upstream=f"postgresql://127.0.0.1:{link.port}"))
        client.send(Q(f"BEGIN; {DEBIT}; {SLEEP.replace('100', '0.5')}; {CREDIT}; COMMIT"))
        wait_for_sleep(db)
        link.cut()
        reply = client.read_to_end()
    wait_until(lambda: not db.sessions(), "the backend to end")
    assert reply.rule == "outcome_unknown" or db.balances() == UNTOUCHED
