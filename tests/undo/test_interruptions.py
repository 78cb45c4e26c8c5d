"""Pruning, and what is left when `undo` or `prune` is killed."""

import itertools
import subprocess

import psycopg
import pytest

from pgguard.schema import admin
from pgguard.schema.pruning import prune_rows
from pgguard.undo import history, runner
from pgguard.undo.model import UndoError
from support import PGGUARD, wait_until

TRIGGER = """
    CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TRIGGER own AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION nothing()
"""
DISABLED = "SELECT count(*) FROM pg_trigger WHERE tgenabled = 'D'"


def dying(db, exchanges):
    """A connection that is closed, as a killed process's would be, after so many exchanges."""
    connection = db.connect("postgres")
    wait, counter = connection.wait, itertools.count()

    def wait_or_die(*arguments, **options):
        if next(counter) == exchanges:
            connection.pgconn.finish()
        return wait(*arguments, **options)

    connection.wait = wait_or_die
    return connection


def test_an_undo_that_dies_after_any_statement_leaves_nothing_behind(db, agent, shop):
    db.execute(TRIGGER)
    before = shop()
    agent.commit("DELETE FROM customers WHERE id = 1")
    agent.commit("UPDATE orders SET total = 0")
    after, work = shop(), history.recent(db.connect("postgres"))
    for exchanges in itertools.count():
        try:
            result = runner.apply(dying(db, exchanges), work)
            break
        except UndoError:
            assert (shop(), db.value(DISABLED)) == (after, 0)
    assert exchanges > 10
    assert (result.state, len(result.steps), shop()) == ("undone", 2, before)


def test_the_command_killed_with_its_rows_written_leaves_nothing_behind(db, agent, shop, cli):
    db.execute(TRIGGER)
    before = shop()
    receipt = agent.commit("DELETE FROM customers")["id"]
    blocker = db.connect("postgres")
    blocker.execute("BEGIN; LOCK pgguard.markers")  # the last thing that an undo writes
    with subprocess.Popen([*PGGUARD, "undo", receipt, "--yes", "--dsn", db.admin_dsn]) as process:
        wait_until(db.blocked, "the undo to reach its end")
        process.kill()
    blocker.execute("ROLLBACK")
    assert (shop(), db.value(DISABLED)) == ([[], []], 0)
    assert (cli("undo", receipt, "--yes").exit_code, shop()) == (0, before)


def test_pruning_that_dies_after_any_statement_leaves_work_whole_or_refused(db, agent):
    connection = db.connect("postgres")
    for exchanges in itertools.count():
        db.execute("TRUNCATE t, pgguard.journal_rows, pgguard.journal_transactions")
        for first in (1, 4):
            agent.commit(f"INSERT INTO t SELECT generate_series({first}, {first + 2})")
        try:
            assert prune_rows(dying(db, exchanges), 0, batch=4) == (2, 6)
            break
        except psycopg.OperationalError:
            pass
        for work in history.recent(connection):
            if work.why_not:
                with pytest.raises(UndoError, match="pruned"):
                    runner.apply(connection, [work])
            else:
                assert runner.apply(connection, [work]).steps[0].tables[0].remove == 3
    assert exchanges > 20


def test_pruning_takes_old_rows_sealed_or_not_and_spares_the_rest(db, agent, cli):
    old = agent.commit("INSERT INTO t VALUES (1)")["id"]
    agent.begin("INSERT INTO t VALUES (2)").execute("COMMIT")
    agent.begin("INSERT INTO t VALUES (3)")  # it begins before the cutoff, and commits after
    assert "older than 7d: 0." in cli("ledger", "prune").stdout
    new = agent.commit()["id"]
    db.execute(
        "UPDATE pgguard.journal_transactions SET recorded_at = now() + '1h' WHERE receipt_id = %s",
        [new],
    )
    assert prune_rows(db.connect("postgres"), 0) == (1, 2)
    assert "its rows have been pruned" in cli("undo", old, "--yes").stderr
    assert (cli("undo", new, "--yes").exit_code, db.ids()) == (0, [1, 2])


def test_since_does_not_pass_over_work_of_which_no_record_is_left(db, agent, cli):
    agent.commit("INSERT INTO t VALUES (1)")
    prune_rows(db.connect("postgres"), 0)
    assert admin.prune(db.connect("postgres"), 0)["journal"] == 1
    agent.commit("INSERT INTO t VALUES (2)")
    result = cli("undo", "--user", "agent", "--since", "1h", "--yes")
    assert (result.exit_code, "has been pruned" in result.stderr, db.ids()) == (1, True, [1, 2])
