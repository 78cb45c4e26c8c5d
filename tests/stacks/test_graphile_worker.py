"""graphile-worker: a queue whose every step is a lone write."""

import pytest

from support.recipes import recipe

JOBS = (
    "SELECT task_identifier, last_error FROM graphile_worker.jobs WHERE task_identifier <> 'tick'"
)


@pytest.fixture
def proxy(db, guard, node):
    assert node("jobs.mjs", db.dsn, "migrate") == []
    return guard(recipe("graphile-worker"))


def test_jobs_are_added_scheduled_done_and_failed(db, proxy, node):
    # Only a schedule that the worker already knew is caught up with, so that no test waits for it.
    db.execute("INSERT INTO graphile_worker._private_known_crontabs VALUES ('tick', '2020-01-01')")
    (error,) = node("jobs.mjs", proxy.dsn, "work")
    assert "on purpose" in error
    assert db.rows(JOBS) == [("broken", "on purpose")]
    assert db.column("SELECT credit FROM customers ORDER BY id") == [11, 21]
    assert proxy.metric("pgguard_refusals_total") == 0


def test_a_job_that_is_done_can_be_added_again(db, proxy, node):
    assert node("jobs.mjs", proxy.dsn, "again") == []
    assert db.value("SELECT last_value FROM graphile_worker.jobs_id_seq1") == 2
    assert db.rows("SELECT FROM graphile_worker.jobs") == []
