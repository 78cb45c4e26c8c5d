"""An undo leaves no sequence behind the rows that it restores."""

import pytest

from pgguard.schema import admin
from pgguard.undo import history, runner
from support.journal import Journaled, add_approver, undo, watch

SERIAL = "CREATE TABLE s (id serial PRIMARY KEY)"
STATE = "SELECT last_value, is_called FROM s_id_seq"


def wiped(db, definition, start=1, install=True):
    """The receipt of deleting three rows, after which the sequence began again."""
    db.execute(definition + "; INSERT INTO s DEFAULT VALUES" * 3)
    watch(db, installs=install)
    receipt = Journaled(db.connect()).commit("DELETE FROM s")
    db.execute(f"SELECT setval('s_id_seq', {start}, false)")
    return receipt["id"]


@pytest.mark.parametrize(
    ("definition", "start", "upcoming"),
    [
        (SERIAL, 1, 4),
        (SERIAL, 50, 50),
        (f"{SERIAL}; SELECT setval('s_id_seq', 500000)", 1, 500004),
        ("CREATE TABLE s (id int GENERATED ALWAYS AS IDENTITY (INCREMENT -2))", -1, -7),
        ("CREATE SEQUENCE s_id_seq; CREATE TABLE s (id numeric DEFAULT nextval('s_id_seq'))", 3, 4),
        (
            "CREATE TABLE s (id int GENERATED ALWAYS AS IDENTITY) PARTITION BY LIST (id);"
            "CREATE TABLE s1 PARTITION OF s DEFAULT",
            1,
            4,
        ),
    ],
)
def test_an_undo_moves_a_sequence_forward_and_a_plan_does_not(db, definition, start, upcoming):
    receipt = wiped(db, definition, start)
    connection = db.connect("postgres")
    assert runner.plan(connection, [history.find(connection, receipt)]).state == "ready"
    assert db.rows(STATE) == [(start, False)]
    assert undo(db, receipt).state == "undone"
    assert db.value("INSERT INTO s DEFAULT VALUES RETURNING id") == upcoming


def test_a_privilege_on_the_sequence_is_needed_only_if_it_is_behind(db):
    ledger = db.create_role()  # which cannot act as the table's owner
    db.execute(f"CREATE SCHEMA pgguard AUTHORIZATION {ledger}")
    admin.install(db.connect(ledger))
    receipt = wiped(db, SERIAL, install=False)
    approver = db.create_role()
    add_approver(db, approver)
    db.execute(f"GRANT ALL ON s TO {approver}; GRANT SELECT ON s_id_seq TO {approver}")
    (conflict,) = undo(db, receipt, user=approver).conflicts
    assert str(conflict) == (
        "public.s_id_seq: it is behind a restored value, and moving it needs UPDATE on it"
    )
    assert db.rows("TABLE s") == []
    db.execute("SELECT setval('s_id_seq', 3)")
    assert undo(db, receipt, user=approver).state == "undone"
