"""Under journal = true, what commits is recorded, counted exactly, and can be undone."""

import pytest
from session.common import (
    CREDIT,
    DEBIT,
    MOVED,
    READ,
    UNTOUCHED,
    attempt,
    audited,
    insert,
    keyed,
    refused,
    transact,
)

from pgguard.undo.model import UndoError
from support.journal import undo, watch
from support.wire import dial

TOGETHER = {"name": "both", "tables": ["public.accounts", "public.transfers"], "together": True}
CONSERVES = {"name": "money", "tables": ["public.accounts"], "conserves": "balance"}
# The first commits in one batch, and the others are judged between the summary and the seal.
COMPANY = [{}, {"duplicate_window": "1h"}, {"max_rows_changed": 100}]
in_any_company = pytest.mark.parametrize("keys", COMPANY, ids=["alone", "window", "cap"])


@pytest.fixture
def watched(db):
    watch(db)


def committed(client, *statements):
    transact(client, *statements).ok()
    return client.show("receipt")


@in_any_company
def test_a_commit_is_recorded_and_can_be_undone(db, watched, guard, connect, keys):
    proxy = guard(journal=True, **keys)
    receipt = committed(connect(proxy), DEBIT, CREDIT, DEBIT, CREDIT)
    assert (receipt["undoable"], receipt["why_not"]) == (True, None)
    assert receipt["rows_changed_by_table"] == {"public.accounts": 2}
    assert db.rows("SELECT DISTINCT xmin::text FROM accounts") == [(receipt["transaction_id"],)]
    [(stored,)] = db.rows("SELECT receipt FROM pgguard.journal_transactions")
    for field in ("id", "transaction_id", "undoable", "why_not", "writes"):
        assert stored[field] == receipt[field]
    audited(proxy, 1)
    assert proxy.audit()[0]["receipt"]["transaction_id"] == receipt["transaction_id"]
    undo(db, receipt["id"])
    assert db.balances() == UNTOUCHED


def test_work_in_one_query_or_with_no_begin_is_recorded(db, watched, guard):
    client = dial(guard(journal=True, autocommit_writes="allow"))
    for sql in (f"BEGIN; {DEBIT}; {CREDIT}; COMMIT", DEBIT, f"{DEBIT}; {CREDIT}", keyed(DEBIT)):
        client.sql(sql).ok()
        receipt = client.show("receipt")
        [(stored,)] = db.rows(
            "SELECT receipt FROM pgguard.journal_transactions WHERE receipt_id = %s",
            [receipt["id"]],
        )
        assert stored["writes"] == receipt["writes"] != []
        undo(db, receipt["id"])
        assert db.balances() == UNTOUCHED


def test_a_write_behind_a_plain_read_is_recorded(db, routines, watched, guard):
    db.execute("CREATE VIEW sly AS SELECT debit(1, 100)")
    receipt = committed(dial(guard(journal=True)), "TABLE sly")
    undo(db, receipt["id"])
    assert db.balances() == UNTOUCHED


@in_any_company
@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        (insert(1), "public.t is not watched"),
        ("CREATE TABLE fresh ()", "public.fresh was created, altered, truncated or locked"),
        ("CREATE TYPE mood AS ENUM ()", "it ran CREATE TYPE"),
    ],
)
def test_a_receipt_says_why_work_cannot_be_undone(db, guard, keys, sql, reason):
    watch(db, "accounts")
    receipt = committed(dial(guard(journal=True, **keys)), DEBIT, sql)
    assert (receipt["undoable"], receipt["why_not"]) == (False, reason)
    with pytest.raises(UndoError, match=reason):
        undo(db, receipt["id"])


def test_temporary_and_rolled_back_definitions_do_not_spoil_an_undo(db, watched, guard):
    rolled_back = ["SAVEPOINT s", "CREATE TYPE mood AS ENUM ()", CREDIT, "ROLLBACK TO s"]
    client = dial(guard(journal=True))
    receipt = committed(client, "CREATE TEMP TABLE ids AS SELECT 1", DEBIT, *rolled_back)
    assert receipt["rows_changed_by_table"] == {"public.accounts": 1}
    undo(db, receipt["id"])
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize(
    ("keys", "sql", "is_known"),
    [
        ({}, DEBIT, False),
        ({}, keyed(DEBIT), True),
        ({}, "SELECT debit(1, 100)", True),
        ({"duplicate_window": "1h"}, DEBIT, True),
        ({"max_rows_changed": 5}, DEBIT, True),
    ],
)
def test_with_no_journal_a_receipt_has_the_id_if_it_was_free(
    db, routines, watched, guard, keys, sql, is_known
):
    receipt = committed(dial(guard(**keys)), sql)
    [(xid,)] = db.rows("SELECT xmin::text FROM accounts WHERE id = 1")
    assert receipt["transaction_id"] == (xid if is_known else None)
    assert (receipt["undoable"], receipt["why_not"]) == (False, "the profile has no journal")
    assert db.rows("TABLE pgguard.journal_rows") == []


@in_any_company
def test_with_no_journal_installed_only_reads_work(db, routines, guard, connect, keys):
    client = connect(guard(journal=True, **keys))
    for _ in range(2):
        transact(client, READ, "SELECT total()").ok()
        for work in ([DEBIT], [READ, DEBIT], ["SELECT debit(1, 100)"]):
            error = refused(transact(client, *work), "journal_missing")
            assert "pgguard ledger install" in error.message
    assert db.balances() == UNTOUCHED
    watch(db)
    assert committed(client, "SELECT debit(1, 100)")["undoable"]


