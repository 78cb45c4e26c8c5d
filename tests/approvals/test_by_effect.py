"""Under the shipped policies, work waits for what it does, and not for how it is spelled."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from session.common import refused, transact

from support import ROOT, pgguard, program
from support.approvals import request_in
from support.journal import undo, watch
from support.wire import CopyData, CopyDone, Q, dial

MIGRATIONS = (ROOT / "config/migrations.toml").read_text()
WRITER = (ROOT / "config/writer.toml").read_text()


@pytest.fixture
def users(db, desk):
    db.connect().execute("""
        CREATE TABLE u (id int PRIMARY KEY, n int); INSERT INTO u SELECT generate_series(1, 10001);
        CREATE TABLE k (id int); INSERT INTO k VALUES (1);
        CREATE TABLE databasechangeloglock (id int PRIMARY KEY, locked bool)
    """)
    watch(db)


def count(db):
    return db.value("SELECT count(*) FROM u")


@pytest.mark.parametrize(
    "wipe",
    [
        "DELETE FROM u WHERE id > 0",
        "DELETE FROM u USING k WHERE k.id = 1",
        "DO $$ BEGIN DELETE FROM u; END $$",
    ],
)
def test_a_migration_that_wipes_a_table_asks_and_can_be_undone(db, desk, users, guard, wipe):
    client = dial(guard(MIGRATIONS))
    request = request_in(client.sql(wipe).message)
    assert count(db) == 10001
    desk.approve(request)
    client.sql(wipe).ok()
    assert count(db) == 0
    undo(db, client.show("receipt")["id"])
    assert count(db) == 10001


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TRIGGER pgguard_journal ON u",
        "DO $$ BEGIN ALTER TABLE u DISABLE TRIGGER USER; END $$",
    ],
)
def test_stopping_the_journal_is_destructive(users, guard, sql):
    error = refused(dial(guard(MIGRATIONS)).sql(sql), "approval_required")
    assert "stop the journal of public.u" in error.message


def test_a_migration_that_destroys_nothing_never_waits(db, users, guard):
    client = dial(guard(MIGRATIONS))
    for unit in (
        [
            "DELETE FROM databasechangeloglock",
            "INSERT INTO databasechangeloglock VALUES (1, false)",
        ],
        ["DROP TABLE IF EXISTS absent"],
        ["DROP TABLE IF EXISTS absent"],
        ["ALTER TABLE u ADD m int", "UPDATE u SET m = id"],
        ["CREATE TABLE copy (LIKE u)", "INSERT INTO copy TABLE u"],
    ):
        transact(client, *unit).ok()
    assert db.value("SELECT count(m) FROM copy") == 10001


def test_a_file_of_drops_finishes_after_its_approvals(db, desk, users, guard):
    client = dial(guard(MIGRATIONS))
    script = ["DROP TABLE IF EXISTS k", "DROP TABLE IF EXISTS databasechangeloglock"]
    for _ in script:
        held = next(reply for reply in map(client.sql, script) if reply.errors)
        desk.approve(request_in(held.message))
    client.each(*script)
    assert db.value(
        "SELECT to_regclass('k') IS NULL AND to_regclass('databasechangeloglock') IS NULL"
    )


def test_a_parallel_restore_never_waits(db, users, guard, tmp_path):
    db.connect().execute("CREATE SCHEMA old CREATE TABLE u (LIKE public.u INCLUDING ALL)")
    db.execute("INSERT INTO old.u TABLE public.u")
    dump = tmp_path / "dump"
    subprocess.run([program("pg_dump"), "-Fc", "-n", "old", "-f", dump, db.dsn], check=True)
    db.execute("DROP SCHEMA old CASCADE")
    restore = [program("pg_restore"), "-j2", "-Oxe", "-d", guard(MIGRATIONS).dsn, dump]
    subprocess.run(restore, check=True)
    assert db.value("SELECT count(*) FROM old.u") == 10001


def test_copy_freeze_and_a_concurrent_index_work_as_they_do_directly(db, users, guard):
    proxy = guard(MIGRATIONS)
    client, idle = dial(proxy), dial(proxy)
    client.each("BEGIN", "CREATE TABLE f (n int)")
    client.run(Q("COPY f FROM STDIN (FREEZE)"), CopyData("1\n"), CopyDone).ok()
    client.each("COMMIT")
    idle.each("BEGIN", "INSERT INTO k VALUES (2)", "DO $$ BEGIN INSERT INTO k VALUES (3); END $$")
    client.each("CREATE INDEX CONCURRENTLY ON f (n)")
    idle.each("COMMIT")
    assert (db.column("TABLE f"), db.column("TABLE k")) == ([1], [1, 2, 3])


def test_neither_an_earlier_write_nor_a_temporary_table_spoils_an_undo(db, desk, guard):
    watch(db, "items")
    client = dial(guard(journal=True))
    transact(client, "INSERT INTO t VALUES (1)", "CREATE TEMP TABLE scratch AS SELECT 1").ok()
    unit = ["INSERT INTO items VALUES (99)", "DELETE FROM t WHERE id < 0", "DROP TABLE scratch"]
    transact(client, *unit).ok()
    undo(db, client.show("receipt")["id"])
    assert db.value("SELECT max(id) FROM items") == 20


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_parallel_slices_stay_near_the_hourly_limit(db, desk, guard, level):
    proxy = guard(approve_above_rows_per_hour=100)
    clients = [dial(proxy) for _ in range(32)]
    for number, client in enumerate(clients):
        rows = f"generate_series({number * 10}, {number * 10 + 9})"
        client.each(f"BEGIN ISOLATION LEVEL {level}", f"INSERT INTO t SELECT {rows}")
    with ThreadPoolExecutor(32) as threads:
        rules = {reply.rule for reply in threads.map(lambda each: each.sql("COMMIT"), clients)}
    assert 90 <= len(db.ids()) <= 110
    assert rules == {None, "approval_required"}


def test_rows_of_a_foreign_table_are_counted_or_else_ask(db, desk, guard):
    port = db.server.port
    db.execute(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{port}', dbname '{db.name}');
        CREATE USER MAPPING FOR agent SERVER here
            OPTIONS (user 'agent', password '{db.password}');
        CREATE FOREIGN TABLE far (id int) SERVER here OPTIONS (table_name 'items');
        GRANT ALL ON far TO agent
    """)
    client = dial(guard(approve_above_rows=5))
    for sql in "DELETE FROM far WHERE id > 0", "DO $$ BEGIN DELETE FROM far WHERE id = 1; END $$":
        refused(transact(client, sql), "approval_required")
    transact(client, "DELETE FROM far WHERE id <= 2").ok()
    assert db.value("SELECT count(*) FROM items") == 18


