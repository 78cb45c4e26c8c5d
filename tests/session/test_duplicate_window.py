"""The safety net for agents that know nothing of keys."""

import json
import time

from session.common import (
    CREDIT,
    DEBIT,
    DEBITED,
    MOVED,
    READ,
    UNTOUCHED,
    keyed,
    refused,
    transact,
)

from support import wait_until
from support.wire import CopyData, CopyDone, Q, Sync, X, dial

GIVE = "INSERT INTO credits (amount) VALUES ($1)"


def amounts(db):
    return db.column("SELECT amount FROM credits ORDER BY id")


def test_a_repeat_is_rolled_back_through_any_proxy(db, guard, connect, ledger):
    first, second = (connect(guard(duplicate_window="10m")) for _ in range(2))
    transact(first, DEBIT, CREDIT).ok()
    error = refused(transact(second, READ, DEBIT, CREDIT), "already_applied", "I")
    assert json.loads(error.detail)["id"] == first.show("receipt")["id"]
    assert "key" in error.message
    assert (db.balances(), second.show("receipt")["outcome"]) == (MOVED, "already_applied")


def test_other_work_is_no_repeat(db, guard, connect, ledger):
    proxy = guard(duplicate_window="10m")
    client = connect(proxy)
    client.each("BEGIN", DEBIT, "ROLLBACK")
    for unit in [DEBIT], [DEBIT, DEBIT], [DEBIT, CREDIT], [DEBIT.replace("100", "1")]:
        transact(client, *unit).ok()
    transact(connect(proxy, db.create_role("IN ROLE agent")), DEBIT).ok()
    assert db.balances() == [-1, 100]


def test_parameters_tell_writes_apart(db, guard, ledger):
    client = dial(guard(duplicate_window="10m", autocommit_writes="single"))
    rules = [client.run(X(GIVE, amount), Sync).rule for amount in (1, 2, 1)]
    assert (rules, amounts(db)) == ([None, None, "already_applied"], [1, 2])


def test_what_a_prepared_name_stands_for_tells_writes_apart(db, guard, ledger):
    client = dial(guard(duplicate_window="10m", autocommit_writes="single"))
    for amount in "12":
        client.each(f"PREPARE p AS {GIVE.replace('$1', amount)}", "EXECUTE p", "DEALLOCATE p")
    assert amounts(db) == [1, 2]


def test_copied_data_tells_writes_apart(db, guard, ledger):
    client = dial(guard(duplicate_window="10m", autocommit_writes="single"))
    copy = Q("COPY credits (amount) FROM STDIN")
    loads = [["1\n"], ["2\n"], ["1", "\n"]]
    rules = [client.run(copy, *map(CopyData, load), CopyDone).rule for load in loads]
    assert (rules, amounts(db)) == ([None, None, "already_applied"], [1, 2])


def test_a_hidden_write_is_a_repeat_and_a_read_never_is(db, guard, connect, ledger, routines):
    client = connect(guard(duplicate_window="10m"))
    for _ in range(2):
        transact(client, "SELECT total()").ok()
    transact(client, "SELECT debit(1, 100)").ok()
    refused(transact(client, "SELECT debit(1, 100)"), "already_applied")
    assert db.balances() == DEBITED


def test_writes_undone_by_rollback_to_are_not_remembered_as_done(db, guard, connect, ledger):
    client = connect(guard(duplicate_window="10m"))
    transact(client, DEBIT, "SAVEPOINT s", CREDIT, "ROLLBACK TO s").ok()
    refused(transact(client, DEBIT), "already_applied")
    transact(client, DEBIT, CREDIT).ok()
    assert db.balances() == [300, 100]


def test_a_fresh_key_overrides_the_window(db, guard, connect, ledger):
    client = connect(guard(duplicate_window="10m"))
    transact(client, DEBIT).ok()
    transact(client, keyed(DEBIT)).ok()
    assert db.balances() == [300, 0]


def test_keyed_work_repeated_without_its_key_is_a_repeat(db, guard, connect, ledger):
    client = connect(guard(duplicate_window="10m"))
    transact(client, keyed(DEBIT)).ok()
    refused(transact(client, DEBIT), "already_applied")
    assert db.balances() == DEBITED


def test_the_window_closes(db, guard, ledger):
    client = dial(guard(duplicate_window="100ms"))
    transact(client, DEBIT).ok()
    time.sleep(0.2)
    transact(client, DEBIT).ok()
    assert db.balances() == [300, 0]


def test_twins_that_commit_at_once_leave_one_effect(db, guard, connect, ledger):
    proxy = guard(duplicate_window="10m")
    for amount, level in enumerate(["READ COMMITTED", "REPEATABLE READ"]):
        twins = connect(proxy), connect(proxy)
        for twin in twins:
            twin.each(f"BEGIN ISOLATION LEVEL {level}", GIVE.replace("$1", str(amount)))
        for twin in twins:
            twin.send(twin.request("COMMIT"))
        replies = [twin.read() for twin in twins]
        assert {(reply.rule, reply.status) for reply in replies} == {
            (None, "I"),
            ("already_applied", "I"),
        }, replies
    wait_until(lambda: set(db.sessions()) == {"idle"})
    assert amounts(db) == [0, 1]


def test_a_window_without_a_ledger_fails_closed(db, guard, connect):
    refused(transact(connect(guard(duplicate_window="10m")), DEBIT), "ledger_missing")
    assert db.balances() == UNTOUCHED
