"""No rollback of pgguard's leaves a sequence below the rows that it brings back."""

import pytest
from session.common import refused, transact

from support.journal import watch
from support.wire import Sync, X, dial

WIPE = "DELETE FROM things WHERE id > 0"
RESETS = [
    "SELECT setval('things_id_seq', 1, false)",
    "SELECT pg_catalog.setval(pg_get_serial_sequence('things', 'id'), coalesce(max(id), 1), false)"
    " FROM things",
    "SELECT setval(oid, 1, false) FROM pg_class WHERE relname = 'things_id_seq'",
    "DO $$ BEGIN PERFORM SETVAL('public.things_id_seq'::regclass, 1, false); END $$",
    "DO $$ BEGIN EXECUTE format('SELECT setval(%L, 1, false)', 'things_id_seq'); END $$",
]


@pytest.fixture(autouse=True)
def _things(db):
    db.execute("""
        CREATE TABLE things (id serial PRIMARY KEY, n int);
        INSERT INTO things (n) SELECT generate_series(1, 5);
        CREATE FUNCTION start_over() RETURNS bigint RETURN setval('things_id_seq', 1, false);
        ALTER TABLE things OWNER TO agent
    """)


def next_id(db):
    return db.value("INSERT INTO things DEFAULT VALUES RETURNING id")


@pytest.mark.parametrize("reset", RESETS)
def test_a_preview_takes_a_setval_back_and_a_commit_keeps_it(db, guard, connect, reset):
    client = connect(guard())
    refused(transact(client, WIPE, reset, "SHOW pgguard.preview"), "preview")
    assert next_id(db) == 6
    transact(client, WIPE, reset).ok()
    assert next_id(db) == 1


@pytest.mark.parametrize("reset", [*RESETS, "SELECT start_over()"])
def test_a_held_commit_takes_it_back_too(db, guard, reset):
    watch(db)
    client = dial(guard(journal=True, approve_above_rows=2))
    refused(transact(client, reset, WIPE), "approval_required")
    assert next_id(db) == 6


def test_so_it_does_when_the_sequence_is_a_parameter(db, guard):
    client = dial(guard(max_rows_changed=2))
    reset = X("SELECT setval($1, 1, false)", "things_id_seq")
    refused(client.run(X("BEGIN"), X(WIPE), reset, X("COMMIT"), Sync), "too_many_rows")
    assert next_id(db) == 6


def test_work_that_resets_a_sequence_can_be_undone(db, guard):
    watch(db)
    client = dial(guard(journal=True))
    transact(client, WIPE, RESETS[0]).ok()
    assert client.show("receipt")["undoable"]


def test_a_role_that_does_not_own_the_sequence_may_only_take_it_forward(db, guard):
    db.execute("ALTER TABLE things OWNER TO postgres; GRANT ALL ON things, things_id_seq TO agent")
    client = dial(guard(max_rows_changed=100))
    for unit in [RESETS[0], WIPE], [WIPE, RESETS[1]], [WIPE, "SELECT start_over()"]:
        assert "does not own public.things_id_seq" in transact(client, *unit).error.message
    assert next_id(db) == 6
    to_the_top = "SELECT setval('things_id_seq', max(id)) FROM things"
    transact(client, "INSERT INTO things VALUES (50)", to_the_top).ok()
    transact(client, WIPE, "SELECT setval('things_id_seq', 70)").ok()
    assert next_id(db) == 71
