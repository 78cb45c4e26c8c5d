"""Postgres's own programs: pgbench, pg_dump, pg_restore and psql."""

import pytest
from drivers.rules import CREDIT, DEBIT, RECORD_TAKEN

from pgguard.demo.postgres import SUPERUSER
from support import program, psql, run
from support.postgres import Database

PROTOCOLS = ["simple", "extended", "prepared"]
TRANSACTIONS = 40
CLIENTS = 3

SAMPLE = """
    SET ROLE agent;
    CREATE SCHEMA "Odd name";
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE TABLE "Odd name".notes (id int GENERATED ALWAYS AS IDENTITY, body text, mood mood);
    INSERT INTO "Odd name".notes (body, mood)
        SELECT E'tab\\t, line\\n, 象 ' || n, 'calm' FROM generate_series(1, 5000) n;
    CREATE TABLE events (day date, detail jsonb) PARTITION BY RANGE (day);
    CREATE TABLE events_rest PARTITION OF events DEFAULT;
    INSERT INTO events VALUES ('2020-01-01', '{"a": [1]}');
    CREATE VIEW rich AS SELECT * FROM accounts WHERE balance > 100;
    CREATE MATERIALIZED VIEW totals AS SELECT region, sum(total) FROM orders GROUP BY 1 ORDER BY 1;
    CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER keep BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION keep();
    CREATE INDEX ON orders (lower(region));
    COMMENT ON TABLE orders IS 'it''s; a comment';
    SELECT lo_from_bytea(4242, 'a large object');
    RESET ROLE
"""


def output(name, *arguments):
    done = run(program(name), *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(name, *arguments):
    """A dump's lines, without the guard against meta-commands, whose key is random."""
    lines = output(name, *arguments).splitlines()
    return [line for line in lines if not line.startswith(("\\restrict ", "\\unrestrict "))]


class TestPgbench:
    @pytest.fixture(scope="class")
    @staticmethod
    def db(postgres):
        database = Database(postgres)
        output("pgbench", "--initialize", "--init-steps=dtGp", database.dsn)
        yield database
        database.drop()

    def bench(self, proxy, protocol, *options):
        load = [f"--protocol={protocol}", f"--client={CLIENTS}", f"--transactions={TRANSACTIONS}"]
        # Without --no-vacuum it begins with a lone TRUNCATE, which it only warns about.
        report = output("pgbench", "--no-vacuum", *load, *options, proxy.dsn)
        assert f"processed: {CLIENTS * TRANSACTIONS}/{CLIENTS * TRANSACTIONS}" in report
        assert proxy.metric("pgguard_refusals_total") == 0

    @pytest.mark.parametrize("protocol", PROTOCOLS)
    def test_select_only_runs(self, guard, protocol):
        self.bench(guard(), protocol, "--select-only")

    @pytest.mark.parametrize("protocol", PROTOCOLS)
    def test_tpc_b_keeps_its_books_balanced(self, db, guard, protocol):
        before = db.value("SELECT count(*) FROM pgbench_history")
        self.bench(guard(), protocol)
        assert db.value("SELECT count(*) FROM pgbench_history") == before + CLIENTS * TRANSACTIONS
        moved = db.value("SELECT sum(delta) FROM pgbench_history")
        assert db.value("SELECT sum(abalance) FROM pgbench_accounts") == moved
        assert db.value("SELECT sum(tbalance) FROM pgbench_tellers") == moved
        assert db.value("SELECT sum(bbalance) FROM pgbench_branches") == moved


@pytest.mark.parametrize("options", [[], ["--inserts"]], ids=["copy", "inserts"])
def test_a_dump_equals_a_direct_one(db, guard, options):
    db.execute(SAMPLE)
    guarded = script("pg_dump", *options, guard().dsn)
    assert guarded == script("pg_dump", *options, db.dsn)
    assert any("象 5000" in line for line in guarded)


def test_a_read_only_profile_dumps_all_but_large_objects(db, guard):
    """pg_dump reads those by fast-path calls, which count as writes."""
    db.execute(SAMPLE)
    dsn = guard(allow=["read"]).dsn
    whole = run(program("pg_dump"), dsn)
    assert whole.returncode == 1
    assert "large object 4242: ERROR:  pgguard[not_allowed]" in whole.stderr

    guarded = script("pg_dump", "--no-blobs", dsn)
    assert guarded == script("pg_dump", "--no-blobs", db.dsn)
    assert any("象 5000" in line for line in guarded)


def test_a_parallel_dump_equals_a_direct_one(db, guard, tmp_path):
    db.execute(SAMPLE)

    def dump(dsn, folder):
        output("pg_dump", "--format=directory", "--jobs=3", "--no-sync", "--file", folder, dsn)
        return script("pg_restore", "--file=-", folder)

    guarded = dump(guard().dsn, tmp_path / "guarded")
    assert guarded == dump(db.dsn, tmp_path / "direct")
    assert any("象 5000" in line for line in guarded)


def test_a_restore_in_one_transaction_rebuilds_the_database(db, new_db, guard, tmp_path):
    source = new_db()
    source.execute(SAMPLE)
    archive = tmp_path / "archive"
    output("pg_dump", "--format=custom", "--no-sync", "--file", archive, source.dsn)
    dsn = guard().dsn_for(SUPERUSER)
    output("pg_restore", "--single-transaction", "--clean", "--if-exists", "-d", dsn, archive)
    assert script("pg_dump", db.dsn) == script("pg_dump", source.dsn)


def test_a_restore_outside_a_transaction_is_refused(db, new_db, guard, tmp_path):
    source = new_db()
    source.execute("SET ROLE agent; CREATE TABLE extra AS SELECT 1 AS id")
    archive = tmp_path / "archive"
    output("pg_dump", "--format=custom", "--no-sync", "--table=extra", "-f", archive, source.dsn)
    restored = run(program("pg_restore"), "-d", guard().dsn, archive)
    assert restored.returncode == 1
    assert "pgguard[write_outside_transaction]" in restored.stderr
    assert db.value("SELECT to_regclass('extra')") is None


def test_psqls_describe_commands_work_in_a_read_only_profile(db, guard):
    db.execute(SAMPLE)
    commands = ["-c\\d+ orders", "-c\\d accounts", "-c\\dt", "-c\\df+", "-c\\dp", "-c\\sf keep"]
    guarded = psql(guard(allow=["read"]).dsn, *commands)
    assert (guarded.stdout, guarded.stderr) == (psql(db.dsn, *commands).stdout, "")


def test_psqls_own_savepoints_survive_an_error_but_not_a_refusal(db, guard):
    dsn = guard(require_where=True).dsn

    def transfer(mistake):
        statements = ["BEGIN", DEBIT, mistake, CREDIT, "COMMIT"]
        return psql(dsn, "-v", "ON_ERROR_ROLLBACK=on", *(f"-c{sql}" for sql in statements))

    assert "pgguard[nothing_committed]" in transfer("DELETE FROM orders").stderr
    assert db.balances() == [500, 0]
    assert "duplicate key" in transfer(RECORD_TAKEN).stderr
    assert db.balances() == [400, 100]
