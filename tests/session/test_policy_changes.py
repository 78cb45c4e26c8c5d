"""A reloaded policy reaches every session, also one that is never idle."""

import pytest
from session.common import (
    BAD_READ,
    CONSERVED,
    CREDIT,
    DEBIT,
    DUPLICATE,
    READ,
    SLEEP,
    UNTOUCHED,
    attempt,
    insert,
    refused,
    wait_for_sleep,
)

from support import wait_until
from support.wire import Bind, Execute, Parse, Sync, dial

DENIAL = {"deny_tables": ["*.orders"]}
# What a session has done before the reload, and the request with which it goes on.
RENEWALS = [
    (["BEGIN", READ], ["COMMIT AND CHAIN"]),
    (["BEGIN", READ], ["ROLLBACK AND CHAIN"]),
    (["BEGIN", READ], ["COMMIT", "BEGIN"]),
    (["BEGIN", DEBIT], ["ABORT", "START TRANSACTION", "SELECT 1"]),
    (["BEGIN", BAD_READ], ["BEGIN"]),
    (["BEGIN", BAD_READ], ["COMMIT AND CHAIN"]),
    (["BEGIN", DUPLICATE], ["ROLLBACK AND CHAIN"]),
    (["BEGIN", DUPLICATE], ["ROLLBACK", "BEGIN"]),
]


def test_a_read_behind_the_fence_takes_the_new_policy(guard, connect):
    proxy = guard()
    fresh, reading = connect(proxy), connect(proxy)
    attempt(fresh, "BEGIN", "SELECT 1/0")
    assert attempt(reading, "BEGIN", "SELECT 1/0", READ)[-1].value == "3"
    proxy.reload(**DENIAL)
    for client in fresh, reading:
        refused(client.sql(READ), "not_allowed", "E")
    proxy.reload(max_rows_returned=1)
    assert fresh.sql(READ).value == "3"
    refused(fresh.sql("TABLE orders"), "too_many_rows", "E")


def test_a_read_behind_the_fence_takes_a_new_timeout(guard):
    proxy = guard()
    client = dial(proxy, timeout=10)
    attempt(client, "BEGIN", "SELECT 1/0")
    proxy.reload(statement_timeout="200ms")
    refused(client.sql("SELECT pg_sleep(20)"), "timeout")


@pytest.mark.parametrize(
    ("policy", "work", "rule"),
    [
        (DENIAL, [READ], "not_allowed"),
        ({"check": [CONSERVED]}, [DEBIT, "COMMIT"], "check_failed"),
        ({"max_rows_changed": 1}, [DEBIT, CREDIT, "COMMIT"], "too_many_rows"),
        ({"allow": ["read"]}, ["SELECT debit(1, 100)", "COMMIT"], "not_allowed"),
    ],
    ids=["table", "check", "cap", "read-only"],
)
def test_each_new_transaction_takes_the_new_policy(
    db, guard, connect, routines, policy, work, rule
):
    proxy = guard()
    clients = [connect(proxy) for _ in RENEWALS]
    for client, (before, _) in zip(clients, RENEWALS, strict=True):
        attempt(client, *before)
    proxy.reload(**policy)
    for client, (_, renewal) in zip(clients, RENEWALS, strict=True):
        client.sql(*renewal).ok()
    for client, case in zip(clients, RENEWALS, strict=True):
        assert (client.sql(*work).rule, db.balances()) == (rule, UNTOUCHED), case
        client.each("ROLLBACK")


def test_a_transaction_begun_late_in_a_request_takes_the_new_policy(db, guard, connect):
    proxy = guard()
    clients = [connect(proxy), connect(proxy)]
    for client in clients:
        client.each("BEGIN", READ)
    proxy.reload(**DENIAL)
    for client, renewal in zip(clients, [["COMMIT AND CHAIN"], ["COMMIT", "BEGIN"]], strict=True):
        reply = client.sql(*renewal, "DELETE FROM orders", "COMMIT")
        assert (reply.rule, db.value(READ)) == ("not_allowed", 3), renewal


def test_a_statement_prepared_under_the_old_policy_is_judged_by_the_new(guard):
    proxy = guard()
    client = dial(proxy)
    client.run(Parse(READ, "kept"), Sync).ok()
    client.each("BEGIN")
    proxy.reload(**DENIAL)
    client.each("COMMIT AND CHAIN")
    refused(client.run(Bind(statement="kept"), Execute(), Sync), "not_allowed")


def test_an_open_transaction_keeps_the_guards_that_it_began_with(db, guard, connect):
    proxy = guard(check=[CONSERVED])
    client = connect(proxy)
    client.each("BEGIN", "SAVEPOINT s")
    proxy.reload()
    attempt(client, BAD_READ, "ROLLBACK TO s", DEBIT)
    refused(client.sql("COMMIT"), "check_failed", "I")
    assert db.balances() == UNTOUCHED


def test_a_login_with_no_profile_is_rolled_back_and_closed_at_once(db, guard, connect):
    proxy = guard()
    clients = []
    for history in (
        [],
        ["BEGIN", insert(1)],
        ["BEGIN", "SELECT 1/0", READ],
        ["BEGIN", insert(2), "SAVEPOINT s", BAD_READ],
        ["BEGIN", READ, "COMMIT AND CHAIN", insert(3)],
        ["BEGIN", insert(4)],
    ):
        clients.append(connect(proxy, timeout=10))
        attempt(clients[-1], *history)
    clients[-1].send(clients[-1].request(SLEEP))
    wait_for_sleep(db)
    proxy.reload(users=["another"])
    for client in clients:
        error = client.read_to_end().errors[-1]
        assert (error.severity, error.sqlstate) == ("FATAL", "28000")
    wait_until(lambda: not db.sessions(), "the backends to end")
    assert db.ids() == []


def test_a_login_dropped_during_its_commit_is_told_nothing_false(db, guard):
    db.execute("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(1)
    """)
    proxy = guard()
    client = dial(proxy, timeout=10)
    client.each("BEGIN", insert(1))
    client.send(client.request("COMMIT"))
    wait_until(db.blocked, "the commit to stall")
    proxy.reload(users=["another"])
    db.execute("SELECT pg_advisory_unlock(1)")
    reply = client.read_to_end()
    wait_until(lambda: not db.sessions(), "the backend to end")
    if reply.errors[0].rule != "outcome_unknown":
        assert db.ids() == [1] * (reply.tags == ["COMMIT"]), reply


def test_a_fenced_session_stays_fenced_when_its_profile_only_observes(db, guard, connect):
    proxy = guard()
    client = connect(proxy)
    attempt(client, "BEGIN", DEBIT, DUPLICATE)
    proxy.reload(mode="observe")
    attempt(client, READ)
    refused(client.sql(CREDIT), "transaction_failed", "E")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    client.each(insert(1))
    assert (db.balances(), db.ids()) == (UNTOUCHED, [1])
