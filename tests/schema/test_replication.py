"""A real subscriber keeps getting the application's rows, whatever the install does."""

import itertools
import shutil

import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from pgguard.schema import admin
from support import release, wait_until
from support.approvals import Asker
from support.journal import Journaled, add_approver, undo
from support.ledger import Client, claim_sql
from support.postgres import Database, start_server

numbers = itertools.count(1)
TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'pgguard' ORDER BY 1"


def cli(db, *words):
    return CliRunner().invoke(main, [*words, "--dsn", db.admin_dsn], catch_exceptions=False)


def install(db, *flags):
    result = cli(db, "ledger", "install", *flags)
    assert result.exit_code == 0, result.output


@pytest.fixture(scope="module")
def server():
    settings = {
        "wal_level": "logical",
        "wal_retrieve_retry_interval": "50ms",
        "wal_writer_delay": "10ms",
        "max_worker_processes": 16,
        "max_logical_replication_workers": 8,
        "max_sync_workers_per_subscription": 6,
        "max_replication_slots": 32,
    }
    with start_server(settings=settings) as server:
        yield server


class Pair:
    def __init__(self, server):
        self.source, self.target = Database(server), Database(server)

    def subscribe(self):
        role = self.source.create_role("REPLICATION")
        self.source.execute(f"""
            GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role};
            CREATE SEQUENCE unread; CREATE PUBLICATION everything FOR ALL TABLES
        """)
        # Within one server, CREATE SUBSCRIPTION would wait for itself to make the slot.
        name = self.target.name
        self.source.execute(f"SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")
        self.target.execute(
            f"CREATE SUBSCRIPTION {name} CONNECTION '{self.source.dsn_for(role)}'"
            " PUBLICATION everything WITH (create_slot = false, copy_data = false)"
        )

    def refresh(self):
        self.target.execute(f"ALTER SUBSCRIPTION {self.target.name} REFRESH PUBLICATION")
        copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('r', 's')"
        wait_until(lambda: not self.target.value(copying), "the first copy of each table")

    def flows(self):
        number = next(numbers)
        self.source.execute("INSERT INTO t VALUES (%s)", [number])
        return wait_until(lambda: number in self.target.ids(), "the subscriber")

    def both(self, query):
        assert self.flows()
        return self.source.rows(query), self.target.rows(query)


@pytest.fixture
def pair(server):
    pair = Pair(server)
    yield pair
    pair.target.execute(f"DROP SUBSCRIPTION IF EXISTS {pair.target.name}")
    pair.source.cleanup.close()
    pair.target.cleanup.close()


@pytest.fixture
def next_format(monkeypatch, tmp_path):
    """Makes the install that of a later release, whose format adds this SQL."""

    def upgrade(statements):
        later = shutil.copytree(admin.HERE, tmp_path / "schema")
        (later / f"migrations/{admin.VERSION + 1}_later.sql").write_text(statements)
        monkeypatch.setattr(admin, "HERE", later)
        monkeypatch.setattr(admin, "VERSION", admin.VERSION + 1)

    return upgrade


def test_the_install_refuses_a_publication_and_the_order_that_it_gives_works(pair):
    source, target = pair.source, pair.target
    pair.subscribe()
    refused = cli(source, "ledger", "install")
    assert refused.exit_code == 1
    for words in ('"everything"', "on every subscriber", "--publish", "row images"):
        assert words in refused.stderr
    assert source.value("SELECT to_regnamespace('pgguard')") is None
    assert pair.flows()

    install(target)
    install(source, "--publish")
    for db in (source, target):  # each has its own triggers, and rows with the same keys
        assert cli(db, "journal", "watch", "public.*").exit_code == 0
        add_approver(db, "postgres")
        db.connect().execute(claim_sql("'before'", "%s"), [db.name])
    assert pair.flows()
    pair.refresh()
    for db in (target, source):
        db.connect().execute(claim_sql("'after'", "%s"), [db.name])
    source.connect().execute(claim_sql("'only here'"))
    Asker(source.connect()).request()
    receipt = Journaled(source.connect()).commit("UPDATE accounts SET balance = 7")
    undo(source, receipt["id"])

    sent, received = pair.both("TABLE pgguard.journal_rows")
    assert len(sent) == 4
    assert sorted(received) == sorted(sent)
    assert target.balances() == [500, 0]
    assert dict(target.rows("SELECT key, fingerprint FROM pgguard.markers")) == {
        "before": target.name,
        "after": target.name,
        "only here": "f",
    }
    install(source)  # it changes no table, so it needs no flag
    ages = ["--older-than", "1ms", "--journal-older-than", "1ms"]
    assert cli(source, "ledger", "prune", *ages).exit_code == 0
    assert pair.both("TABLE pgguard.journal_rows") == ([], [])
    assert Journaled(target.connect()).commit("DELETE FROM t")["undoable"]


@pytest.mark.parametrize(
    ("change", "table"),
    [
        ("CREATE TABLE pgguard.later (note text); INSERT INTO pgguard.later VALUES ('')", "later"),
        ("ALTER TABLE pgguard.markers ADD note text", "markers"),
    ],
)
def test_an_upgrade_that_adds_to_a_published_ledger_waits_for_the_flag(
    pair, next_format, change, table
):
    source, target = pair.source, pair.target
    install(source)
    install(target)
    pair.subscribe()
    next_format(change)
    refused = cli(source, "ledger", "install")
    assert refused.exit_code == 1
    assert f'"everything": pgguard.{table}.' in refused.stderr
    assert source.value("TABLE pgguard.ledger_version") == admin.VERSION - 1

    install(target)
    install(source, "--publish")
    source.connect().execute(claim_sql("'k'"))
    source.execute(f"UPDATE pgguard.{table} SET note = 'it has a replica identity'")
    assert pair.both("TABLE pgguard.ledger_version") == ([(admin.VERSION,)], [(admin.VERSION,)])
    assert target.column("SELECT key FROM pgguard.markers") == ["k"]


def test_a_published_ledger_of_the_first_release_upgrades_in_the_same_order(pair):
    for db in (pair.source, pair.target):
        release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn, check=True)
    pair.subscribe()
    assert "pgguard.journal_rows" in cli(pair.source, "ledger", "install").stderr
    install(pair.target)
    install(pair.source, "--publish")
    assert pair.both("TABLE pgguard.ledger_version") == ([(admin.VERSION,)], [(admin.VERSION,)])


def test_only_a_publication_that_takes_the_ledger_stops_the_install(db):
    db.execute("CREATE PUBLICATION one FOR TABLE t")
    if db.connect().info.server_version >= 150000:
        db.execute("""
            CREATE PUBLICATION application FOR TABLES IN SCHEMA public;
            CREATE SCHEMA pgguard; CREATE PUBLICATION ledger FOR TABLES IN SCHEMA pgguard
        """)
        assert 'published by "ledger": ' in cli(db, "ledger", "install").stderr
        assert db.column(TABLES) == []
        db.execute("DROP PUBLICATION ledger")
    install(db)
    assert "markers" in db.column(TABLES)


def test_a_client_that_claims_to_be_a_replica_gets_the_usual_answers(db):
    install(db)
    client = Client(db.connect("postgres", options="-c session_replication_role=replica"))
    client.commit("k", "d")
    assert client.claim("k") == client.claim_duplicate("d") == ("already_applied", "receipt")
