"""Queues, toggles and batch loops: work that sends one text again and again, and is no repeat."""

from typing import NamedTuple

TABLES = ("switches", "jobs", "inbox", "outbox", "backlog")
SCHEMA = f"""
CREATE TABLE switches (id int PRIMARY KEY, is_on boolean NOT NULL);
INSERT INTO switches VALUES (1, false);
CREATE TABLE jobs (id int PRIMARY KEY, tries int NOT NULL DEFAULT 0);
CREATE TABLE inbox (id int PRIMARY KEY);
CREATE TABLE outbox (id int PRIMARY KEY);
CREATE TABLE backlog (id int PRIMARY KEY);
CREATE FUNCTION forward() RETURNS void LANGUAGE sql AS $$
    WITH taken AS (
        DELETE FROM inbox
        WHERE id = (SELECT id FROM inbox ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id
    ) INSERT INTO outbox TABLE taken
$$;
GRANT ALL ON {", ".join(TABLES)} TO PUBLIC;
"""
EMPTY = "UPDATE switches SET is_on = false;" + "".join(f"DELETE FROM {t};" for t in TABLES[1:])
# Rows go from the lowest id up, so the highest says how many there have been.
PROGRESS = """
SELECT is_on, (SELECT sum(tries) FROM jobs), (SELECT max(id) - count(*) FROM inbox),
    (SELECT count(*) FROM outbox), (SELECT max(id) - count(*) FROM backlog)
FROM switches
"""


def restock(rows):
    """SQL that leaves so many rows waiting in each queue."""
    waiting = {"jobs": "tries = 0", "inbox": "true", "backlog": "true"}
    return "".join(
        f"INSERT INTO {table} SELECT coalesce(max(id), 0)"
        f" + generate_series(1, {rows} - count(*) FILTER (WHERE {condition})) FROM {table};"
        for table, condition in waiting.items()
    )


class Progress(NamedTuple):
    """A row of PROGRESS, or what one chore adds to it."""

    is_on: bool | None = None
    jobs_taken: int = 0
    left_inbox: int = 0
    reached_outbox: int = 0
    purged: int = 0

    def after(self, chores):
        is_on, *counts = self
        for step in (chore.step for chore in chores):
            is_on = is_on if step.is_on is None else step.is_on
            counts = [count + more for count, more in zip(counts, step[1:], strict=True)]
        return Progress(is_on, *counts)


class Chore(NamedTuple):
    sql: str
    step: Progress
    table: str = ""  # if its text names the one that it changes
    rows: int = 1


def _next(count, table, condition="true"):
    locking = "FOR UPDATE SKIP LOCKED"
    return f"SELECT id FROM {table} WHERE {condition} ORDER BY id LIMIT {count} {locking}"


CHORES = {
    "switch_on": Chore("UPDATE switches SET is_on = true WHERE id = 1", Progress(True), "switches"),
    "switch_off": Chore(
        "UPDATE switches SET is_on = false WHERE id = 1", Progress(False), "switches"
    ),
    "take_job": Chore(
        f"UPDATE jobs SET tries = tries + 1 WHERE id = ({_next(1, 'jobs', 'tries = 0')})",
        Progress(jobs_taken=1),
        "jobs",
    ),
    "forward": Chore("SELECT forward()", Progress(left_inbox=1, reached_outbox=1), rows=2),
    "purge": Chore(
        f"DELETE FROM backlog WHERE id = ANY (ARRAY({_next(2, 'backlog')}))",
        Progress(purged=2),
        "backlog",
        rows=2,
    ),
}
# Each chore of a loop is a transaction of its own.
LOOPS = [
    ("switch_on", "switch_off", "switch_on"),
    ("switch_off", "switch_off"),
    ("take_job",) * 3,
    ("forward",) * 3,
    ("purge",) * 3,
]
