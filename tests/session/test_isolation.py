"""A client keeps its isolation level, and the locking that it built on that level."""

import pytest
from session.common import CONSERVED, CREDIT, DEBIT, MOVED, READ, insert, refused, transact

from support import wait_until
from support.wire import dial

LEVELS = ["read committed", "repeatable read", "serializable"]
LEVEL = "SELECT current_setting('transaction_isolation')"
FUNDS = "SELECT sum(amount) FROM credits"
WITHDRAW = "INSERT INTO credits (amount) VALUES (-80)"
ENTRIES = {"name": "entries", "tables": ["public.credits"], "before": "SELECT true"}


def openings(level):
    return [
        [f"BEGIN ISOLATION LEVEL {level}"],
        ["START TRANSACTION", f"SET TRANSACTION ISOLATION LEVEL {level}"],
        ["BEGIN", f"SET LOCAL transaction_isolation = '{level}'"],
        [f"BEGIN ISOLATION LEVEL {level}", READ, "COMMIT AND CHAIN"],
        [f"SET default_transaction_isolation = '{level}'", "BEGIN"],
    ]


@pytest.mark.parametrize(
    "lock",
    [
        "SELECT FROM orders WHERE id = 1 FOR UPDATE",
        "SELECT pg_advisory_xact_lock(1)",
        "UPDATE orders SET total = total WHERE id = 1",
    ],
    ids=["row", "advisory", "update"],
)
def test_a_session_that_waited_for_a_lock_sees_what_its_holder_committed(db, guard, connect, lock):
    db.execute("INSERT INTO credits (amount) VALUES (100)")
    proxy = guard(check=[CONSERVED, ENTRIES], max_rows_changed=10)
    first, second = connect(proxy), connect(proxy)
    first.each("BEGIN", lock)
    second.each("BEGIN")
    second.send(second.request(lock))
    wait_until(db.blocked, "the second session to wait")
    first.each(WITHDRAW, "COMMIT")
    second.read().ok()
    if int(second.sql(FUNDS).value) >= 80:
        second.each(WITHDRAW)
    second.each("COMMIT")
    assert db.value(FUNDS) == 20


@pytest.mark.parametrize("policy", [{"max_rows_changed": 10}, {"check": [CONSERVED]}])
def test_a_snapshot_is_taken_no_sooner_than_directly(db, guard, connect, ledger, policy):
    clients = connect(db), connect(guard(duplicate_window="1m", statement_timeout="1m", **policy))
    preludes = [
        [],
        ["LOCK orders IN SHARE MODE"],
        ["SET LOCAL app.tenant = 'a'", "SHOW work_mem"],
        ["SET LOCAL pgguard.key = 'k'"],
        ["SET CONSTRAINTS ALL DEFERRED"],
        ["SAVEPOINT s"],
        ["SAVEPOINT s", "ROLLBACK TO s", "RELEASE s"],
    ]
    early = []
    for number, prelude in enumerate(preludes):
        for client in clients:
            client.each("BEGIN ISOLATION LEVEL REPEATABLE READ", *prelude)
        db.execute(insert(number))
        direct, guarded = (each.sql("SELECT max(id) FROM t", "ROLLBACK").value for each in clients)
        assert direct == str(number)
        early += [prelude] * (guarded != direct)
    assert early == []


def test_a_lone_write_that_waited_goes_on_with_the_new_row(db, guard, connect):
    proxy = guard(check=[CONSERVED], autocommit_writes="single")
    holder, waiter = connect(proxy), connect(proxy)
    raise_total = "UPDATE orders SET total = total + 1 WHERE id = 1"
    holder.each("BEGIN", raise_total)
    waiter.send(waiter.request(raise_total))
    wait_until(db.blocked, "the lone write to wait")
    holder.each("COMMIT")
    waiter.read().ok()
    assert db.value("SELECT total FROM orders WHERE id = 1") == 32


def test_a_check_leaves_every_level_as_the_client_set_it(guard, connect):
    client = connect(guard(check=[CONSERVED]))
    for level in LEVELS:
        for opening in openings(level):
            assert client.each(*opening, DEBIT, CREDIT, LEVEL).value == level, opening
            client.each("COMMIT", "RESET default_transaction_isolation")


@pytest.mark.parametrize("least", LEVELS[1:])
def test_isolation_raises_a_level_and_never_lowers_one(guard, connect, least):
    client = connect(guard(isolation=least))
    for level in LEVELS:
        for opening in openings(level):
            expected = max(level, least, key=LEVELS.index)
            assert client.each(*opening, READ, LEVEL).value == expected, opening
            client.each("COMMIT", "RESET default_transaction_isolation")


def test_isolation_covers_a_lone_write(db, guard, connect):
    client = connect(guard(isolation="serializable", autocommit_writes="single"))
    client.each(f"UPDATE orders SET region = ({LEVEL}) WHERE id = 1")
    assert db.value("SELECT region FROM orders WHERE id = 1") == "serializable"


def test_under_isolation_another_commit_neither_fakes_nor_hides_a_change(db, guard):
    client = dial(guard(check=[CONSERVED], isolation="repeatable read"))
    client.each("BEGIN", DEBIT)
    db.execute("INSERT INTO accounts VALUES (3, 100)")
    refused(client.sql("COMMIT"), "check_failed")
    client.each("BEGIN", DEBIT, CREDIT)
    db.execute("DELETE FROM accounts WHERE id = 3")
    client.each("COMMIT")
    assert db.balances() == MOVED


def test_a_commit_before_the_first_write_does_not_fail_a_check(db, guard, connect):
    client = connect(guard(check=[CONSERVED]))
    client.each("BEGIN", READ)
    db.execute("INSERT INTO accounts VALUES (3, 100)")
    assert client.sql("SELECT count(*) FROM accounts").value == "3"
    client.each(DEBIT, CREDIT, "COMMIT")
    transact(client, insert(1)).ok()
    assert db.balances() == [*MOVED, 100]
