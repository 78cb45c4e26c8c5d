"""Writes outside BEGIN, under each value of autocommit_writes."""

import pytest
from session.common import (
    CREDIT,
    DEBIT,
    DEBITED,
    DUPLICATE,
    MODES,
    MOVED,
    READ,
    UNTOUCHED,
    failed,
    insert,
    keyed,
    refused,
)

from support.wire import Flush, Q, Sync, X, dial

HIDDEN_DEBIT = "SELECT debit(1, 100)"


def test_refuse_stops_a_lone_write(db, guard, connect):
    refused(connect(guard()).sql(insert(1)), "write_outside_transaction", "I")
    assert db.ids() == []


def test_refuse_stops_two_writes_in_a_query(db, guard):
    refused(dial(guard()).sql(insert(1), insert(2)), "multi_statement_write", "I")
    assert db.ids() == []


def test_refuse_stops_the_first_execute_before_it_sees_another(db, guard):
    client = dial(guard())
    client.send(X(insert(1)), Flush)
    refused(client.read_until("E"), "write_outside_transaction")
    assert client.run(X(insert(2)), Sync).kinds == "Z"
    assert db.ids() == []


def test_a_write_behind_the_commit_of_its_request_is_outside(db, guard, connect):
    reply = connect(guard()).sql("BEGIN", READ, "COMMIT", insert(1))
    refused(reply, "write_outside_transaction", "I")
    assert db.ids() == []


def test_single_runs_a_lone_write_among_reads(db, guard, connect):
    client = connect(guard(autocommit_writes="single"))
    assert client.sql(insert(1)).ok().statuses == "I"
    assert client.sql(READ, insert(2), READ).tags == ["SELECT 1", "INSERT 0 1", "SELECT 1"]
    assert db.ids() == [1, 2]


def test_single_keeps_neither_of_two_writes(db, guard, connect):
    reply = connect(guard(autocommit_writes="single")).sql(insert(1), insert(2))
    refused(reply, "multi_statement_write", "I")
    assert db.ids() == []


def test_single_keeps_no_write_whose_request_fails_later(db, guard, connect):
    failed(connect(guard(autocommit_writes="single")).sql(insert(1), "SELECT 1/0"), "22012", "I")
    assert db.ids() == []


def test_single_lets_no_routine_commit_inside_itself(db, guard, connect, routines):
    client = connect(guard(autocommit_writes="single"))
    for sql in "CALL commit_then_fail()", f"DO $$ BEGIN {insert(1)}; COMMIT; END $$":
        failed(client.sql(sql), "2D000", "I")
        assert (db.ids(), client.show("receipt")["outcome"]) == ([], "rolled_back")
    assert client.sql("CALL transfer(100)").ok().tags == ["CALL"]
    assert db.balances() == MOVED


