"""After a failure, reads recover by themselves and writes never do."""

import pytest
from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    DUPLICATE,
    MODES,
    MOVED,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    refused,
    wait_for_rollback,
)

from support.wire import Bind, Describe, Execute, Flush, Parse, Q, Sync, X, dial


def fence(client, *statements):
    client.each("BEGIN", *statements)
    failed(client.sql(BAD_READ), "42703", "E")
    return client


def test_the_server_is_rolled_back_while_the_client_sees_a_failure(db, guard, connect):
    fence(connect(guard()), DEBIT)
    wait_for_rollback(db)
    assert db.sessions() == ["idle"]


def test_a_read_recovers_and_the_fence_stays(db, guard, connect):
    client = fence(connect(guard()), DEBIT)
    for _ in range(2):
        reply = client.sql("SELECT balance FROM accounts WHERE id = 1")
        assert (reply.value, reply.status) == ("500", "T")
        assert (reply.tags, reply.notices) == (["SELECT 1"], [])
    refused(client.sql(CREDIT), "transaction_failed")
    assert db.balances() == UNTOUCHED


def test_a_read_recovers_after_each_of_several_failures(guard, connect):
    client = fence(connect(guard()))
    for _ in range(3):
        failed(client.sql(BAD_READ), "42703", "E")
        assert client.sql(READ).value == "3"


def test_a_read_recovers_when_it_is_prepared_in_steps(guard):
    client = fence(dial(guard()))
    client.send(Parse(READ, "s"), Describe("S", "s"), Flush)
    assert client.read_until("T").kinds == "1tT"
    assert client.run(Bind(statement="s"), Execute(), Sync).value == "3"
    failed(client.sql(BAD_READ), "42703")
    client.run(Parse(READ), Sync, Describe(), Sync).ok()
    assert client.run(Bind(), Execute(), Sync).value == "3"


@pytest.mark.parametrize("mode", MODES)
def test_a_recovered_read_cannot_write(db, guard, connect, routines, mode):
    client = fence(connect(guard(autocommit_writes=mode)))
    assert client.sql("SELECT total()").value == "500"
    refused(client.sql("SELECT debit(1, 100)"), "transaction_failed")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.balances() == UNTOUCHED


def test_a_recovered_read_never_commits(guard, connect):
    client = fence(connect(guard()))
    client.sql("SELECT set_config('work_mem', '7MB', false)")
    client.sql("COMMIT")
    assert client.sql("SHOW work_mem").value == "4MB"


def test_no_read_recovers_once_a_scope_may_have_been_dropped(db, guard, connect, tenant):
    db.execute(f"CREATE FUNCTION enter() RETURNS void LANGUAGE sql AS 'SET LOCAL ROLE {tenant}'")
    client = connect(guard())
    for scope in (
        f"SET LOCAL ROLE {tenant}",
        f"SET ROLE {tenant}",
        f"SELECT set_config('role', '{tenant}', true)",
        f"DO $$ BEGIN SET LOCAL ROLE {tenant}; END $$",
        "SELECT enter()",
    ):
        assert client.each("BEGIN", scope, READ).value == "2"
        failed(client.sql(BAD_READ), "42703", "E")
        for _ in range(2):
            assert "ROLLBACK" in refused(client.sql(READ), "transaction_failed", "E").message
        refused(client.sql("BEGIN"), "transaction_failed", "E")
        client.each("ROLLBACK")


def test_a_failed_attempt_to_set_a_scope_stops_reads_too(guard, connect):
    client = connect(guard())
    for scope in (
        "SET LOCAL ROLE nobody_at_all",
        "SELECT set_config('role', 'nobody_at_all', true)",
        "DO $$ BEGIN PERFORM 1 / 0; END $$",
        "CALL missing()",
        "SET LOCAL ROL x",
    ):
        client.each("BEGIN")
        assert client.sql(scope).status == "E"
        assert client.sql(READ).rule == "transaction_failed", scope
        client.each("ROLLBACK")


def test_a_scope_refused_by_the_fence_stops_later_reads(guard, connect, tenant):
    client = fence(connect(guard()))
    refused(client.sql(f"SET LOCAL ROLE {tenant}"), "transaction_failed")
    refused(client.sql(READ), "transaction_failed")


def test_a_scope_skipped_after_the_failure_stops_later_reads(guard, connect, tenant):
    client = connect(guard())
    failed(client.sql("BEGIN", BAD_READ, f"SET LOCAL ROLE {tenant}"), "42703", "E")
    refused(client.sql(READ), "transaction_failed")


def test_the_failed_statement_itself_need_not_be_plain(guard, connect):
    client = connect(guard())
    for bad in "SELECT no_such_function()", "SELEC 1", DUPLICATE:
        client.each("BEGIN")
        assert client.sql(bad).status == "E"
        assert client.sql(READ).value == "3"
        client.each("ROLLBACK")


@pytest.mark.parametrize("mode", MODES)
def test_the_fence_stops_all_but_reads(db, guard, connect, mode):
    client = fence(connect(guard(autocommit_writes=mode)), insert(1))
    for sql in (
        insert(2),
        "COPY t FROM STDIN",
        "CREATE TABLE u ()",
        "GRANT SELECT ON t TO PUBLIC",
        "VACUUM t",
        "SET work_mem = '7MB'",
        "LISTEN news",
        "DISCARD ALL",
        "SAVEPOINT s",
        "RELEASE s",
        "ROLLBACK TO s",
        "PREPARE TRANSACTION 'x'",
    ):
        reply = client.sql(sql)
        if reply.status == "I":
            assert (sql[:7], reply.rule) == ("PREPARE", "nothing_committed")
        else:
            assert "ROLLBACK" in refused(reply, "transaction_failed", "E").message
    assert db.ids() == []


