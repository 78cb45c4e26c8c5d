from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from pgguard.schema.admin import install, prune
from support.ledger import CLAIMED, Client, claim_sql


def ledger(action, dsn, *flags):
    return CliRunner().invoke(main, ["ledger", action, "--dsn", dsn, *flags])


def age(db, interval):
    for table in ("markers", "digest_markers", "latest_digests"):
        db.execute(f"UPDATE pgguard.{table} SET recorded_at = now() - interval '{interval}'")


def test_installing_again_keeps_markers_and_waits_for_no_agent(db, client):
    client().commit("done")
    working = client().begin().hold("open", "d")
    result = ledger("install", db.admin_dsn)
    assert (result.exit_code, result.output[:10]) == (0, "Up to date")
    working.execute("COMMIT")
    assert db.column("SELECT key FROM pgguard.markers ORDER BY 1") == ["done", "open"]


def test_of_concurrent_installs_one_creates_the_ledger(db):
    db.execute(f"ALTER DATABASE {db.name} SET default_transaction_isolation = serializable")
    connections = [db.connect("postgres") for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(install, connections)) == [0, 3, 3, 3]
    assert db.column("TABLE pgguard.ledger_version") == [3]


def test_an_ordinary_role_can_own_the_ledger(db):
    owner = db.create_role()
    db.execute(f"CREATE SCHEMA pgguard AUTHORIZATION {owner}")
    result = ledger("install", db.dsn_for(owner))
    assert result.exit_code == 0
    assert f"Its owner, {owner}, can change markers" in result.output
    assert Client(db.connect()).claim("k") == CLAIMED


@pytest.mark.parametrize(
    ("arrangement", "complaint"),
    [
        ("CREATE SCHEMA pgguard AUTHORIZATION agent", 'schema pgguard belongs to the role "agent"'),
        (
            "CREATE SCHEMA pgguard; GRANT ALL ON SCHEMA pgguard TO agent; SET LOCAL ROLE agent;"
            "CREATE VIEW pgguard.ledger_version AS SELECT 1 AS version",
            'view pgguard.ledger_version belongs to the role "agent"',
        ),
        (
            "CREATE SCHEMA pgguard CREATE TABLE notes ()",
            "not a ledger: it holds table pgguard.notes",
        ),
    ],
)
def test_a_schema_that_someone_else_prepared_is_refused(db, arrangement, complaint):
    db.execute(arrangement)
    result = ledger("install", db.admin_dsn)
    assert result.exit_code == 1
    assert complaint in result.stderr
    assert db.value("SELECT to_regclass('pgguard.markers')") is None


@pytest.mark.parametrize("action", ["install", "prune"])
def test_a_newer_ledger_is_left_alone(db, client, action):
    client().commit("k")
    age(db, "1 year")
    db.execute("UPDATE pgguard.ledger_version SET version = 4")
    result = ledger(action, db.admin_dsn)
    assert result.exit_code == 1
    assert "format version 4" in result.stderr
    assert db.column("SELECT key FROM pgguard.markers") == ["k"]


def test_pruning_frees_only_old_keys_and_digests(db, client):
    agent = client().commit("old", "old").commit(digest="repeated")
    age(db, "3 days")
    agent.commit("new", "repeated", override=True)
    assert "0 for keys, 0 for duplicates" in ledger("prune", db.admin_dsn).output
    result = ledger("prune", db.admin_dsn, "--older-than", "2d")
    assert "older than 2d: 1 for keys, 2 for duplicates" in result.output
    assert agent.claim("old") == agent.claim_duplicate("old") == ("claimed", None)
    assert agent.claim("new") == agent.claim_duplicate("repeated") == ("already_applied", "receipt")


def test_pruning_commits_batch_by_batch(db, client):
    client().execute(f"{claim_sql('n::text')} FROM generate_series(1, 25) AS n")
    age(db, "1 day")
    db.execute("""
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''stop''; END';
        CREATE TRIGGER fail BEFORE DELETE ON pgguard.markers
            FOR EACH ROW WHEN (OLD.key = '25') EXECUTE FUNCTION fail();
        UPDATE pgguard.markers SET recorded_at = recorded_at + interval '1s' WHERE key = '25'
    """)
    with pytest.raises(psycopg.Error, match="stop"):
        prune(db.connect("postgres"), 60, batch=10)
    db.execute("DROP TRIGGER fail ON pgguard.markers")
    assert prune(db.connect("postgres"), 60, batch=2)["keys"] == 5


def test_pruning_names_what_stops_it(db):
    assert "pgguard ledger install" in ledger("prune", db.admin_dsn).stderr
    db.install_ledger()
    assert "as the ledger's owner" in ledger("prune", db.dsn).stderr
    writer = db.create_role("IN ROLE pg_read_all_data, pg_write_all_data")
    assert "as the ledger's owner" in ledger("prune", db.dsn_for(writer)).stderr
    result = ledger("prune", db.admin_dsn, "--older-than", "30")
    assert result.exit_code == 2
    assert "a number and a unit" in result.stderr
