"""Who rolls a failed transaction back, and when."""

import pytest
from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    DUPLICATE,
    MOVED,
    ORPHAN,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    refused,
    wait_for_rollback,
)

from support.clocked import clocked
from support.wire import Flush, Q, Sync, X, dial

ABORTED = ["idle in transaction (aborted)"]


def test_a_client_with_a_savepoint_recovers_by_itself(db, guard, connect):
    client = connect(guard(savepoint_grace="1h"))
    client.each("BEGIN", insert(1), "SAVEPOINT a")
    failed(client.sql(insert(1)), "23505", "E")
    failed(client.sql(READ), "25P02", "E")
    assert db.sessions() == ABORTED
    assert client.each("ROLLBACK TO a", insert(2), "COMMIT").tags == ["COMMIT"]
    assert db.ids() == [1, 2]


def test_savepoints_nest_and_share_names(db, guard, connect):
    client = connect(guard(savepoint_grace="1h"))
    client.each("BEGIN", insert(1), "SAVEPOINT a", insert(2), 'SAVEPOINT "a"', "SAVEPOINT b")
    attempt(client, "RELEASE A", BAD_READ, "ROLLBACK TO b")
    client.each("ROLLBACK TO a", insert(3), "COMMIT")
    assert db.ids() == [1, 3]


def test_a_released_savepoint_no_longer_holds_recovery_back(db, guard, connect):
    client = connect(guard(savepoint_grace="1h"))
    attempt(client, "BEGIN", "SAVEPOINT a", "SAVEPOINT b", "RELEASE a", BAD_READ)
    wait_for_rollback(db)


def test_a_client_that_does_not_use_its_savepoint_is_rolled_back_and_fenced(db, guard, connect):
    client = connect(guard(savepoint_grace="50ms", autocommit_writes="allow"))
    attempt(client, "BEGIN", DEBIT, "SAVEPOINT a", BAD_READ)
    wait_for_rollback(db)
    assert client.is_silent(0)
    refused(client.sql("ROLLBACK TO a"), "transaction_failed", "E")
    refused(client.sql(CREDIT), "transaction_failed", "E")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.balances() == UNTOUCHED


def test_further_failures_do_not_extend_the_grace(db):
    client = clocked(db, savepoint_grace="10s")
    attempt(client, "BEGIN", DEBIT, "SAVEPOINT a", BAD_READ)
    for _ in range(10):
        assert client.sql(CREDIT).rule is None
        client.advance(1)
    assert client.sql(CREDIT).rule == "transaction_failed"
    assert db.sessions() == ["idle"]


def test_the_grace_does_not_end_a_transaction_that_has_recovered(db):
    client = clocked(db, savepoint_grace="300ms")
    client.run(*map(Q, ["BEGIN", DEBIT, "SAVEPOINT a", BAD_READ, "ROLLBACK TO a"]))
    assert client.advance(3600).messages == []
    client.each(CREDIT, "COMMIT")
    assert db.balances() == MOVED


def test_commit_before_the_rollback_is_answered_as_after_it(db, guard, connect):
    client = connect(guard(savepoint_grace="1h"))
    attempt(client, "BEGIN", DEBIT, "SAVEPOINT a", BAD_READ)
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    attempt(client, "BEGIN", "SAVEPOINT a", BAD_READ)
    assert client.sql("COMMIT").ok().tags == ["ROLLBACK"]
    assert (db.balances(), db.sessions()) == (UNTOUCHED, ["idle"])


def test_a_failed_request_that_held_its_own_commit_is_over(db, guard, connect):
    client = connect(guard())
    failed(client.sql("BEGIN", DEBIT, DUPLICATE, CREDIT, "COMMIT"), "23505", "I")
    client.each("BEGIN", DEBIT)
    failed(client.sql("SAVEPOINT a", DUPLICATE, "COMMIT"), "23505", "I")
    failed(client.sql("BEGIN", "SET LOCAL work_mem = '7MB'", BAD_READ, "COMMIT"), "42703", "I")
    assert (db.balances(), db.sessions()) == (UNTOUCHED, ["idle"])
    client.sql("BEGIN", DEBIT, CREDIT, "COMMIT").ok()
    assert db.balances() == MOVED


