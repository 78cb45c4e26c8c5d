"""The same text is refused only when it would compound. All under the shipped writer.toml."""

import json

import pytest
from session.common import keyed, refused, transact

from support import ROOT
from support.journal import undo, watch
from support.wire import dial

WRITER = (ROOT / "config/writer.toml").read_text()
RAISE = "UPDATE members SET credit = credit + 25 WHERE id = 1"
NOTE = "INSERT INTO notes (body) VALUES ('hello')"


@pytest.fixture(autouse=True)
def _club(db):
    db.execute("""
        CREATE TABLE members (id int PRIMARY KEY, locked bool, credit int, seen timestamptz);
        INSERT INTO members SELECT generate_series(1, 30), false, 0;
        CREATE TABLE notes (id serial PRIMARY KEY, body text, at timestamptz DEFAULT now());
        CREATE TABLE jobs (id int PRIMARY KEY, state text);
        INSERT INTO jobs SELECT generate_series(1, 3), 'todo';
        CREATE FUNCTION next_job() RETURNS int LANGUAGE sql AS $$
            UPDATE jobs SET state = 'doing' WHERE id = (
                SELECT id FROM jobs WHERE state = 'todo' ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED
            ) RETURNING id $$;
        GRANT ALL ON members, notes, notes_id_seq, jobs TO agent
    """)
    watch(db)


@pytest.fixture
def proxy(guard):
    return guard(WRITER)


def credit(db):
    return db.value("SELECT credit FROM members WHERE id = 1")


def test_a_flag_is_set_cleared_and_set_again(db, proxy, connect):
    client = connect(proxy)
    for value in (True, False, True, True):
        transact(client, f"UPDATE members SET locked = {value}, seen = now() WHERE id = 1").ok()
        assert db.value("SELECT locked FROM members WHERE id = 1") is value


def test_queues_and_batch_loops_run_to_their_end(db, proxy, connect):
    client = connect(proxy)
    for _ in range(5):
        transact(client, "SELECT next_job()").ok()
        transact(client, "DELETE FROM members WHERE id IN (SELECT id FROM members LIMIT 7)").ok()
    assert db.column("SELECT DISTINCT state FROM jobs") == ["doing"]
    assert db.value("SELECT count(*) FROM members") == 0


def test_a_loop_that_moves_or_raises_other_rows_each_time_commits(db, proxy):
    client = dial(proxy)
    batch = "SELECT id FROM members WHERE credit = 0 ORDER BY id LIMIT 10"
    for _ in range(3):
        transact(client, f"UPDATE members SET credit = credit + 5 WHERE id IN ({batch})").ok()
    move = """WITH gone AS (DELETE FROM jobs WHERE id = (SELECT min(id) FROM jobs) RETURNING state)
        INSERT INTO notes (body) SELECT state FROM gone"""
    for _ in range(3):
        transact(client, move).ok()
    assert db.rows("SELECT sum(credit), (SELECT count(*) FROM notes) FROM members") == [(150, 3)]


def test_work_that_changed_nothing_lasting_is_no_first_run(db, proxy):
    raise_late = RAISE.replace("id = 1", "id = 99")
    for _ in range(2):
        client = dial(proxy)
        transact(
            client, "CREATE TEMP TABLE scratch AS SELECT 1", 'UPDATE scratch SET "?column?" = 2'
        ).ok()
        transact(client, "NOTIFY wake").ok()
        transact(client, raise_late).ok()
    db.execute("INSERT INTO members VALUES (99, false, 0)")
    transact(client, raise_late).ok()
    assert db.value("SELECT credit FROM members WHERE id = 99") == 25


@pytest.mark.parametrize(
    "work", [RAISE, NOTE, "UPDATE members SET locked = NOT locked WHERE id = 1"]
)
def test_a_repeat_that_would_compound_is_refused_in_honest_words(db, proxy, connect, work):
    transact(connect(proxy), work).ok()
    before = db.rows("TABLE members"), db.rows("TABLE notes")
    error = refused(transact(connect(proxy), work), "already_applied")
    assert json.loads(error.detail)["certain"] is False
    assert "It is done" not in error.message
    assert "pgguard key=" in error.message
    assert (db.rows("TABLE members"), db.rows("TABLE notes")) == before
    transact(connect(proxy), keyed(work)).ok()


def test_a_first_run_that_was_undone_or_overtaken_by_the_agent_does_not_count(db, proxy):
    client = dial(proxy)
    transact(client, RAISE).ok()
    undo(db, client.show("receipt")["id"])
    transact(client, RAISE).ok()
    transact(client, "UPDATE members SET credit = credit - 5 WHERE id = 1").ok()
    transact(client, RAISE).ok()
    for unit in NOTE, "DELETE FROM notes WHERE body = 'hello'", NOTE:
        transact(client, unit).ok()
    assert (credit(db), db.column("SELECT body FROM notes")) == (45, ["hello"])


def test_a_retry_is_refused_though_the_application_has_since_changed_the_row(db, proxy):
    transact(dial(proxy), RAISE).ok()
    db.execute("UPDATE members SET credit = credit + 1 WHERE id = 1")
    refused(transact(dial(proxy), RAISE), "already_applied")
    assert credit(db) == 26


def test_with_no_journal_the_counts_tell_what_they_can(db, guard):
    client = dial(guard(duplicate_window="10m"))
    for value in (True, False, True):
        transact(client, f"UPDATE members SET locked = {value} WHERE id = 1").ok()
        transact(client, "DELETE FROM jobs WHERE id = (SELECT min(id) FROM jobs)").ok()
    rules = [transact(client, work).rule for work in (RAISE, RAISE, NOTE, NOTE)]
    assert rules == [None, "already_applied"] * 2
    assert (credit(db), db.rows("TABLE jobs")) == (25, [])


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_the_same_text_in_another_scope_causes_no_serialization_failure(db, proxy, level):
    tenant = dial(proxy)
    tenant.each(f"BEGIN ISOLATION LEVEL {level}", "SET LOCAL app.tenant = 'a'", NOTE)
    transact(dial(proxy), NOTE).ok()
    tenant.each("COMMIT")
    assert db.value("SELECT count(*) FROM notes") == 2
