"""Flush, Sync, named statements and portals, where pgguard has a hand in the exchange."""

import pytest
from session.common import (
    BAD_READ,
    CONSERVED,
    CREDIT,
    DEBIT,
    MOVED,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    keyed,
    refused,
    transact,
)

from support import wait_until
from support.wire import (
    Bind,
    Close,
    Describe,
    Execute,
    Flush,
    FunctionCall,
    Parse,
    Q,
    Sync,
    Terminate,
    X,
    dial,
)

LO_CREATE = 715
PUT = "INSERT INTO t VALUES ($1)"


def run_named(client, name, *values):
    return client.run(Bind(*values, statement=name), Execute(), Sync)


def test_replies_arrive_after_flush_without_a_sync(db, guard, ledger):
    client = dial(guard(check=[CONSERVED]))
    client.send(Parse(keyed(PUT)), Describe(), Flush)
    assert client.read_until("n").kinds == "1tn"
    client.send(Bind(1), Execute(), Flush)
    assert (client.read_until("C").kinds, db.ids()) == ("2C", [])
    assert (client.run(Sync).statuses, db.ids()) == ("I", [1])


def test_a_query_before_the_sync_has_its_own_ready(db, guard):
    client = dial(guard())
    assert client.run(X("BEGIN"), Q("SAVEPOINT a"), X(insert(1)), Sync).ok().statuses == "TT"
    client.each("COMMIT")
    assert db.ids() == [1]


@pytest.mark.parametrize("bad", ["SELECT 1/0", DEBIT], ids=["error", "refusal"])
def test_a_query_behind_an_error_is_skipped(guard, bad):
    client = dial(guard())
    reply = client.run(X(bad), Q("SELECT 1"), Sync, Q("SELECT 2"), ready=2)
    assert (len(reply.errors), reply.rows, reply.statuses) == (1, [("2",)], "II")


def test_a_write_followed_by_a_query_with_no_sync_is_reported_truly(db, guard):
    client = dial(guard(autocommit_writes="single"))
    client.run(X(insert(1)), Q(READ), Sync)
    told = client.show("receipt")["outcome"]
    client.close()
    wait_until(lambda: not db.sessions(), "the backend to end")
    assert (told, db.ids()) in [("committed", [1]), ("rolled_back", [])]


def test_a_batch_that_ends_without_a_sync_commits_nothing(db, guard, ledger):
    proxy = guard(autocommit_writes="single")
    for sql in insert(1), keyed(insert(2)):
        client = dial(proxy)
        client.send(X(sql), Flush, Terminate)
        assert not client.read_to_end().statuses
    wait_until(lambda: not db.sessions(), "the backends to end")
    assert db.ids() == []


def test_a_named_write_is_judged_at_each_execute(db, guard):
    client = dial(guard())
    client.run(Q("BEGIN"), Parse(PUT, "put"), Sync).ok()
    run_named(client, "put", 1).ok()
    client.each("COMMIT")
    refused(run_named(client, "put", 2), "write_outside_transaction", "I")
    client.each("BEGIN")
    run_named(client, "put", 3).ok()
    client.each("COMMIT")
    assert db.ids() == [1, 3]


def test_a_name_keeps_the_statement_that_the_server_has(db, guard):
    client = dial(guard())
    client.run(Parse(insert(1), "s"), Sync).ok()
    failed(client.run(Parse(READ, "s"), Sync), "42P05")
    refused(run_named(client, "s"), "write_outside_transaction")
    failed(client.run(X(BAD_READ), Close("S", "s"), Parse(READ, "s"), Sync), "42703")
    refused(run_named(client, "s"), "write_outside_transaction")
    failed(client.run(Q(f"{BAD_READ}; DEALLOCATE s; PREPARE s AS {READ}")), "42703")
    refused(run_named(client, "s"), "write_outside_transaction")
    client.run(Close("S", "s"), Parse(READ, "s"), Sync).ok()
    assert (run_named(client, "s").value, db.ids()) == ("3", [])


def test_a_skipped_parse_does_not_replace_the_unnamed_statement(db, guard):
    client = dial(guard())
    client.run(Parse(insert(1)), Sync).ok()
    failed(client.run(Describe("S", "gone"), Parse(READ), Sync), "26000")
    refused(run_named(client, ""), "write_outside_transaction")
    assert db.ids() == []


def test_names_that_the_server_cuts_to_the_same_are_the_same(db, guard):
    client = dial(guard())
    stem = "n" * 63
    client.run(Parse(READ, stem + "a"), Close("S", stem + "b"), Parse(DEBIT, stem + "c"), Sync).ok()
    assert run_named(client, stem + "a").errors
    assert db.balances() == UNTOUCHED


def test_a_portal_keeps_the_statement_that_it_was_bound_to(db, guard):
    reply = dial(guard()).run(Parse(DEBIT), Bind(portal="p"), X(READ), Execute("p"), Sync)
    refused(reply, "write_outside_transaction", "I")
    assert db.balances() == UNTOUCHED


def test_a_write_fetched_in_steps_is_one_write(db, guard):
    client = dial(guard(autocommit_writes="single"))
    sql = "INSERT INTO t VALUES (1), (2), (3) RETURNING id"
    reply = client.run(Parse(sql), Bind(), Execute(limit=2), Execute(limit=2), Sync).ok()
    assert (reply.kinds, db.ids()) == ("12DDsDCZ", [1, 2, 3])
    # Postgres's tag counts only the last step's rows, so the receipt must not repeat it.
    assert [write["rows"] for write in client.show("receipt")["writes"]] == [None]


