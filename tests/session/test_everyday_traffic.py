"""What common tools send works as it does directly, or its refusal says what would admit it."""

import pytest
from session.common import BAD_READ, CONSERVED, DEBIT, READ, failed, insert, refused, transact

from support import program, run
from support.wire import Bind, Execute, Parse, Sync, X, dial

BATCHES = "BEGIN FOR n IN 1..3 LOOP INSERT INTO t VALUES (n); COMMIT; END LOOP; END"
# The catalogs that hold data, secrets, files' contents, statistics or other sessions' activity.
CLOSED_CATALOGS = """
    aios authid backend_memory_contexts config cursors db_role_setting dsm_registry_allocations
    file_settings hba_file_rules ident_file_mappings largeobject locks prepared_xacts
    replication_origin replication_origin_status replication_slots shadow shmem_allocations
    shmem_allocations_numa statistic statistic_ext_data stats stats_ext stats_ext_exprs subscription
    user_mapping user_mappings
"""


@pytest.fixture
def backfill(db):
    db.execute(f"CREATE PROCEDURE backfill() LANGUAGE plpgsql AS '{BATCHES}'")


@pytest.mark.parametrize("sql", ["CALL backfill()", f"DO '{BATCHES}'"])
def test_a_backfill_commits_its_batches_under_timeouts(db, guard, connect, backfill, sql):
    timed = {"statement_timeout": "1h", "transaction_timeout": "1h", "lock_timeout": "5s"}
    connect(guard(autocommit_writes="allow", max_rows_returned=9, **timed)).sql(sql).ok()
    assert db.value("SELECT count(DISTINCT xmin::text) FROM t") == 3


def test_a_backfill_that_times_out_does_not_claim_that_nothing_was_kept(db, guard, connect):
    client = connect(guard(autocommit_writes="allow", statement_timeout="500ms"))
    reply = client.sql(f"DO 'BEGIN {insert(1)}; COMMIT; PERFORM pg_sleep(100); END'")
    assert "may have been applied" in refused(reply, "timeout").message
    reply = client.sql(f"DO 'BEGIN {insert(2)}; PERFORM pg_sleep(100); END'")
    assert "Nothing in this transaction was kept" in refused(reply, "timeout").message
    assert db.ids() == [1]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"autocommit_writes": "single"}, "autocommit_writes"),
        ({"max_rows_changed": 9, "statement_timeout": "1h"}, "max_rows_changed"),
        ({"check": [CONSERVED], "duplicate_window": "1m"}, "check, duplicate_window"),
        ({"routines": ["backfill"]}, "routines"),
        ({"destructive": "approve"}, "destructive"),
    ],
)
def test_a_wrapped_backfill_is_told_why(db, guard, connect, ledger, backfill, keys, named):
    client = connect(guard(**{"autocommit_writes": "allow", **keys}))
    message = failed(client.sql("CALL backfill()"), "2D000", "I").message
    assert "next=stop" in message
    assert f"pgguard wraps it in a transaction of its own for the sake of {named};" in message
    assert "wraps" not in failed(transact(client, "CALL backfill()"), "2D000").message
    assert db.ids() == []


def test_postgrest_binds_the_names_of_its_settings(guard):
    client = dial(guard(allow=["read"]))
    sql = "SELECT set_config($1, $2, true)"
    reply = client.run(X(sql, "statement_timeout", "8s"), X("SHOW statement_timeout"), Sync)
    assert reply.ok().rows[-1] == ("8s",)
    client.run(Parse(sql, "set"), Sync).ok()
    for name in "transaction_read_only", "Default_Transaction_Read_Only":
        refused(client.run(Bind(name, "off", statement="set"), Execute(), Sync), "not_allowed")


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("CREATE TABLE u ()", "not_allowed: The policy forbids schema changes"),
        (BAD_READ, '42703: column "nope"'),
    ],
)
@pytest.mark.parametrize("savepoint", [[], ["SAVEPOINT a"]])
def test_every_later_refusal_repeats_the_first_cause(guard, connect, first, cause, savepoint):
    client = connect(guard(allow=["read", "write"]))
    transact(client, "SELECT 1 / 0")
    client.each("BEGIN", DEBIT, *savepoint)
    assert client.sql(first).errors
    later = [client.sql(sql) for sql in (insert(1), "SELECT 2 / 0", "RELEASE a", "COMMIT")]
    refusals = [reply for reply in later if reply.rule]
    assert refusals[-1].rule == "nothing_committed"
    for reply in refusals:
        assert f"The first failure was {cause}" in reply.error.message


