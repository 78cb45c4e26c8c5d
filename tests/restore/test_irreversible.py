"""Data that cannot be brought back is lost only if the policy allows it, or a person was told."""

import psycopg
import pytest

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Profile
from pgguard.policy.review.explain import explain_text
from support.approvals import Desk, request_in
from support.journal import Proxied, watch

SETUP = """
    CREATE EXTENSION lo;
    SET ROLE agent;
    CREATE TABLE loose AS SELECT generate_series(1, 3) AS id;
    CREATE TABLE state AS SELECT 1 AS id;
    CREATE TABLE files (id int PRIMARY KEY, body lo);
    CREATE TRIGGER manage BEFORE DELETE ON files FOR EACH ROW EXECUTE FUNCTION lo_manage(body);
    INSERT INTO files VALUES (1, lo_from_bytea(424242, 'precious'));
    RESET ROLE
"""
LOSING = {
    "UPDATE loose SET id = 9 WHERE id = 1": "old values in public.loose",
    "WITH d AS (DELETE FROM loose WHERE id = 1) SELECT": "public.loose is not watched",
    "UPDATE items SET n = 1 WHERE id = 1; INSERT INTO loose VALUES (4)": "values in public.items",
    "UPDATE items SET n = 1 WHERE id = 1; CREATE TABLE more ()": "old values in public.items",
    "SELECT lo_unlink(424242)": "large objects",
    "SELECT lo_put(424242, 0, 'x')": "large objects",
    "DELETE FROM files WHERE id = 1": "large objects",
    "DO $$ BEGIN DROP TABLE items; END $$": "the rows of public.items",
    "DO $$ BEGIN TRUNCATE items; END $$": "the rows of public.items",
    "ALTER TABLE items ADD m serial; DO $$ BEGIN TRUNCATE items; END $$": "rows of public.items",
    "DO $$ BEGIN ALTER TABLE items DROP n; END $$": "the values of public.items.n",
}
HARMLESS = [
    "UPDATE items SET n = 1 WHERE id = 1",
    "INSERT INTO loose VALUES (4)",
    "UPDATE loose SET id = 0 WHERE id < 0",
    "UPDATE state SET id = 2; CREATE INDEX ON items (n)",
    "ALTER TABLE items ADD m int; UPDATE items SET m = id",
    "CREATE TABLE fresh AS SELECT 1 AS id; UPDATE fresh SET id = 2",
    "CREATE TEMP TABLE mine AS SELECT 1; DELETE FROM mine; DROP TABLE mine",
    "SELECT lo_from_bytea(0, 'new')",
]


@pytest.fixture
def desk(db):
    desk = Desk(db, 20)
    db.execute(SETUP)
    watch(db, "items", "files")
    return desk


def test_only_work_that_loses_data_is_refused(db, desk, guard):
    proxy = guard(journal=True, irreversible="refuse", autocommit_tables=["public.state"])
    agent = Proxied(proxy.connect())
    for work, named in LOSING.items():
        with pytest.raises(psycopg.errors.InsufficientPrivilege) as refusal:
            agent.commit(work)
        assert "pgguard[irreversible]" in str(refusal.value), work
        assert named in str(refusal.value), work
        agent.rollback()
    assert db.value("SELECT lo_get(424242)") == b"precious"
    assert (desk.total(), db.value("SELECT sum(id) FROM loose")) == (0, 6)
    for work in HARMLESS:
        assert agent.commit(work)["outcome"] == "committed", work


def test_a_request_and_its_receipt_say_what_is_lost(db, desk, guard):
    agent = Proxied(guard(journal=True, irreversible="approve").connect())
    with pytest.raises(psycopg.Error) as held:
        agent.commit("DELETE FROM loose WHERE id < 3")
    agent.rollback()
    request = desk.find(request_in(str(held.value)))
    [loss] = request.losses
    assert (loss["what"], loss["count"]) == ("delete rows of public.loose", 2)
    assert (loss["back_by"], loss["why_not"]) == (None, "public.loose is not watched")
    desk.approve(request.id)
    receipt = agent.commit("DELETE FROM loose WHERE id < 3")
    assert (receipt["losses"], receipt["restorable"]) == ([loss], False)
    assert db.column("TABLE loose") == [3]


def test_an_approval_of_undoable_work_does_not_cover_its_loss(db, desk, guard):
    proxy = guard(journal=True, irreversible="approve", destructive="approve")
    agent = Proxied(proxy.connect())
    with pytest.raises(psycopg.Error) as held:
        agent.commit("DELETE FROM items")
    agent.rollback()
    request = desk.find(request_in(str(held.value)))
    assert [(each["count"], each["back_by"]) for each in request.losses] == [(20, "undo")]
    desk.approve(request.id)
    db.execute("ALTER TABLE items DISABLE TRIGGER USER")
    with pytest.raises(psycopg.Error, match="it is irreversible"):
        agent.commit("DELETE FROM items")
    assert db.value("SELECT count(*) FROM items") == 20


def test_explain_says_what_the_text_can_tell():
    rules = Rules(Profile(name="p", journal=True, irreversible="refuse"))
    unlink, update = explain_text(rules, b"SELECT lo_unlink(1); UPDATE t SET id = 1", True)
    assert (unlink.verdict, unlink.rule) == ("refused", "irreversible")
    assert update.verdict == "allowed"
    assert "not watched" in update.reason