def test_an_empty_query_changes_nothing(guard, connect):
    client = fence(connect(guard()), DEBIT)
    for sql in "", ";", "-- ping":
        reply = client.sql(sql).ok()
        assert reply.kinds.endswith("IZ")
        assert reply.status == "E"
    assert client.run(Sync).statuses == "E"
    refused(client.sql(CREDIT), "transaction_failed")


@pytest.mark.parametrize("read_first", [False, True])
def test_rollback_lifts_the_fence(db, guard, connect, read_first):
    client = fence(connect(guard()), DEBIT)
    if read_first:
        client.each(READ)
    reply = client.sql("ROLLBACK").ok()
    assert (reply.tags, reply.status, reply.notices) == (["ROLLBACK"], "I", [])
    client.each("BEGIN", DEBIT, CREDIT, "COMMIT")
    assert db.balances() == MOVED


def test_rollback_and_the_whole_unit_fit_in_one_request(db, guard, connect):
    client = fence(connect(guard()), DEBIT)
    assert client.sql("ROLLBACK", "BEGIN", DEBIT, CREDIT, "COMMIT").ok().status == "I"
    assert db.balances() == MOVED


def test_rollback_and_chain_opens_a_real_transaction_with_the_same_modes(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    attempt(client, "BEGIN ISOLATION LEVEL SERIALIZABLE", DEBIT, BAD_READ)
    assert client.sql("ROLLBACK AND CHAIN").ok().status == "T"
    assert client.sql("SHOW transaction_isolation").value == "serializable"
    client.each(DEBIT, CREDIT)
    assert db.balances() == UNTOUCHED
    client.each("COMMIT")
    assert db.balances() == MOVED


@pytest.mark.parametrize("read_first", [False, True])
def test_begin_lifts_the_fence_after_plain_reads(db, guard, connect, read_first):
    client = fence(connect(guard()), READ)
    if read_first:
        client.each(READ)
    reply = client.sql("BEGIN ISOLATION LEVEL SERIALIZABLE").ok()
    assert (reply.tags, reply.status, reply.notices) == (["BEGIN"], "T", [])
    client.each(DEBIT, CREDIT, "COMMIT")
    assert db.balances() == MOVED


@pytest.mark.parametrize("mode", MODES)
def test_begin_does_not_restart_a_unit_that_wrote(db, guard, connect, mode):
    client = fence(connect(guard(autocommit_writes=mode)), DEBIT)
    rules = [reply.rule for reply in attempt(client, "BEGIN", CREDIT, "COMMIT")]
    assert rules == ["transaction_failed", "transaction_failed", "nothing_committed"]
    assert db.balances() == UNTOUCHED


def test_begin_does_not_restart_a_unit_whose_write_met_the_fence(db, guard, connect):
    attempt(fence(connect(guard())), DEBIT, "BEGIN", CREDIT, "COMMIT")
    assert db.balances() == UNTOUCHED


def test_commit_is_an_error_when_a_write_was_held_or_attempted(db, guard, connect):
    client = connect(guard())
    for unit in (
        [DEBIT, BAD_READ],
        [DUPLICATE],
        ["UPDATE nowhere SET a = 1"],
        ["UPDATE accounts SET"],
        [BAD_READ, DEBIT],
        [DEBIT, BAD_READ, READ],
    ):
        attempt(client, "BEGIN", *unit)
        assert client.sql("COMMIT").rule == "nothing_committed", unit
        assert client.sql(READ).status == "I"
    assert db.balances() == UNTOUCHED


def test_commit_knows_of_a_write_that_the_failure_skipped(guard, connect):
    client = connect(guard())
    failed(client.sql("BEGIN", BAD_READ, DEBIT), "42703", "E")
    refused(client.sql("COMMIT"), "nothing_committed", "I")


def test_a_silent_failed_commit_gives_the_rollback_tag(db, guard, connect):
    reply = fence(connect(guard(failed_commit="silent")), DEBIT).sql("COMMIT").ok()
    assert (reply.tags, reply.status, db.balances()) == (["ROLLBACK"], "I", UNTOUCHED)


def test_commit_after_reads_gives_the_rollback_tag(guard, connect):
    client = connect(guard())
    for reads in [], [READ]:
        reply = fence(client).each(*reads, "COMMIT")
        assert (reply.tags, reply.status, reply.notices) == (["ROLLBACK"], "I", [])


def test_commit_and_chain_of_a_failed_write_lets_nothing_after_it_autocommit(db, guard, connect):
    client = fence(connect(guard(autocommit_writes="allow", failed_commit="silent")), DEBIT)
    assert client.sql("COMMIT AND CHAIN").status == "T"
    client.each(CREDIT, "ROLLBACK")
    assert db.balances() == UNTOUCHED


def test_a_write_behind_a_failed_commit_in_its_request_does_not_run(db, guard):
    client = fence(dial(guard(autocommit_writes="allow")), DEBIT)
    refused(client.run(Q(f"COMMIT; {CREDIT}")), "nothing_committed", "I")
    refused(fence(client, DEBIT).run(X("COMMIT"), X(CREDIT), Sync), "nothing_committed", "I")
    assert db.balances() == UNTOUCHED
