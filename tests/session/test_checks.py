"""Checks stop a commit, on the server's own evidence."""

import pytest
from session.common import (
    CONSERVED,
    CREDIT,
    DEBIT,
    DUPLICATE,
    MOVED,
    READ,
    UNTOUCHED,
    attempt,
    insert,
    keyed,
    refused,
    transact,
)

from support.wire import CopyData, CopyDone, Q, Sync, X, dial

RECORD = "INSERT INTO transfers VALUES (1002, 1, 2, 100)"
TOGETHER = {"name": "recorded", "tables": ["public.accounts", "public.transfers"], "together": True}


def check(table="accounts", **form):
    return {"name": "the rule", "tables": [f"public.{table}"], **form}


SOLVENT = check(after="SELECT min(balance) >= 0 FROM public.accounts")
OVERDRAW = DEBIT.replace("100", "501")


def debit_trigger(db, kind="TRIGGER", timing=""):
    db.execute(f"""
        CREATE FUNCTION charge() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN {DEBIT}; RETURN NULL; END $$;
        CREATE {kind} charge AFTER INSERT ON t {timing} FOR EACH ROW EXECUTE FUNCTION charge()
    """)


def test_unchanged_stops_half_a_transfer_and_passes_a_whole_one(db, guard, connect):
    client = connect(guard(check=[CONSERVED]))
    assert "money is conserved" in refused(transact(client, DEBIT), "check_failed", "I").message
    receipt = client.show("receipt")
    assert (receipt["outcome"], db.balances()) == ("rolled_back", UNTOUCHED)
    assert receipt["checks"] == [{"name": "money is conserved", "passed": False}]

    reply = transact(client, DEBIT, CREDIT).ok()
    assert (reply.tags, reply.notices, db.balances()) == (["COMMIT"], [], MOVED)
    assert client.show("receipt")["checks"] == [{"name": "money is conserved", "passed": True}]


def test_after_is_judged_at_the_commit(db, guard, connect):
    client = connect(guard(check=[SOLVENT]))
    refused(transact(client, OVERDRAW), "check_failed", "I")
    transact(client, OVERDRAW, "UPDATE accounts SET balance = 1 WHERE id = 1").ok()
    assert db.balances() == [1, 0]


def test_before_is_judged_before_the_first_write(db, guard, connect):
    client = connect(guard(check=[check(before="SELECT count(*) = 0 FROM public.t")]))
    transact(client, insert(1), DEBIT, CREDIT).ok()
    refused(transact(client, "DELETE FROM t", DEBIT), "check_failed")
    transact(client, insert(2)).ok()
    assert (db.balances(), db.ids()) == (MOVED, [1, 2])


def test_together_wants_every_table_changed(db, guard, connect):
    client = connect(guard(check=[TOGETHER]))
    for unit in [DEBIT], [RECORD], [DEBIT, "DELETE FROM transfers WHERE id = 0"]:
        refused(transact(client, *unit), "check_failed", "I")
    transact(client, insert(1)).ok()
    transact(client, DEBIT, RECORD, CREDIT).ok()
    refused(transact(client, DEBIT), "check_failed", "I")
    assert db.balances() == MOVED


@pytest.mark.parametrize(
    "second",
    [
        ["SAVEPOINT s", DUPLICATE, "ROLLBACK TO s"],
        ["SAVEPOINT s", RECORD, "ROLLBACK TO s"],
        [f"DO $$ BEGIN {DUPLICATE}; EXCEPTION WHEN OTHERS THEN NULL; END $$"],
        [f"DO $$ BEGIN {RECORD}; RAISE 'no'; EXCEPTION WHEN OTHERS THEN NULL; END $$"],
        [f"{DUPLICATE} ON CONFLICT DO NOTHING"],
    ],
    ids=["failed", "undone", "swallowed", "undone by a handler", "conflict"],
)
def test_together_does_not_count_undone_work(db, guard, second):
    reply = attempt(dial(guard(check=[TOGETHER])), "BEGIN", DEBIT, *second, "COMMIT")[-1]
    refused(reply, "check_failed", "I")
    assert db.balances() == UNTOUCHED


def test_together_counts_work_done_again_after_rollback_to(db, guard, connect):
    client = connect(guard(check=[TOGETHER]))
    attempt(client, "BEGIN", DEBIT, "SAVEPOINT s", DUPLICATE, "ROLLBACK TO s")
    client.each(RECORD, CREDIT, "RELEASE s", "COMMIT")
    assert db.balances() == MOVED