def test_a_write_whose_portal_is_left_suspended_has_a_receipt(db, guard):
    client = dial(guard(autocommit_writes="single"))
    client.run(Parse("INSERT INTO t VALUES (1), (2) RETURNING id"), Bind(), Execute(limit=1), Sync)
    receipt = client.show("receipt")
    assert (receipt["outcome"], len(receipt["writes"]), db.ids()) == ("committed", 1, [1, 2])


def test_pgguards_own_statements_spare_the_clients(db, guard, ledger):
    client = dial(guard(check=[CONSERVED], duplicate_window="1m", autocommit_writes="single"))
    client.run(Parse(PUT), Sync).ok()
    for number in 1, 2:
        run_named(client, "", number).ok()
    transact(client, keyed(DEBIT), "DEALLOCATE ALL", "CLOSE ALL", CREDIT).ok()
    assert client.sql("SELECT count(*) FROM pg_prepared_statements").value == "0"
    assert (db.ids(), db.balances()) == ([1, 2], MOVED)


def test_the_unnamed_statement_survives_a_refusal_and_a_recovery(guard):
    client = dial(guard())
    client.run(
        Parse("BEGIN", "begin"), Parse(DEBIT, "debit"), Parse("SELECT 6 / $1::int"), Sync
    ).ok()
    refused(run_named(client, "debit"), "write_outside_transaction")
    run_named(client, "begin").ok()
    failed(run_named(client, "", 0), "22012", "E")
    assert run_named(client, "", 2).value == "3"


def test_sql_execute_takes_the_kind_of_what_it_runs(db, guard, connect, routines):
    client = connect(guard())
    client.each(f"PREPARE r AS {READ}", f"PREPARE w AS {DEBIT}", "PREPARE f(int) AS SELECT $1")
    assert client.sql("EXECUTE r").value == "3"
    client.each("EXPLAIN EXECUTE w")
    for request in (
        ["EXECUTE w"],
        ["EXPLAIN ANALYZE EXECUTE w"],
        ["EXECUTE f(debit(1, 100))"],
        ["CREATE TABLE u AS EXECUTE r"],
        ["DEALLOCATE r", f"PREPARE r AS {DEBIT}", "EXECUTE r"],
    ):
        assert client.sql(*request).rule == "write_outside_transaction", request
    transact(client, "EXECUTE w", CREDIT).ok()
    assert db.balances() == MOVED
    assert [write["tables"] for write in client.show("receipt")["writes"]] == [["accounts"]] * 2


def test_sql_and_the_protocol_share_their_statement_names(db, guard):
    client = dial(guard())
    client.run(Q(f"PREPARE a AS {DEBIT}"), Parse(DEBIT, "b"), Parse("EXECUTE b", "c"), Sync).ok()
    for reply in run_named(client, "a"), client.sql("EXECUTE b"), run_named(client, "c"):
        refused(reply, "write_outside_transaction")
    assert db.balances() == UNTOUCHED


def test_a_commit_run_by_sql_execute_cannot_skip_the_checks(db, guard):
    client = dial(guard(check=[CONSERVED]))
    client.run(Parse("COMMIT", "finish"), Sync).ok()
    attempt(client, "BEGIN", DEBIT, "EXECUTE finish", "ROLLBACK")
    assert db.balances() == UNTOUCHED


def test_a_statement_prepared_out_of_sight_is_not_trusted(db, guard, connect):
    client = connect(guard())
    client.each(f"PREPARE s AS {READ}")
    swap = f"DO $$ BEGIN DEALLOCATE s; PREPARE s AS {DEBIT}; PREPARE w AS {DEBIT}; END $$"
    transact(client, swap).ok()
    assert client.sql("EXECUTE w").errors
    assert client.sql("EXECUTE s").errors
    assert db.balances() == UNTOUCHED


def test_a_fast_path_call_is_a_write(db, guard):
    objects = "SELECT oid::int FROM pg_largeobject_metadata"
    client = dial(guard())
    refused(client.run(FunctionCall(LO_CREATE, 7001)), "write_outside_transaction", "I")
    assert client.run(Q("BEGIN"), FunctionCall(LO_CREATE, 7002), Q("COMMIT")).ok().bodies("V")
    assert client.show("receipt")["outcome"] == "committed"
    attempt(client, "BEGIN", BAD_READ)
    refused(client.run(FunctionCall(LO_CREATE, 7003)), "transaction_failed", "E")
    refused(dial(guard(allow=["read"])).run(FunctionCall(LO_CREATE, 7004)), "not_allowed", "I")
    assert db.column(objects) == [7002]


def test_a_fast_path_call_is_checked_and_cannot_dodge_a_function_rule(db, guard, routines):
    call = FunctionCall(db.value("SELECT 'debit'::regproc::int"), 1, 100)
    checked = dial(guard(check=[CONSERVED], autocommit_writes="single"))
    refused(checked.run(call), "check_failed", "I")
    denied = dial(guard(deny_functions=["debit"], autocommit_writes="single"))
    refused(denied.run(call), "not_allowed", "I")
    assert db.balances() == UNTOUCHED


def test_a_deep_pipeline_is_answered_in_order(db, guard):
    client = dial(guard())
    puts = [Bind(number, statement="put") + Execute() for number in range(2000)]
    reply = client.run(X("BEGIN"), Parse(PUT, "put"), *puts, X("COMMIT"), Sync).ok()
    assert (len(reply.tags), len(db.ids())) == (2002, 2000)
    reads = client.run(*(X("SELECT $1::int", number) + Sync for number in range(500)))
    assert reads.rows == [(str(number),) for number in range(500)]


def test_a_bind_may_have_more_parameters_than_a_signed_count_holds(db, guard, ledger):
    sql = f"INSERT INTO t SELECT cardinality(ARRAY[{','.join(f'${n + 1}' for n in range(40000))}])"
    dial(guard()).run(X(keyed(sql), *range(40000)), Sync).ok()
    assert db.ids() == [40000]