def test_a_commit_followed_by_another_begin_does_not_close_the_request(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    for tail in ["COMMIT", "BEGIN", DEBIT], ["COMMIT AND CHAIN", DEBIT]:
        failed(client.sql("BEGIN", DUPLICATE, *tail), "23505", "E")
        refused(client.sql(CREDIT), "transaction_failed")
        client.each("ROLLBACK")
    assert db.balances() == UNTOUCHED


def test_an_earlier_savepoint_outlives_a_failed_request_with_a_commit(db, guard, connect):
    client = connect(guard(savepoint_grace="1h"))
    client.each("BEGIN", DEBIT, "SAVEPOINT a")
    failed(client.sql(DUPLICATE, "COMMIT"), "23505", "E")
    client.each("ROLLBACK TO a", CREDIT, "COMMIT")
    assert db.balances() == MOVED


def test_a_lasting_setting_keeps_the_fence_despite_the_commit(guard, connect, tenant):
    client = connect(guard())
    failed(client.sql("BEGIN", f"SET ROLE {tenant}", BAD_READ, "COMMIT"), "42703", "E")
    refused(client.sql(READ), "transaction_failed")


def test_a_commit_that_fails_ends_the_transaction(db, guard, connect, deferred):
    client = connect(guard())
    client.each("BEGIN", DEBIT, ORPHAN)
    failed(client.sql("COMMIT"), "23503", "I")
    assert (client.sql(READ).status, db.balances()) == ("I", UNTOUCHED)


def test_the_rollback_waits_for_the_sync(db, guard):
    client = dial(guard(autocommit_writes="allow"))
    client.send(X("BEGIN"), X(DEBIT), X(BAD_READ), Flush)
    failed(client.read_until("E"), "42703")
    client.send(X("ROLLBACK"), X(CREDIT), Flush)
    assert client.is_silent()
    assert client.run(Sync).kinds == "Z"
    client.sql("COMMIT")
    assert db.balances() == UNTOUCHED


def test_recovery_off_leaves_the_failure_to_the_client(db, guard, connect):
    client = connect(guard(recovery="off"))
    attempt(client, "BEGIN", DEBIT, BAD_READ)
    failed(client.sql(READ), "25P02", "E")
    assert db.sessions() == ABORTED
    assert client.sql("ROLLBACK").ok().status == "I"
    failed(client.sql("BEGIN", DUPLICATE, "COMMIT"), "23505", "E")
    assert db.balances() == UNTOUCHED


def test_savepoint_recovery_keeps_writes_locks_and_settings(db, guard, connect):
    client = connect(guard(recovery="savepoint"))
    client.each("BEGIN", DEBIT, "SET LOCAL work_mem = '7MB'", "LOCK t")
    for bad in BAD_READ, "SELECT 1 / (id - 2) FROM orders":
        reply = client.sql(bad)
        assert (reply.rule, len(reply.errors), reply.status) == (None, 1, "T")
        assert "nothing in this transaction was kept" not in reply.message
    assert db.value("SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass") == 1
    assert client.sql("SHOW work_mem").value == "7MB"
    client.each(CREDIT, "COMMIT")
    assert db.balances() == MOVED
    assert [write["rows"] for write in client.show("receipt")["writes"]] == [1, 1]


@pytest.mark.parametrize(
    "request_",
    [[DUPLICATE], ["SELECT no_such_function()"], [DEBIT, BAD_READ, CREDIT], [BAD_READ, CREDIT]],
    ids=["write", "not plain", "between writes", "before a write"],
)
def test_savepoint_recovery_spares_no_other_failure(db, guard, connect, request_):
    client = connect(guard(recovery="savepoint"))
    client.each("BEGIN", DEBIT)
    assert client.sql(*request_).status == "E"
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.balances() == UNTOUCHED


def test_savepoint_recovery_does_not_spare_a_batch_that_goes_on_after_a_flush(db, guard):
    client = dial(guard(recovery="savepoint"))
    client.each("BEGIN", DEBIT)
    client.send(X(BAD_READ), Flush)
    failed(client.read_until("E"), "42703")
    assert client.run(X(CREDIT), Sync).status == "E"
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.balances() == UNTOUCHED


def test_savepoint_recovery_leaves_the_clients_savepoints_alone(db, guard, connect):
    client = connect(guard(recovery="savepoint"))
    attempt(client, "BEGIN", insert(1), READ, "SAVEPOINT a", insert(2), READ, BAD_READ)
    client.each("ROLLBACK TO a", READ, insert(3), "RELEASE a", READ, "COMMIT")
    assert db.ids() == [1, 3]


def test_savepoint_recovery_does_not_pile_up_savepoints(db, guard, connect):
    client = connect(guard(recovery="savepoint"))
    client.each("BEGIN")
    attempt(client, *[READ, BAD_READ] * 20)
    client.each(insert(1))
    # A write takes a transaction id for each savepoint that encloses it.
    held = "SELECT count(*) FROM pg_locks WHERE pid = %s AND locktype = 'transactionid'"
    assert db.value(held, [client.pid]) <= 2


def test_savepoint_recovery_leaves_room_to_set_the_isolation_level(guard, connect):
    client = connect(guard(recovery="savepoint"))
    client.each("BEGIN", "SHOW work_mem", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
    assert client.sql("SHOW transaction_isolation").value == "serializable"


def test_a_commit_that_the_server_would_skip_does_not_end_a_failed_transaction(db, guard, connect):
    client = connect(guard())
    client.each("BEGIN", DEBIT, "SAVEPOINT s")
    failed(client.sql(BAD_READ), "42703", "E")
    failed(client.sql(CREDIT, "COMMIT"), "25P02", "E")
    client.each("ROLLBACK TO s", CREDIT, "COMMIT")
    assert db.balances() == MOVED