def test_a_held_cursor_cannot_write_after_the_checks(db, guard, connect, routines):
    held = "DECLARE c CURSOR WITH HOLD FOR SELECT debit(1, 100)"
    refused(transact(connect(guard(check=[CONSERVED])), held), "not_allowed")
    assert db.balances() == UNTOUCHED


def test_a_check_sees_a_table_rewritten(db, guard, connect):
    rewrite = "ALTER TABLE accounts ALTER balance TYPE int USING 0"
    refused(transact(connect(guard(check=[CONSERVED])), rewrite), "check_failed")
    assert db.balances() == UNTOUCHED


def test_a_check_sees_a_write_by_any_route(db, guard, connect, routines):
    debit_trigger(db)
    db.execute("""
        CREATE VIEW rich AS SELECT * FROM accounts WHERE balance > 0;
        CREATE VIEW costly AS SELECT debit(1, 100);
        ALTER TABLE accounts ADD owner int DEFAULT 1 REFERENCES orders ON DELETE CASCADE;
        CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'TRUNCATE accounts'
    """)
    client = connect(guard(check=[CONSERVED]))
    for route in (
        insert(1),
        "DELETE FROM orders WHERE id = 1",
        "SELECT debit(1, 100)",
        "UPDATE rich SET balance = 1",
        "SELECT wipe()",
        "TRUNCATE accounts",
        "WITH d AS (DELETE FROM accounts RETURNING 1) SELECT 1",
        "SELECT * FROM costly",
    ):
        reply = transact(client, route)
        assert (reply.rule, db.balances()) == ("check_failed", UNTOUCHED), route


def test_a_check_sees_copy(db, guard):
    client = dial(guard(check=[CONSERVED], autocommit_writes="single"))
    reply = client.run(Q("COPY accounts FROM STDIN"), CopyData("3\t9\n"), CopyDone)
    refused(reply, "check_failed", "I")
    assert db.balances() == UNTOUCHED


def test_a_check_sees_a_write_to_a_partition(db, guard, connect):
    db.execute("""
        CREATE TABLE parts (n int) PARTITION BY RANGE (n);
        CREATE TABLE low PARTITION OF parts FOR VALUES FROM (MINVALUE) TO (10)
    """)
    positive = check("parts", after="SELECT min(n) > 0 FROM public.parts")
    client = connect(guard(check=[positive]))
    for table in "parts", "low":
        refused(transact(client, f"INSERT INTO {table} VALUES (-1)"), "check_failed")
        transact(client, f"INSERT INTO {table} VALUES (1)").ok()
    assert db.column("TABLE parts") == [1, 1]


def test_a_check_runs_after_deferred_triggers(db, guard, connect):
    debit_trigger(db, "CONSTRAINT TRIGGER", "DEFERRABLE INITIALLY DEFERRED")
    client = connect(guard(check=[CONSERVED]))
    refused(transact(client, insert(1)), "check_failed", "I")
    transact(client, insert(1), CREDIT).ok()
    assert db.balances() == MOVED


@pytest.mark.parametrize("mode", ["single", "allow"])
def test_a_check_covers_autocommit_writes(db, guard, connect, routines, mode):
    client = connect(guard(check=[CONSERVED], autocommit_writes=mode))
    for request in (
        [DEBIT],
        ["SELECT debit(1, 100)"],
        [DEBIT, "COMMIT"],
        [DEBIT, "BEGIN", "COMMIT"],
        [f"DO $$ BEGIN {DEBIT}; END $$"],
    ):
        reply = client.sql(*request)
        assert (reply.rule, reply.status, db.balances()) == ("check_failed", "I", UNTOUCHED), (
            request
        )
    assert client.sql(f"DO $$ BEGIN {DEBIT}; COMMIT; END $$").errors
    assert client.sql("CALL transfer(100)").ok().statuses == "I"
    assert db.balances() == MOVED


def test_a_check_covers_a_commit_in_the_middle_of_a_request(db, guard, connect):
    client = connect(guard(check=[CONSERVED]))
    for commit in ["COMMIT", "BEGIN"], ["END", "BEGIN"], ["COMMIT AND CHAIN"]:
        reply = client.sql("BEGIN", DEBIT, *commit, CREDIT, "COMMIT")
        refused(reply, "check_failed", "I")
        assert (reply.tags, db.balances()) == (["BEGIN", "UPDATE 1"], UNTOUCHED)
    reply = client.sql("BEGIN", DEBIT, CREDIT, "COMMIT", "BEGIN", DEBIT, "COMMIT")
    assert "committed" in refused(reply, "check_failed", "I").message
    assert db.balances() == MOVED