def test_allow_runs_any_number_of_writes(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    client.sql(insert(1)).ok()
    client.sql(insert(2), insert(3)).ok()
    failed(client.sql(insert(4), DUPLICATE), "23505", "I")
    assert db.ids() == [1, 2, 3]


def test_an_unwrapped_routine_that_fails_has_an_unknown_outcome(db, guard, connect, routines):
    client = connect(guard(autocommit_writes="allow"))
    error = failed(client.sql("CALL commit_then_fail()"), "22012", "I")
    assert db.ids() == [1]
    assert "next=inspect" in error.message
    assert "nothing in this transaction was kept" not in error.message
    assert client.show("receipt")["outcome"] == "unknown"


def test_a_write_with_its_own_key_is_a_whole_unit(db, guard, connect, ledger):
    reply = connect(guard()).sql(keyed(insert(1))).ok()
    assert (reply.tags, reply.statuses, db.ids()) == (["INSERT 0 1"], "I", [1])


def test_a_key_on_the_first_of_two_writes_keeps_neither(db, guard, connect, ledger):
    reply = connect(guard()).sql(keyed(DEBIT), CREDIT)
    assert reply.rule in ("multi_statement_write", "write_outside_transaction")
    assert (reply.status, db.balances()) == ("I", UNTOUCHED)


def test_a_listed_routine_is_a_whole_unit(db, guard, connect, routines):
    client = connect(guard(routines=["transfer", "debit", "commit_then_fail"]))
    assert client.sql("CALL transfer(100)").ok().statuses == "I"
    assert client.sql(HIDDEN_DEBIT).value == "300"
    failed(client.sql("CALL commit_then_fail()"), "2D000", "I")
    assert (db.balances(), db.ids()) == ([300, 100], [])


def test_a_listed_routine_excuses_nothing_around_it(db, guard, connect, routines):
    client = connect(guard(routines=["debit"]))
    for request in (
        ["INSERT INTO t SELECT debit(1, 100)"],
        ["SELECT debit(1, 100), nextval('credits_id_seq')"],
        [HIDDEN_DEBIT, CREDIT],
        [HIDDEN_DEBIT, HIDDEN_DEBIT],
    ):
        assert client.sql(*request).sqlstate == "25P01", request
    assert (db.balances(), db.ids()) == (UNTOUCHED, [])


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_maintenance_statement_runs_unwrapped(db, guard, connect, mode):
    client = connect(guard(autocommit_writes=mode, max_rows_changed=10, max_rows_returned=10))
    assert client.sql("CREATE INDEX CONCURRENTLY i ON orders (region)").ok().statuses == "I"
    assert client.sql("VACUUM orders").ok().tags == ["VACUUM"]
    assert db.value("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass")


def test_alter_system_reaches_the_server(guard, connect):
    failed(connect(guard()).sql("ALTER SYSTEM SET work_mem = '5MB'"), "42501", "I")


def test_a_failed_maintenance_statement_has_an_unknown_outcome(db, guard, connect):
    client = connect(guard())
    error = failed(client.sql("CREATE UNIQUE INDEX CONCURRENTLY i ON orders (region)"), "23505")
    assert db.value("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass") is False
    assert "next=inspect" in error.message
    assert client.show("history")["attempts"][-1]["outcome"] == "unknown"


def test_a_write_hidden_in_a_read_is_refused(db, guard, connect, routines):
    client = connect(guard())
    for request in (
        [HIDDEN_DEBIT],
        [READ, HIDDEN_DEBIT],
        ["SELECT total()", "COMMIT", HIDDEN_DEBIT],
        ["BEGIN", "COMMIT", HIDDEN_DEBIT],
        ["SELECT nextval('credits_id_seq')"],
        ["EXPLAIN ANALYZE SELECT debit(1, 100)"],
        ["COPY (SELECT debit(1, 100)) TO STDOUT"],
        ["DECLARE c CURSOR WITH HOLD FOR SELECT debit(1, 100)"],
    ):
        refused(client.sql(*request), "write_outside_transaction", "I")
        assert db.balances() == UNTOUCHED, request


def test_the_read_only_wrapper_commits_and_is_invisible(db, guard, connect, routines):
    sql = "SELECT total(), set_config('work_mem', '7MB', false)"
    client = connect(guard())
    assert client.sql(sql).messages == connect(db).sql(sql).messages
    assert client.sql("SHOW work_mem").value == "7MB"
    assert db.sessions() == ["idle", "idle"]


def test_the_read_only_wrapper_ends_before_the_clients_begin(db, guard, connect, routines):
    reply = connect(guard()).sql("SELECT total()", "BEGIN", DEBIT, CREDIT, "COMMIT").ok()
    assert reply.tags == ["SELECT 1", "BEGIN", "UPDATE 1", "UPDATE 1", "COMMIT"]
    assert (reply.notices, db.balances()) == ([], MOVED)


def test_a_hidden_write_runs_inside_begin_and_counts_as_a_write(db, guard, connect, routines):
    client = connect(guard())
    client.each("BEGIN", HIDDEN_DEBIT, "COMMIT")
    assert (db.balances(), client.show("receipt")["outcome"]) == (DEBITED, "committed")
    client.each("BEGIN", HIDDEN_DEBIT)
    failed(client.sql("SELECT 1/0"), "22012", "E")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.balances() == DEBITED


def test_the_clients_own_read_only_error_is_not_claimed(guard, connect, routines):
    client = connect(guard())
    client.each("BEGIN READ ONLY")
    failed(client.sql(HIDDEN_DEBIT), "25006", "E")


def test_a_begin_inside_a_tools_own_transaction_is_a_phantom(guard, connect):
    client = connect(guard())
    client.each("BEGIN", "BEGIN")
    error = refused(client.sql("COMMIT"), "phantom_transaction", "I")
    assert "call" in error.message
    assert client.sql(READ).statuses == "I"


def test_a_whole_unit_inside_a_tools_transaction_is_no_phantom(db, guard):
    client = dial(guard())
    client.run(Q("BEGIN"), Q(f"BEGIN; {DEBIT}; {CREDIT}; COMMIT"), Q("COMMIT")).ok()
    assert db.balances() == MOVED
    client.each("BEGIN", "BEGIN READ ONLY", READ, "ROLLBACK")
    client.each("BEGIN", "COMMIT")
    client.run(Q("BEGIN"), Q("BEGIN"), X(insert(1)), Sync, Q("COMMIT")).ok()
    assert db.ids() == [1]


def test_a_hidden_write_cannot_ride_behind_a_keyed_one(db, guard, connect, ledger, routines):
    reply = connect(guard()).sql(keyed(insert(1)), "SELECT debit(1, 100)")
    refused(reply, "multi_statement_write")
    assert (db.ids(), db.balances()) == ([], UNTOUCHED)


def test_a_lone_write_cannot_drop_a_scope_set_earlier_in_its_request(db, guard, connect, tenant):
    db.install_ledger()
    db.execute(f"CREATE FUNCTION enter() RETURNS void LANGUAGE sql AS 'SET LOCAL ROLE {tenant}'")
    client = connect(guard())
    refused(client.sql("SELECT enter()", keyed(insert(1)), READ), "multi_statement_write", "I")
    assert db.ids() == []


def test_a_visible_local_setting_is_not_lost_before_begin(db, guard, connect, tenant, routines):
    scope = f"SELECT total(), set_config('role', '{tenant}', true)"
    reply = connect(guard()).sql(scope, "BEGIN", READ, "COMMIT")
    assert "send BEGIN first" in refused(reply, "write_outside_transaction", "I").message


@pytest.mark.parametrize("scope", ["SET LOCAL ROLE {}", "SELECT set_config('role', '{}', true)"])
def test_a_row_cap_lets_a_local_setting_reach_its_begin(guard, connect, tenant, scope):
    client = connect(guard(max_rows_changed=100))
    reply = client.sql(scope.format(tenant), READ, "BEGIN", "SELECT current_user", "COMMIT").ok()
    assert reply.rows[-1][0] == tenant


def test_a_row_cap_lets_a_query_read_before_it_makes_such_a_setting(guard, tenant):
    client = dial(guard(max_rows_changed=100))
    reply = client.sql(READ, f"SET LOCAL ROLE {tenant}", "BEGIN", "SELECT current_user").ok()
    assert reply.rows[-1][0] == tenant


def test_a_chain_with_no_transaction_makes_no_phantom(guard, connect):
    failed(connect(guard()).sql("COMMIT AND CHAIN", "BEGIN", "COMMIT"), "25P01")
