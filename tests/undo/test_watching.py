"""`pgguard journal`, and what the doctor says of it."""

import json

import pytest

from pgguard.doctor.journal import examine_journal
from support import release
from support.journal import Journaled, watch

PARTITIONED = """
    CREATE TABLE "Events" (day int) PARTITION BY LIST (day);
    CREATE SCHEMA parts; CREATE TABLE parts.one PARTITION OF "Events" FOR VALUES IN (1)
"""


def states(cli):
    tables = json.loads(cli("journal", "status", "--json").stdout)["tables"]
    return {each["name"]: each["state"] for each in tables if each["state"] != "unwatched"}


def test_watching_again_picks_up_new_partitions_and_mends_triggers(db, cli):
    db.install_ledger()
    db.execute(PARTITIONED)
    assert cli("journal", "watch", "public.Events", "t").exit_code == 0
    db.execute("""
        CREATE TABLE parts.two PARTITION OF "Events" FOR VALUES IN (2);
        ALTER TABLE t DISABLE TRIGGER USER
    """)
    assert states(cli) == {"parts.one": "watched", "parts.two": "watched", "public.t": "broken"}
    assert "3 of 3 matching tables" in cli("journal", "watch", "Events", "t").stdout
    assert set(states(cli).values()) == {"watched"}
    assert cli("journal", "unwatch", "parts.*").exit_code == 0
    assert states(cli) == {"public.t": "watched"}
    assert "watched    public.t\n" in cli("journal", "status").stdout


def test_print_changes_nothing_and_gives_sql_that_works(db, cli):
    db.install_ledger()
    printed = cli("journal", "watch", "t", "--print").stdout
    assert states(cli) == {}
    db.connect().execute(printed)
    assert states(cli) == {"public.t": "watched"}


def test_a_busy_table_or_a_strangers_is_skipped_and_named(db, cli):
    db.install_ledger()
    db.execute("CREATE TABLE theirs ()")
    db.connect().execute("BEGIN; INSERT INTO t VALUES (1)")
    result = cli("journal", "watch", "t*", "accounts", "--lock-timeout", "50ms", user="agent")
    assert result.exit_code == 1
    assert "public.t: another transaction is using it" in result.stderr
    assert "public.theirs: only its owner" in result.stderr
    assert "public.accounts" in states(cli)


def test_watching_names_what_is_missing(db, cli):
    assert "has no ledger" in cli("journal", "watch", "t").stderr
    release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    for command in (["journal", "watch", "t"], ["undo", "r-1"]):
        assert "`pgguard ledger install` upgrades it" in cli(*command).stderr
    db.install_ledger()
    assert "no table matches tt" in cli("journal", "watch", "t", "tt").stderr
    assert states(cli) == {}


@pytest.mark.parametrize(
    "events",
    [
        "INSERT ON t FOR EACH ROW WHEN ({})",
        "INSERT OR UPDATE OR DELETE ON t FOR EACH ROW WHEN (false)",
    ],
)
def test_a_trigger_that_would_miss_rows_is_not_taken_for_ours(db, events):
    db.install_ledger()
    events = events.format("current_setting('pgguard.journal', true) IS NOT NULL")
    db.execute(
        f"CREATE TRIGGER pgguard_journal AFTER {events} EXECUTE FUNCTION pgguard.journal_record()"
    )
    assert not Journaled(db.connect()).commit("INSERT INTO t VALUES (1)")["undoable"]


def test_installing_again_waits_for_no_journaled_transaction(db, agent):
    agent.begin("DELETE FROM orders").gather()
    db.install_ledger()
    assert agent.commit("INSERT INTO t VALUES (1)")["undoable"]


def test_the_doctor_lists_what_a_role_can_change_unrecorded(db, cli):
    def findings(journaled):
        connection = db.connect(role)
        with connection.transaction():
            connection.execute("SET LOCAL search_path = pg_catalog")
            return {f.id: f.objects for f in examine_journal(connection, role, "db", journaled)}

    role = db.create_role()
    db.execute(
        f"CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE); GRANT DELETE ON t TO {role}"
    )
    assert (findings(True), findings(None)) == ({"journal_missing": ["db"]}, {})
    db.install_ledger()
    assert (findings(True), findings(None)) == (
        {"unwatched_tables": ["public.child", "public.t"]},
        {},
    )
    watch(db, "t")
    assert (findings(None), findings(False)) == ({"unwatched_tables": ["public.child"]}, {})
    db.execute("ALTER TABLE t DISABLE TRIGGER USER")
    assert findings(True)["journal_trigger_broken"] == ["public.t"]
    assert "unwatched_tables" in cli("doctor", user=role).stdout


@pytest.mark.parametrize("tag", ["ALTER TABLE", "CREATE TRIGGER"])
@pytest.mark.parametrize("code", ["feature_not_supported", "insufficient_privilege", "TS101"])
def test_a_table_that_rejects_the_trigger_is_named_and_the_rest_are_watched(db, cli, tag, code):
    db.install_ledger()
    db.execute(f"""
        CREATE TABLE hyper ();
        CREATE FUNCTION reject() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            IF current_query() ~ 'hyper' THEN
                RAISE 'not on a hypertable' USING ERRCODE = '{code}';
            END IF;
        END $$;
        CREATE EVENT TRIGGER reject ON ddl_command_start WHEN TAG IN ('{tag}')
            EXECUTE FUNCTION reject()
    """)
    result = cli("journal", "watch", "hyper", "t")
    assert (result.exit_code, result.stderr) == (1, "Skipped public.hyper: not on a hypertable.\n")
    assert states(cli) == {"public.t": "watched"}
