"""`pgguard journal ignore`: logs and audit trails are never recorded, and bar no undo."""

import psycopg
import pytest

from support.journal import Proxied, watch

AUDITED = """
    CREATE TABLE t_log (id int, what text);
    GRANT ALL ON t_log TO agent;
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO public.t_log VALUES (NEW.id, TG_OP); RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER INSERT OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION audit()
"""
IGNORE = "SELECT pgguard.journal_store_pattern('ignore', '*', '*_log')"


def test_an_ignored_table_is_no_bar_to_an_undo(db, guard):
    watch(db, "t")
    db.execute(AUDITED)
    agent = Proxied(guard(journal=True).connect())
    assert agent.commit("INSERT INTO t VALUES (1)")["why_not"] == "public.t_log is not watched"
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="owner or an approver"):
        db.connect().execute(IGNORE)
    db.execute(IGNORE)
    assert agent.commit("INSERT INTO t VALUES (2)")["undoable"]
