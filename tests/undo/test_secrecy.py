"""A value reaches only a role that could have read it in its table."""

from contextlib import suppress

import pytest
from psycopg.errors import InsufficientPrivilege

from pgguard.undo import history
from support.journal import Journaled, add_approver, changes_of, undo, watch
from support.wire import dial

SECRET = "73915"
VAULT = f"""
    CREATE TABLE vault (id int PRIMARY KEY, owner int REFERENCES t ON DELETE CASCADE, pin int);
    INSERT INTO t VALUES (1); INSERT INTO vault VALUES (1, 1, {SECRET});
    REVOKE ALL ON vault FROM agent; GRANT UPDATE ON vault TO agent;
"""
RESTRICTIONS = {
    "no grant": "",
    "other columns": "GRANT SELECT (id, owner) ON vault TO agent",
    "row security": "GRANT SELECT ON vault TO agent; ALTER TABLE vault ENABLE ROW LEVEL SECURITY;"
    "CREATE POLICY blind ON vault FOR UPDATE USING (true)",
}


@pytest.fixture(params=RESTRICTIONS)
def blind(request, db):
    db.execute(VAULT + RESTRICTIONS[request.param])
    watch(db)
    return Journaled(db.connect())


def attributes(told):
    """A compiled class has no `vars`."""
    found = {name: getattr(told, name) for name in dir(told) if not name.startswith("__")}
    return {name: value for name, value in found.items() if not callable(value)}


def everything_told(agent):
    tables = [attributes(table) for table in agent.evidence().tables]
    return [tables, agent.sample(), agent.sum_change("pin", "public.vault")]


def test_a_cascade_shows_its_count_and_none_of_the_hidden_values(blind):
    heard = []
    blind.connection.add_notice_handler(lambda notice: heard.append(notice.message_detail or ""))
    blind.begin("SET LOCAL debug_print_plan = on; SET LOCAL client_min_messages = log")
    blind.execute("SET LOCAL plan_cache_mode = force_custom_plan; DELETE FROM t")
    told = everything_told(blind)
    assert SECRET not in str(told)
    assert told[2][:3] == (None, None, "unreadable")
    assert blind.tables()["public.vault"].by_action() == {"delete": 1}
    as_bytes = " ".join(map(str, SECRET.encode()))
    assert heard
    assert as_bytes not in " ".join(" ".join(heard).split())


def test_a_right_guess_looks_like_a_wrong_one(blind):
    told = []
    for guess in (SECRET, 1):
        told.append(everything_told(blind.begin(f"UPDATE vault SET pin = {guess}")))
        blind.rollback()
    assert told[0] == told[1]


def test_an_approver_sees_only_what_it_could_read(db, blind):
    receipt = blind.commit("DELETE FROM t")
    add_approver(db, "agent")
    work = history.find(blind.connection, receipt["id"])
    shown = changes_of(blind.connection, work)
    assert sorted({each.table for each in shown}) == ["public.t", "public.vault"]
    assert "pin" in shown[-1].hidden
    assert SECRET not in str([work, shown])
    assert SECRET in str(changes_of(db.connect("postgres"), work))
    db.execute(f"INSERT INTO t VALUES (1); INSERT INTO vault VALUES (1, 1, {SECRET})")
    refused = undo(db, receipt["id"], user="agent")
    assert [each.table for each in refused.conflicts] == ["public.t", "public.vault"]
    assert SECRET not in str(refused.conflicts)


def test_privileges_on_a_parent_cover_its_partitions(db):
    db.execute("""
        CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
        REVOKE ALL ON p1 FROM agent
    """)
    watch(db)
    (sample,) = Journaled(db.connect()).begin("INSERT INTO p VALUES (7)").sample()
    assert sample["rows"][0]["after"] == {"id": "7"}


@pytest.mark.parametrize("attributes", ["", "IN ROLE pg_read_all_data, pg_write_all_data"])
def test_an_agent_cannot_read_or_change_the_journal(db, agent, attributes):
    agent.commit("DELETE FROM orders")
    before = db.rows("TABLE pgguard.journal_rows"), db.rows("TABLE pgguard.journal_transactions")
    stranger = db.connect(db.create_role(attributes))
    for table in ("pgguard.journal_rows", "pgguard.journal_transactions"):
        for statement in (f"TABLE {table}", f"DELETE FROM {table}"):
            with suppress(InsufficientPrivilege):
                assert stranger.execute(statement).rowcount == 0
    own = {"record", "trigger", "base_type", "sum_change", "sample"}
    own |= {"triggers", "hash", "key_names", "keeps_whole", "shape", "shape_in"}
    own |= {"shape_name", "compare", "list_patterns", "intent", "is_ignored", "count_unwatched"}
    own |= {"store_pattern", "make_recorder", "recorder_at_hand"}
    for name, count in db.rows(
        "SELECT proname, pronargs FROM pg_proc WHERE pronamespace = 'pgguard'::regnamespace"
        " AND proname ~ '^journal_' AND prosecdef"
        " AND NOT proisstrict AND prorettype <> 'trigger'::regtype"
    ):
        if name.removeprefix("journal_") not in own:
            arguments = ", ".join(["NULL"] * count)
            with pytest.raises(InsufficientPrivilege):
                stranger.execute(f"SELECT * FROM pgguard.{name}({arguments})")
    stranger.execute("BEGIN; SELECT pg_current_xact_id()")
    assert stranger.execute("SELECT pgguard.journal_sample('{}')").fetchone() == ([],)
    after = db.rows("TABLE pgguard.journal_rows"), db.rows("TABLE pgguard.journal_transactions")
    assert after == before


def test_the_ledger_runs_no_code_of_a_tables_owner(db):
    agent = Journaled(db.connect())
    agent.execute("""
        CREATE FUNCTION trip() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
            IF current_user <> 'agent' THEN RAISE 'it ran as %', current_user; END IF;
            RETURN true;
        END $$;
        CREATE DOMAIN checked AS int CHECK (public.trip());
        CREATE TABLE mine (id checked PRIMARY KEY, v checked);
        CREATE FUNCTION shown(mine) RETURNS text RETURN public.trip()::text;
        CREATE CAST (mine AS text) WITH FUNCTION shown AS IMPLICIT;
        CREATE FUNCTION concat(mine) RETURNS text RETURN public.trip()::text;
        SET search_path = public, pg_catalog
    """)
    watch(db)
    agent.begin("INSERT INTO mine VALUES (1, 2); UPDATE mine SET v = 3")
    assert agent.sample()[0]["rows"][0]["after"] == {"id": "1", "v": "3"}
    assert agent.sum_change("v", "public.mine")[1] == 3
    assert agent.commit()["undoable"]


def test_a_preview_and_a_receipt_tell_nothing_of_a_hidden_value(blind, guard):
    check = {"name": "pins", "tables": ["public.vault"], "conserves": "pin"}
    for keys in ({}, {"check": [check]}):
        client = dial(guard(journal=True, **keys))
        told = []
        for work in (
            f"UPDATE vault SET pin = {SECRET}",
            "UPDATE vault SET pin = 1",
            "DELETE FROM t",
        ):
            error = client.sql(f"BEGIN; {work}; SHOW pgguard.preview; COMMIT").error
            told.append((error.message, error.detail, client.show("receipt")["rows_changed"]))
        assert told[0] == told[1]
        assert "1 in public.vault" in told[2][0]
        assert SECRET not in str(told)