@in_any_company
def test_recording_cannot_be_switched_off(db, watched, guard, connect, keys):
    db.execute("""CREATE FUNCTION switch(state text) RETURNS text LANGUAGE sql
        RETURN set_config('pgguard.journal', state, true)""")
    client = connect(guard(journal=True, **keys))
    for work in (
        ["SET LOCAL pgguard.journal = off", DEBIT],
        [DEBIT, "RESET pgguard.journal"],
        [DEBIT, "SELECT set_config('PGGUARD.journal_head', '', true)"],
        [DEBIT, "RESET ALL", CREDIT],
        ["SELECT switch('off')", DEBIT],
        ["SELECT switch('off')", DEBIT, "SELECT switch('on')"],
        [DEBIT, "SET TRANSACTION READ ONLY"],
    ):
        if "switch('off')" in work[0]:
            work.insert(0, CREDIT)
        refused(transact(client, *work), "not_allowed")
        assert db.balances() == UNTOUCHED


@in_any_company
def test_reset_all_works_where_it_loses_nothing(db, watched, guard, keys):
    client = dial(guard(journal=True, **keys))
    client.sql("SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;").ok()
    transact(client, "SELECT FROM accounts FOR UPDATE", "RESET ALL").ok()
    work = [READ, "RESET ALL", "SAVEPOINT s", CREDIT, "ROLLBACK TO s", DEBIT]
    undo(db, committed(client, *work)["id"])
    assert db.balances() == UNTOUCHED


def test_no_setting_outlives_its_transaction(watched, guard):
    proxy = guard(journal=True)
    client = dial(proxy)
    committed(client, DEBIT)
    assert client.sql("SHOW pgguard.journal").ok().rows == [("",)]


def test_together_does_not_count_a_row_that_a_function_took_back(db, watched, guard):
    db.execute("""CREATE FUNCTION record() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        UPDATE transfers SET amount = 1 WHERE false;
        BEGIN INSERT INTO transfers VALUES (1001, 1, 2, 100);
        EXCEPTION WHEN unique_violation THEN NULL; END;
    END $$""")
    client = dial(guard(journal=True, check=[TOGETHER]))
    refused(transact(client, DEBIT, "SELECT record()"), "check_failed")
    assert client.show("receipt")["rows_changed_by_table"] == {"public.accounts": 1}
    # A row that is written counts, even if it keeps its values.
    committed(client, DEBIT.replace("100", "0"), "INSERT INTO transfers VALUES (1002, 1, 2, 0)")


def test_an_update_without_a_key_is_one_row(db, guard):
    db.execute("CREATE TABLE loose AS SELECT generate_series(1, 3) AS n")
    watch(db)
    assert committed(dial(guard(journal=True)), "UPDATE loose SET n = -n")["rows_changed"] == 3


def test_the_retry_of_undone_work_says_so(db, watched, guard):
    client = dial(guard(journal=True))
    receipt = committed(client, keyed(DEBIT))
    assert "undone" not in refused(transact(client, keyed(DEBIT)), "already_applied").message
    assert client.show("receipt")["original"]["undoable"]
    undo(db, receipt["id"])
    message = refused(transact(client, keyed(DEBIT)), "already_applied").message
    assert "undone by postgres" in message
    assert "stays committed" not in message
    assert db.balances() == UNTOUCHED


def test_conserves_stops_half_a_transfer(db, watched, guard, connect):
    client = connect(guard(journal=True, check=[CONSERVES]))
    for half, change in ((DEBIT, "-100"), ("DELETE FROM accounts WHERE id = 1", "-500")):
        db.execute("DELETE FROM transfers")
        error = refused(transact(client, half), "check_failed")
        assert f"the sum of balance changed by {change}" in error.message
    assert committed(client, insert(1))["checks"] == []
    assert committed(client, DEBIT, CREDIT)["checks"] == [{"name": "money", "passed": True}]
    assert db.balances() == MOVED


def test_conserves_is_not_swayed_by_other_sessions(db, watched, guard):
    client = dial(guard(journal=True, check=[CONSERVES]))
    attempt(client, "BEGIN", DEBIT)
    db.execute("INSERT INTO accounts (id, balance) VALUES (3, 100)")
    refused(client.sql("COMMIT"), "check_failed")
    attempt(client, "BEGIN", DEBIT, CREDIT)
    db.execute("DELETE FROM accounts WHERE id = 3")
    client.sql("COMMIT").ok()
    assert db.balances() == MOVED


def test_conserves_fails_on_what_it_cannot_see(db, guard):
    watch(db, "t")
    client = dial(guard(journal=True, check=[CONSERVES]))
    assert "is not watched" in refused(transact(client, DEBIT, CREDIT), "check_failed").message
    watch(db)
    error = refused(transact(client, "TRUNCATE accounts CASCADE"), "check_failed")
    assert "changed by -500" in error.message  # its rows were kept, as deletes
    client = dial(guard(journal=True, keep_destroyed="1B", check=[CONSERVES]))
    error = refused(transact(client, "TRUNCATE accounts CASCADE"), "check_failed")
    assert "not every change" in error.message
    assert db.balances() == UNTOUCHED
