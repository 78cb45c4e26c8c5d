"""Work that reaches no check pays nothing for it, and a cap costs no more in a big schema."""

import pytest
from session.common import BAD_READ, READ, attempt, insert, refused, transact

from support import wait_until

PARTITIONS = 20
TABLES = 300
VAULT = f"""
    CREATE SCHEMA bank;
    CREATE TABLE bank.vault (n int) PARTITION BY HASH (n);
    DO $$ BEGIN FOR i IN 0..{PARTITIONS - 1} LOOP EXECUTE format(
        'CREATE TABLE bank.part%s PARTITION OF bank.vault'
        ' FOR VALUES WITH (MODULUS {PARTITIONS}, REMAINDER %s)', i, i);
    END LOOP; END $$;
    INSERT INTO bank.vault SELECT generate_series(1, 100);
    CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT sum(n) FROM bank.vault';
    CREATE FUNCTION note(int) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES ($1)';
    GRANT USAGE ON SCHEMA bank TO agent;
    GRANT ALL ON ALL TABLES IN SCHEMA bank TO agent
"""
CHECKS = [
    {"name": str(number), "tables": ["bank.vault"], form: query}
    for number, (form, query) in enumerate(
        [
            ("unchanged", "SELECT sum(n) FROM bank.vault"),
            ("unchanged", "SELECT public.total()"),
            ("before", "SELECT min(n) > 0 FROM bank.vault"),
            ("after", "SELECT min(n) > 0 FROM bank.vault"),
        ]
    )
] + [{"name": "both", "tables": ["bank.vault", "bank.part0"], "together": True}]
POLICY = {"check": CHECKS, "max_rows_changed": 100, "autocommit_writes": "single"}
IN_BANK = "(SELECT oid FROM pg_class WHERE relnamespace = 'bank'::regnamespace)"


@pytest.fixture(autouse=True)
def _vault(db):
    db.execute(VAULT)


def do_unrelated_work(db, client):
    transact(client, "SELECT 1").ok()
    transact(client, READ, insert(1)).ok()
    transact(client, "SELECT note(2)").ok()
    client.each(insert(3), READ)
    attempt(client, "BEGIN", insert(4), "SAVEPOINT s", BAD_READ)
    client.each("ROLLBACK TO s", insert(5), "COMMIT AND CHAIN", insert(6), "COMMIT")
    assert db.ids() == [1, 2, 3, 4, 5, 6]


def hang_up(db, client):
    """A backend reports its counters as it ends."""
    client.close()
    wait_until(lambda: not db.sessions(), "the backend to end")


def test_unrelated_work_does_not_scan_a_checked_table(db, guard, connect):
    proxy = guard(**POLICY)
    scans = "SELECT sum(seq_scan) FROM pg_stat_user_tables WHERE schemaname = 'bank'"
    inserts = "SELECT pg_stat_get_tuples_inserted('t'::regclass)"
    do_unrelated_work(db, client := connect(proxy))
    hang_up(db, client)
    wait_until(lambda: db.value(inserts), "the counters")
    assert db.value(scans) == 0

    refused(transact(client := connect(proxy), "INSERT INTO bank.vault VALUES (1)"), "check_failed")
    hang_up(db, client)
    wait_until(lambda: db.value(scans), "the counters to show a check that did apply")


def test_unrelated_work_holds_no_lock_on_a_checked_table(db, guard, connect):
    client = connect(guard(**POLICY))
    client.each("BEGIN")
    for sql in READ, insert(1), "SAVEPOINT s", "SELECT note(2)", "ROLLBACK TO s", insert(3):
        client.each(sql)
        assert db.value(f"SELECT count(*) FROM pg_locks WHERE relation IN {IN_BANK}") == 0, sql


def test_unrelated_work_runs_while_a_checked_table_is_locked(db, guard, connect):
    db.connect(autocommit=False).execute("LOCK bank.vault")
    do_unrelated_work(db, connect(guard(**POLICY), options="-c lock_timeout=100ms"))


def test_unrelated_ddl_runs_while_a_checked_table_is_locked(db, guard, connect):
    db.connect(autocommit=False).execute("LOCK bank.vault")
    client = connect(guard(check=CHECKS), options="-c lock_timeout=100ms")
    transact(client, "CREATE TABLE mine (n int)", insert(1), "ALTER TABLE t ADD n int").ok()
    assert db.ids() == [1]


@pytest.mark.parametrize(
    "change",
    [
        "REVOKE SELECT ON ALL TABLES IN SCHEMA bank FROM agent",
        "REVOKE USAGE ON SCHEMA bank FROM agent",
        "DROP SCHEMA bank CASCADE",
    ],
    ids=["no SELECT", "no USAGE", "no table"],
)
def test_unrelated_work_runs_when_a_check_could_not(db, guard, connect, change):
    db.execute(change)
    do_unrelated_work(db, connect(guard(**POLICY)))


def test_work_that_reaches_a_check_which_it_may_not_read_is_refused(db, guard, connect):
    db.execute("REVOKE SELECT ON ALL TABLES IN SCHEMA bank FROM agent")
    client = connect(guard(check=CHECKS[:1]))
    refused(transact(client, "INSERT INTO bank.vault VALUES (0)"), "check_failed")
    assert db.value("SELECT count(*) FROM bank.vault") == 100


@pytest.mark.parametrize("policy", [{"max_rows_changed": 100}, POLICY], ids=["cap", "checks"])
def test_the_catalog_rows_that_a_session_reads_do_not_grow_with_the_schema(
    db, guard, connect, policy
):
    if db.server.version < 15:
        pytest.skip("Postgres 14 cannot be told to reset a backend's counters")
    proxy = guard(**{**policy, "autocommit_writes": "single"})
    indexes = db.column("SELECT indexrelid FROM pg_index WHERE indrelid = 'pg_class'::regclass")
    oids = [db.value("SELECT 'pg_class'::regclass::oid"), *indexes]

    def rows_read_so_far():
        db.execute("SELECT pg_stat_force_next_flush()")
        return db.value(
            "SELECT sum(pg_stat_get_tuples_returned(o)) FROM unnest(%s::oid[]) o", [oids]
        )

    def rows_read_by_a_session():
        db.execute("DELETE FROM t")
        rows_read_so_far()
        before = rows_read_so_far()
        # In a catalog this small, the planner would rightly prefer a scan to an index.
        do_unrelated_work(db, client := connect(proxy, enable_seqscan="off"))
        hang_up(db, client)
        return rows_read_so_far() - before

    rows_read_by_a_session()
    in_a_small_schema = rows_read_by_a_session()
    db.execute(";".join(f"CREATE TABLE filler{number} ()" for number in range(TABLES)))
    assert rows_read_by_a_session() - in_a_small_schema < TABLES
