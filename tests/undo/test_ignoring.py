"""`pgguard journal ignore`: logs and audit trails are never recorded, and bar no undo."""

import json

import pytest

from support.journal import Proxied, undo

AUDITED = """
    CREATE TABLE t_log (id int, what text);
    GRANT ALL ON t_log TO agent;
    CREATE FUNCTION note(id int, what text) RETURNS void LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO public.T_LOG VALUES (id, what); END $$;
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM public.note(NEW.id, TG_OP); RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION audit()
"""


@pytest.fixture(autouse=True)
def audited(db, cli):
    db.install_ledger()
    db.execute(AUDITED)
    assert cli("journal", "watch", "t").exit_code == 0


def state(cli, name):
    tables = json.loads(cli("journal", "status", "--json").stdout)["tables"]
    return next(each["state"] for each in tables if each["name"] == f"public.{name}")


def findings(cli):
    found = json.loads(cli("doctor", "--json", user="agent").stdout)["findings"]
    return {each["id"]: each["objects"] for each in found}


def test_an_ignored_trail_bars_no_undo_and_outlasts_it(db, guard, cli):
    agent = Proxied(guard(journal=True).connect())
    assert agent.commit("INSERT INTO t VALUES (1)")["why_not"] == "public.t_log is not watched"
    assert "Now" not in cli("journal", "ignore", "*_log").stdout
    undo(db, agent.commit("INSERT INTO t VALUES (2)")["id"])
    assert (db.ids(), db.column("SELECT id FROM t_log")) == ([1], [1, 2])


def test_the_doctor_names_a_triggers_trail_until_it_is_ignored(cli):
    named = ["public.t_log (by the trigger audit on public.t)"]
    assert findings(cli)["unwatched_trigger_tables"] == named
    cli("journal", "watch", "t_log")
    assert findings(cli)["watched_audit_tables"] == named
    assert "Now ignored: public.t_log" in cli("journal", "ignore", "t_log").stdout
    assert "t_log" not in str([v for k, v in findings(cli).items() if "watched" in k])


def test_a_table_stays_ignored_until_it_is_watched_by_its_name(cli):
    cli("journal", "ignore", "*_log")
    assert "Still ignored: public.t_log" in cli("journal", "watch", "public.*").stdout
    cli("journal", "watch")
    assert state(cli, "t_log") == "ignored"
    cli("journal", "watch", "t_log")
    assert state(cli, "t_log") == "watched"


def test_owning_a_table_is_not_enough_to_have_it_ignored_or_to_lift_that(db, cli):
    db.execute("ALTER TABLE t_log OWNER TO agent")
    refused = cli("journal", "ignore", "t", user="agent")
    assert (refused.exit_code, state(cli, "t")) == (1, "watched")
    assert "only the ledger's owner or an approver" in refused.stderr
    cli("journal", "ignore", "t_log")
    cli("journal", "watch", "t_log", user="agent")
    assert state(cli, "t_log") == "ignored"
