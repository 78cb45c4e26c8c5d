"""temporary_objects admits a session's scratch objects; write_tables narrows what is written."""

import pytest
from session.common import DEBIT, UNTOUCHED, insert, refused, transact

from support.wire import dial

SCRATCH = {"allow": ["read", "write"], "temporary_objects": True}
NARROW = {"search_path": ["public"], "tables": ["*.t", "*.orders"], "write_tables": ["public.t"]}


def function(body, language="plpgsql", options=""):
    head = "CREATE OR REPLACE FUNCTION pg_temp.f(OUT response t, OUT problem text) RETURNS record"
    return f"{head} AS $f$ {body} $f$ LANGUAGE {language} {options}"


@pytest.mark.parametrize("keys", [{}, NARROW, {"max_rows_changed": 100}], ids=str)
def test_scratch_objects_need_no_ddl(db, guard, connect, keys):
    client = connect(guard(**SCRATCH, **keys))
    transact(
        client,
        "CREATE TEMP TABLE scratch AS SELECT id FROM orders LIMIT 0",
        "CREATE TABLE pg_temp.other (LIKE t)",
        "SELECT 1 AS id INTO TEMP third",
        "CREATE TEMP VIEW seen AS SELECT * FROM pg_temp.scratch",
        "CREATE INDEX ON scratch (id)",
        "INSERT INTO scratch VALUES (7)",
        "ANALYZE scratch",
        "ALTER TABLE other ADD note text",
        "INSERT INTO t SELECT id FROM pg_temp.seen",
    ).ok()
    transact(client, "DROP VIEW seen", "DROP TABLE scratch, pg_temp.other, third").ok()
    assert db.ids() == [7]


def test_they_are_refused_by_default(guard):
    client = dial(guard(allow=["read", "write"]))
    refused(transact(client, "CREATE TEMP TABLE scratch ()"), "not_allowed")


@pytest.mark.parametrize(
    "statements",
    [
        ["CREATE TABLE lasting ()"],
        ["DROP TABLE t"],
        ["CREATE TEMP TABLE a ()", "DROP TABLE a, t"],
        ["CREATE TEMP TABLE t ()", "DROP TABLE t", "DROP TABLE t"],
        ["SAVEPOINT s", "CREATE TEMP TABLE t ()", "ROLLBACK TO s", "TRUNCATE t"],
        ["CREATE TEMP TABLE heir () INHERITS (t)"],
        ["CREATE FUNCTION lasting() RETURNS int LANGUAGE sql AS 'SELECT 1'"],
        ["DROP FUNCTION IF EXISTS pg_temp.f(), other()"],
    ],
    ids=str,
)
def test_nothing_permanent_rides_along(db, guard, connect, statements):
    db.execute(insert(1))
    refused(transact(connect(guard(**SCRATCH)), *statements), "not_allowed")
    assert db.ids() == [1]


@pytest.mark.parametrize(
    "statements",
    [
        ["CREATE TEMP TABLE accounts AS SELECT * FROM accounts"],
        ["CREATE TEMP TABLE orders AS WITH d AS (DELETE FROM orders RETURNING 1) TABLE d"],
        ["CREATE TEMP VIEW v AS TABLE orders", "DELETE FROM v"],
        ["CREATE TEMP VIEW v AS TABLE orders", "DELETE FROM pg_temp.v"],
        [function(f"BEGIN {DEBIT}; END")],
        [function("BEGIN DELETE FROM orders; END")],
        [function("BEGIN DELETE FROM pg_temp.v; END")],
        [function("BEGIN PERFORM FROM accounts; END")],
        [function("BEGIN EXECUTE 'TABLE accounts'; END")],
        [function("BEGIN DROP TABLE t; END")],
        [function("DECLARE n int := (SELECT 1 FROM accounts); BEGIN END")],
        [function("BEGIN problem := (SELECT 1 FROM accounts); END")],
        [function("BEGIN PERFORM set_config('search_path', 'hr', true); END")],
        [function("BEGIN END", options="SET search_path = hr")],
        [function("SELECT NULL::t, '--'; SELECT NULL::t, id::text FROM accounts", "sql")],
    ],
    ids=str,
)
def test_table_rules_hold_inside_them(db, guard, statements):
    refused(transact(dial(guard(**SCRATCH, **NARROW)), *statements), "not_allowed")
    assert (db.balances(), db.value("SELECT sum(total) FROM orders")) == (UNTOUCHED, 49)


def test_a_function_that_catches_a_conflict_is_read_and_admitted(db, guard):
    made = function("""BEGIN INSERT INTO "t" VALUES (length('a;b')) RETURNING * INTO response;
        EXCEPTION WHEN unique_violation THEN GET STACKED DIAGNOSTICS problem = PG_EXCEPTION_DETAIL;
        END""")
    client = dial(guard(**SCRATCH, **NARROW))
    transact(client, f"{made}; SELECT * FROM pg_temp.f(); DROP FUNCTION IF EXISTS pg_temp.f()").ok()
    assert db.ids() == [3]


def test_write_tables_leaves_the_rest_to_be_read(db, guard, connect):
    client = connect(guard(write_tables=["*.t"]))
    transact(client, "INSERT INTO t SELECT id FROM accounts").ok()
    for sql in [
        *[DEBIT, f"WITH d AS ({DEBIT}) SELECT", f"EXPLAIN ANALYZE {DEBIT}", "TRUNCATE orders"],
        *[f"DO $$ BEGIN {DEBIT}; END $$", "COPY orders FROM STDIN", "ALTER TABLE t RENAME TO u"],
    ]:
        refused(transact(client, sql), "not_allowed")
    assert "Write only to *.t" in transact(client, DEBIT).error.message
    assert (db.ids(), db.balances()) == ([1, 2], UNTOUCHED)
