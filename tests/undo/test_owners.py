"""An undo writes as each table's owner, and only what the journal holds. None is a superuser."""

from types import SimpleNamespace

import psycopg
import pytest
from psycopg.types.json import Jsonb

from pgguard.schema import admin
from pgguard.undo import history
from pgguard.undo.model import UndoError
from support.journal import Journaled, add_approver, undo

TABLES = """
    CREATE TABLE app.people (id serial PRIMARY KEY, secret text UNIQUE, pet int);
    INSERT INTO app.people (secret) VALUES ('s-one'), ('s-two');
    CREATE FUNCTION app.stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER stamp BEFORE INSERT ON app.people FOR EACH ROW EXECUTE FUNCTION app.stamp();
    ALTER TABLE app.people ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY agents ON app.people TO agent USING (true);
    GRANT USAGE ON SCHEMA app TO agent; GRANT ALL ON app.people TO agent
"""
PEOPLE = "SELECT secret FROM app.people ORDER BY id"
LEFT_BEHIND = """
    SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
    UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = pg_my_temp_schema()
"""


@pytest.fixture
def site(db, cli):
    """The approver has no privilege on any table."""
    owner, approver = db.create_role(), db.create_role()
    ledger = db.create_role(f"IN ROLE {owner}, agent")
    db.execute(
        f"CREATE SCHEMA app AUTHORIZATION {owner}; CREATE SCHEMA pgguard AUTHORIZATION {ledger}"
    )
    db.connect(owner).execute(TABLES)
    admin.install(db.connect(ledger))
    assert cli("journal", "watch", "app.*", "t", user=ledger).exit_code == 0
    add_approver(db, approver)
    agent = Journaled(db.connect())
    return SimpleNamespace(owner=owner, ledger=ledger, approver=approver, agent=agent)


def test_an_approver_undoes_what_it_neither_owns_nor_may_read(db, site, cli):
    receipt = site.agent.commit("DELETE FROM app.people")["id"]
    db.execute("INSERT INTO app.people VALUES (9, 's-two'); SELECT setval('app.people_id_seq', 1)")
    refused = cli("undo", receipt, "--yes", "--json", user=site.approver).stdout
    assert ("people_secret_key" in refused, "s-two" in refused) == (True, False)
    db.execute("DELETE FROM app.people")
    assert undo(db, receipt, user=site.approver).receipt["by"] == site.approver
    assert db.column(PEOPLE) == ["s-one", "s-two"]
    assert db.value("SELECT nextval('app.people_id_seq')") == 3
    assert db.value("SELECT relforcerowsecurity FROM pg_class WHERE relname = 'people'")


def test_each_owners_code_runs_as_that_owner_and_foreign_keys_may_cross_both_ways(db, site, cli):
    db.connect().execute("""
        CREATE FUNCTION is_agent() RETURNS boolean LANGUAGE sql RETURN current_user = 'agent';
        CREATE TABLE pets (id int PRIMARY KEY CHECK (is_agent()), keeper int REFERENCES app.people);
        INSERT INTO pets VALUES (1, 1); UPDATE app.people SET pet = 1
    """)
    db.execute("ALTER TABLE app.people ADD FOREIGN KEY (pet) REFERENCES pets")
    cli("journal", "watch", "pets", user="agent")
    receipt = site.agent.commit("WITH gone AS (DELETE FROM pets) DELETE FROM app.people")["id"]
    assert undo(db, receipt, user=site.approver).state == "undone"
    assert (db.column(PEOPLE), db.rows("TABLE pets")) == (["s-one", "s-two"], [(1, 1)])


def test_where_the_ledger_cannot_be_the_owner_the_callers_own_privileges_count(db, site):
    receipts = [site.agent.commit(f"INSERT INTO t VALUES ({n})")["id"] for n in (1, 2)]
    people = site.agent.commit("DELETE FROM app.people")["id"]
    db.execute(f"REVOKE agent, {site.owner} FROM {site.ledger}")
    with pytest.raises(UndoError, match=f"GRANT agent TO {site.ledger}"):
        undo(db, *receipts, user=site.approver)
    db.execute(f"GRANT ALL ON t TO {site.approver}")
    assert (undo(db, *receipts, user=site.approver).state, db.ids()) == ("undone", [])
    db.execute(f"GRANT {site.owner} TO {site.approver}")
    assert undo(db, people, user=site.approver).state == "undone"


def test_the_call_leaves_an_approver_nothing_to_write_with(db, site):
    receipt = site.agent.commit("DELETE FROM app.people")["id"]
    connection = db.connect(site.approver)
    choices = Jsonb({history.find(connection, receipt).id: {"keep": {}, "others": []}})
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="may not read the journal"):
        site.agent.execute("SELECT pgguard.undo(%s, false, '{}', true)", [choices])
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        connection.execute("SELECT pgguard.undo_lend(%s::regrole)", [site.owner])
    connection.execute("CREATE TEMP TABLE pgguard_undo_rows (before text[])")
    with pytest.raises(psycopg.errors.DuplicateTable):
        connection.execute("SELECT pgguard.undo(%s, false, '{}', true)", [choices])
    connection.execute("DISCARD TEMP; BEGIN")
    connection.execute("SELECT pgguard.undo(%s, false, '{}', true)", [choices])
    assert connection.execute(LEFT_BEHIND).fetchall() == []
    with pytest.raises(psycopg.Error, match="because it has been"):
        connection.execute("SELECT pgguard.undo(%s, false, '{}', true)", [choices])


def test_rows_that_an_agents_own_trigger_had_recorded_are_not_written(db, site):
    """The trigger records an insert and skips it, so that an undo would delete the real row."""
    db.connect().execute("""
        CREATE TRIGGER forged BEFORE INSERT ON app.people
        FOR EACH ROW EXECUTE FUNCTION pgguard.journal_record()
    """)
    site.agent.begin("INSERT INTO app.people VALUES (1, 's-one')")
    counts = Jsonb([[db.value("SELECT 'app.people'::regclass::oid"), [1, 0, 0], False]])
    site.agent.execute("""SELECT pgguard.seal(NULL, NULL, '{"id": "forged"}', %s, 1)""", [counts])
    site.agent.execute("COMMIT")
    assert "may hold false ones" in str(undo(db, "forged", user=site.approver).conflicts[0])
    assert db.column(PEOPLE) == ["s-one", "s-two"]


def test_a_tables_code_cannot_redirect_the_ledgers_search_path(db, site):
    receipt = site.agent.commit("INSERT INTO t VALUES (1)")["id"]
    redo = undo(db, receipt).receipt["id"]
    db.connect().execute("""
        CREATE FUNCTION stray() RETURNS boolean LANGUAGE sql AS
            $$SELECT set_config('search_path', 'public', false) <> ''$$;
        ALTER TABLE t ADD CHECK (stray())
    """)
    assert (undo(db, redo, user=site.approver).state, db.ids()) == ("conflict", [])