def test_a_held_cursor_cannot_write_behind_the_verdict(db, desk, guard):
    db.connect().execute("""
        CREATE FUNCTION purge() RETURNS int LANGUAGE sql AS 'DELETE FROM items RETURNING id';
        CREATE VIEW purging AS SELECT purge()
    """)
    client = dial(guard(approve_above_rows=5))
    assert transact(client, "DECLARE c CURSOR WITH HOLD FOR TABLE purging").errors
    transact(client, "DECLARE c CURSOR WITH HOLD FOR SELECT count(*) FROM items").ok()
    assert client.sql("FETCH c").value == "20"


@pytest.mark.parametrize("policy", [WRITER, MIGRATIONS], ids=["writer", "migrations"])
@pytest.mark.parametrize("attributes", ["", "NOINHERIT"])
def test_a_role_that_can_change_the_ledger_cannot_write(db, guard, policy, attributes):
    owner = db.create_role()
    db.execute(f"CREATE SCHEMA pgguard AUTHORIZATION {owner}; GRANT ALL ON t TO PUBLIC")
    assert pgguard("ledger", "install", "--dsn", db.dsn_for(owner)).returncode == 0
    proxy = guard(policy)
    approver = "INSERT INTO pgguard.approvers VALUES ('agent', 'agent', now())"
    for role in owner, db.create_role(f"{attributes} IN ROLE {owner}"), "postgres":
        client = dial(proxy, role)
        for sql in "INSERT INTO t VALUES (1)", f"SET LOCAL ROLE {owner}; {approver}":
            assert "can change pgguard's ledger" in transact(client, sql).error.message
        client.each("TABLE t")
    assert (db.ids(), db.rows("TABLE pgguard.approvers")) == ([], [])