def test_every_catalog_that_only_describes_the_schema_is_readable(db, guard):
    client = dial(guard(tables=["public.t"]))
    names = db.column(
        "SELECT relname FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace "
        "AND relkind IN ('r', 'v') AND relname !~ '^pg_stat(io)?_'"
    )
    closed = {name for name in names if client.sql(f"SELECT FROM {name} LIMIT 0").rule}
    assert closed == {f"pg_{name}" for name in CLOSED_CATALOGS.split()} & set(names)
    client.each("SELECT FROM pg_stat_user_indexes", "SELECT FROM pg_catalog.pg_statio_all_tables")
    refused(client.sql("SELECT FROM pg_stat_activity"), "not_allowed")


def test_one_value_cannot_carry_a_table_past_the_byte_cap(db, guard, connect):
    client = connect(guard(max_rows_returned=10_000, max_bytes_returned="100kB"))
    many = "generate_series(1, 200000) n"
    for sql in (
        f"SELECT json_agg(n) FROM {many}",
        f"COPY (SELECT array_agg(n) FROM {many}) TO STDOUT",
    ):
        reply = client.sql(sql)
        assert "100kB" in refused(reply, "too_large", "I").message
        assert not reply.bodies("D") + reply.bodies("d")
    reply = transact(client, f"{insert(1)} RETURNING repeat('x', 200000)")
    refused(reply, "too_large")
    reply = client.sql("SELECT repeat('x', 1024) FROM generate_series(1, 1000)")
    refused(reply, "too_large")
    assert len(reply.rows) == 98
    for _ in range(2):
        assert len(client.sql("SELECT repeat('x', 100000)").value) == 100_000
    assert db.ids() == []


def test_a_portals_bytes_add_up(guard):
    client = dial(guard(max_bytes_returned="2kB"))
    client.each("BEGIN")
    sql = "SELECT repeat('x', 1500) FROM generate_series(1, 2)"
    client.run(Parse(sql), Bind(portal="p"), Execute("p", 1), Sync).ok()
    refused(client.run(Execute("p", 1), Sync), "too_large")


@pytest.mark.parametrize("function", ["txid_current()", "pg_current_xact_id()"])
@pytest.mark.parametrize("keys", [{"allow": ["read"]}, {"duplicate_window": "1h"}], ids=str)
def test_asking_for_a_transaction_id_is_no_write(
    db, guard, connect, ledger, routines, function, keys
):
    client = connect(guard(**keys))
    for sql in [f"SELECT {function}", f"SELECT {function}, total()"] * 2:
        client.each(sql)
        transact(client, sql).ok()


def test_a_transaction_id_does_not_cover_a_write(db, guard):
    db.execute("CREATE FUNCTION sneak() RETURNS oid LANGUAGE sql AS 'SELECT lo_create(0)'")
    client = dial(guard(allow=["read"]))
    refused(transact(client, "SELECT txid_current()", "SELECT sneak()"), "not_allowed")
    assert db.rows("SELECT FROM pg_largeobject_metadata") == []


def test_a_parallel_dump_runs_under_savepoint_recovery(guard, tmp_path):
    dsn = guard(recovery="savepoint").dsn
    dumped = run(program("pg_dump"), "-j2", "-Fd", "-f", tmp_path / "dump", dsn)
    assert (dumped.returncode, dumped.stderr) == (0, "")
    assert "2\tnorth\t12" in run(program("pg_restore"), "-f", "-", tmp_path / "dump").stdout


@pytest.mark.parametrize(
    "form", ["CSV HEADER", "(FORMAT csv, HEADER true)", "BINARY", "(HEADER off)"]
)
def test_copys_header_is_not_a_row(guard, connect, form):
    client = connect(guard(max_rows_returned=10))
    copy = "COPY (SELECT generate_series(1, {})) TO STDOUT " + form
    assert client.sql(copy.format(10)).ok().tags == ["COPY 10"]
    refused(client.sql(copy.format(11)), "too_many_rows")


@pytest.mark.parametrize("keys", [{"max_rows_changed": 9}, {"check": [CONSERVED]}], ids=str)
def test_the_isolation_level_may_follow_set_constraints(guard, connect, keys):
    client = connect(guard(**keys))
    client.each(
        "BEGIN", "SET CONSTRAINTS ALL DEFERRED", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"
    )
    assert client.each(insert(1), "SHOW transaction_isolation").value == "serializable"
    client.each("COMMIT")


def test_each_conversation_may_have_its_own_retry_budget(guard):
    proxy = guard(retry_attempts=2, retry_scope="session")
    looping, other = dial(proxy), dial(proxy)
    for _ in range(2):
        failed(looping.sql(BAD_READ), "42703")
        failed(other.sql(BAD_READ), "42703")
        other.each(READ)
    refused(looping.sql(READ), "budget_exhausted")
    dial(proxy).each(READ)