def test_a_check_covers_a_commit_pipelined_behind_the_write(db, guard):
    reply = dial(guard(check=[CONSERVED])).run(X("BEGIN"), Sync, X(DEBIT), Q("COMMIT"))
    refused(reply, "check_failed", "I")
    assert db.balances() == UNTOUCHED


def test_a_check_is_not_applied_for_an_earlier_transactions_writes(db, guard, connect):
    client = connect(guard(check=[SOLVENT]))
    transact(client, DEBIT).ok()
    db.execute(OVERDRAW)
    transact(client, insert(1)).ok()
    transact(client, READ).ok()
    assert db.ids() == [1]


@pytest.mark.parametrize(
    "query",
    ["SELECT NULL::bool", "SELECT true WHERE false", "SELECT 1 / 0 = 1", "SELECT x FROM public.no"],
)
def test_a_check_that_gives_no_clear_yes_fails(db, guard, query):
    reply = transact(dial(guard(check=[check(after=query)])), DEBIT)
    refused(reply, "check_failed", "I")
    assert db.balances() == UNTOUCHED


def test_a_check_runs_as_the_clients_role(db, guard):
    client = dial(guard(check=[check(after="SELECT current_user = 'agent'")]))
    transact(client, DEBIT, CREDIT).ok()
    assert db.balances() == MOVED


def test_the_clients_names_and_settings_cannot_redirect_a_check(db, guard):
    client = dial(guard(check=[CONSERVED]))
    transact(
        client,
        "CREATE SCHEMA mine",
        "CREATE FUNCTION mine.sum(int) RETURNS bigint LANGUAGE sql AS 'SELECT 0::bigint'",
        "CREATE VIEW mine.pg_stat_xact_user_tables AS SELECT 1 AS relid",
        "SET search_path = mine, public, pg_catalog",
    ).ok()
    refused(transact(client, DEBIT), "check_failed")
    transact(client, DEBIT, CREDIT).ok()
    assert client.sql("SHOW search_path").value == "mine, public, pg_catalog"
    assert db.balances() == MOVED


def test_another_sessions_commit_neither_fakes_nor_hides_a_change(db, guard, connect):
    client = connect(guard(check=[CONSERVED], isolation="repeatable read"))
    client.each("BEGIN", DEBIT)
    db.execute("INSERT INTO accounts VALUES (3, 100)")
    refused(client.sql("COMMIT"), "check_failed")
    client.each("BEGIN", DEBIT, CREDIT)
    db.execute("INSERT INTO accounts VALUES (4, 7)")
    client.each("COMMIT")
    assert db.balances() == [400, 100, 100, 7]


def test_isolation_raises_the_level_and_never_lowers_it(db, guard, connect):
    client = connect(guard(check=[CONSERVED], isolation="repeatable read"))
    for opening, level in (
        (["BEGIN"], "repeatable read"),
        (["BEGIN ISOLATION LEVEL READ COMMITTED"], "repeatable read"),
        (["BEGIN", "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"], "repeatable read"),
        (["BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"], "serializable"),
        (["SET default_transaction_isolation = 'serializable'", "BEGIN"], "serializable"),
    ):
        client.each(*opening, READ, insert(1))
        assert client.sql("SHOW transaction_isolation").value == level, opening
        client.each("ROLLBACK")


def test_a_failed_check_leaves_the_key_free_and_a_passed_one_is_stored(db, guard, connect, ledger):
    client = connect(guard(check=[CONSERVED]))
    refused(transact(client, keyed(DEBIT)), "check_failed")
    transact(client, keyed(DEBIT), CREDIT).ok()
    assert "money is conserved" in client.sql("SELECT receipt FROM pgguard.outcome('k')").value
    assert db.balances() == MOVED


def test_checks_leave_a_read_only_transaction_alone(guard, connect, routines):
    client = connect(guard(check=[CONSERVED], max_rows_changed=1))
    assert client.each("BEGIN READ ONLY", "SELECT total()", "COMMIT").tags == ["COMMIT"]
