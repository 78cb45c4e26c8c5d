"""A copy is out of its maker's reach, and a restore lends nobody the restorer's rights."""

import psycopg
import pytest

from pgguard.undo.model import UndoError

PRIVATE = (
    "CREATE TABLE private (id int PRIMARY KEY, secret text); INSERT INTO private VALUES (1, 's')"
)


def test_an_agent_cannot_read_change_or_make_a_copy(db, site):
    site.set_up(PRIVATE)
    receipt = site.commit("DROP TABLE private")
    [(holder, relation)] = db.rows("SELECT holder, relation FROM pgguard.kept_rows")
    for statement in [
        "TABLE pgguard.kept_rows",
        "DELETE FROM pgguard.kept_steps",
        f"SELECT pgguard.restore_begin('{holder}')",
        f"SELECT pgguard.restore_rows(1, {relation}, false)",
        "SELECT pgguard.kept_seal('{}', 'sealed')",
        "SELECT pgguard.kept_add(gen_random_uuid(), 1, 1, '{(2)}')",
        "SELECT pgguard.keep('sealed', '{\"steps\": []}', '{}')",
    ]:
        for send in site.owner.execute, site.commit:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                send(statement)
    site.restore(receipt)
    assert db.rows("TABLE private") == [(1, "s")]


def test_a_table_returns_with_its_row_security_or_not_at_all(db, site):
    site.set_up(f"""{PRIVATE};
        CREATE FUNCTION admits() RETURNS boolean LANGUAGE sql RETURN false;
        CREATE POLICY p ON private AS RESTRICTIVE USING (admits());
        ALTER TABLE private ENABLE ROW LEVEL SECURITY
    """)
    receipt = site.commit("DROP TABLE private")
    db.execute("DROP FUNCTION admits")
    with pytest.raises(UndoError, match="with its row security, or not at all"):
        site.restore(receipt)
    assert db.value("SELECT to_regclass('private')") is None


def test_a_definitions_code_runs_as_its_owner_and_as_no_approver(db, site):
    site.set_up(f"""{PRIVATE};
        CREATE TABLE seen (who text, approves boolean, can_reset boolean);
        CREATE FUNCTION look() RETURNS boolean LANGUAGE plpgsql AS $$
        DECLARE
            can_reset boolean := true;
        BEGIN
            BEGIN
                RESET ROLE;
            EXCEPTION WHEN insufficient_privilege THEN
                can_reset := false;
            END;
            INSERT INTO public.seen VALUES (current_user, pgguard.is_approver(), can_reset);
            RETURN true;
        END $$;
        ALTER TABLE private ADD CHECK (look());
        DELETE FROM seen
    """)
    site.restore(site.commit("DROP TABLE private"), "postgres")
    assert db.rows("TABLE seen") == [("agent", False, False)]


def test_a_trigger_that_is_left_to_fire_at_the_commit_stops_the_restore(db, site):
    site.set_up(f"""{PRIVATE};
        CREATE TABLE later (n int);
        CREATE FUNCTION again() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            IF session_user <> 'agent' THEN
                SET CONSTRAINTS ALL DEFERRED;
                INSERT INTO public.later SELECT NEW.n + 1 WHERE NEW.n < 0;
            END IF;
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER again AFTER INSERT ON later INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION again();
        CREATE FUNCTION note() RETURNS boolean LANGUAGE sql
        AS 'INSERT INTO public.later VALUES (-1000) RETURNING true';
        ALTER TABLE private ADD CHECK (note())
    """)
    with pytest.raises(UndoError, match="pending trigger events"):
        site.restore(site.commit("DROP TABLE private"))
