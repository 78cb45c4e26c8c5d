"""Which of a transaction's rows compound an earlier run of the same text."""

import psycopg
import pytest

from pgguard.schema.pruning import prune_rows
from support.journal import Journaled, undo, watch

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
SCHEMA = """
    DROP TABLE orders;
    CREATE TABLE users (
        id int PRIMARY KEY, credit int DEFAULT 0, active boolean DEFAULT true, seen timestamptz,
        expires timestamp DEFAULT '2030-01-01', pin int DEFAULT 73915
    );
    CREATE TABLE jobs (id int PRIMARY KEY, done boolean DEFAULT false);
    CREATE TABLE events (id serial PRIMARY KEY, job int, cost numeric DEFAULT 0, at timestamptz);
    CREATE TABLE orders (id uuid PRIMARY KEY, customer int, at timestamptz DEFAULT now());
    CREATE TABLE lines (
        id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "order" uuid REFERENCES orders, item text
    );
    CREATE TABLE log (note text, n int, at timestamptz);
    CREATE TABLE parts (
        id int GENERATED ALWAYS AS IDENTITY, zone int, n int, PRIMARY KEY (zone, id)
    ) PARTITION BY LIST (zone);
    CREATE TABLE part PARTITION OF parts DEFAULT; REVOKE ALL ON part FROM agent;
    INSERT INTO users (id) VALUES (1), (2); INSERT INTO jobs SELECT generate_series(1, 1000);
    INSERT INTO log VALUES ('old', 0); INSERT INTO parts (zone, n) VALUES (1, 0)
"""
PAY = "UPDATE users SET credit = credit + 25 WHERE id = 1"
DISABLE = "UPDATE users SET active = false, seen = now() WHERE id = 1"
EVENT = "INSERT INTO events (job, at) VALUES (1, now())"
NOTE = "INSERT INTO log VALUES ('a \"b\", c', NULL, now())"
PART = "INSERT INTO parts (zone, n) VALUES (1, 5)"
WORK_A_JOB = """
    WITH job AS (
        UPDATE jobs SET done = true WHERE id = (SELECT min(id) FROM jobs WHERE NOT done)
        RETURNING id
    ) INSERT INTO events (job, at) SELECT id, now() FROM job
"""
BATCH = "UPDATE jobs SET done = true WHERE id IN (SELECT id FROM jobs WHERE NOT done LIMIT 400)"
UPSERT = "INSERT INTO users (id, credit) VALUES (9, 1) ON CONFLICT (id) DO UPDATE SET {}"
ORDER = """
    WITH o AS (INSERT INTO orders VALUES (gen_random_uuid(), {}) RETURNING id)
    INSERT INTO lines ("order", item) SELECT id, unnest('{{a,a,b}}'::text[]) FROM o
"""
# The text, what the application does between the runs, and the shares.
CASES = [
    (PAY, "", {"users": 1}),
    (PAY, "UPDATE users SET credit = credit + 3", {"users": 1}),
    (PAY, "ALTER TABLE users DROP active, ADD later int", {"users": 1}),
    (f"{PAY}; UPDATE users SET seen = now() WHERE id = 1", "", {"users": 1}),
    ("UPDATE users SET credit = credit + 1", "INSERT INTO users VALUES (3, 0)", {"users": 0.67}),
    ("UPDATE users SET active = NOT active", "", {"users": 1}),
    ("UPDATE users SET active = false", "", {"users": 0}),
    (DISABLE, "UPDATE users SET active = true", {"users": 0}),
    (DISABLE, "", {"users": 0}),
    ("UPDATE users SET expires = now() + interval '30 days'", "", {"users": 0}),
    ("UPDATE users SET expires = expires + interval '30 days'", "", {"users": 1}),
    ("UPDATE users SET id = id + 10", "", {"users": 1}),
    (UPSERT.format("credit = users.credit + 1"), "", {"users": 1}),
    (UPSERT.format("credit = 1, seen = now()"), "", {"users": 0}),
    ("INSERT INTO jobs VALUES (0)", "DELETE FROM jobs WHERE id = 0", {"jobs": 0}),
    (WORK_A_JOB, "", {"jobs": 0, "events": 0}),
    (BATCH, "", {"jobs": 0}),
    ("DELETE FROM jobs WHERE id IN (SELECT id FROM jobs LIMIT 300)", "", {"jobs": 0}),
    ("UPDATE jobs SET done = NOT done", "", {"jobs": 1}),
    (EVENT, "", {"events": 1}),
    (EVENT, "DELETE FROM events", {"events": 0}),
    (f"DELETE FROM events; {EVENT}", "", {"events": 0.5}),
    ("INSERT INTO events (job) SELECT id % 7 FROM jobs", "", {"events": 1}),
    ("INSERT INTO events (cost) SELECT count(*) FROM events", "", {"events": 0}),
    (
        "INSERT INTO events (at) SELECT coalesce(max(at), now()) + '1 hour' FROM events",
        "",
        {"events": 0},
    ),
    (ORDER.format(1), "", {"orders": 1, "lines": 1}),
    (ORDER.format("(SELECT count(*) FROM orders)"), "", {"orders": 0, "lines": 0}),
    (NOTE, "", {"log": 1}),
    (NOTE, "DELETE FROM log", {"log": 0}),
    ("INSERT INTO log VALUES ('x'), ('x')", "", {"log": 1}),
    ("INSERT INTO log VALUES ('x'), ('x')", "DELETE FROM log", {"log": 0}),
    ("UPDATE log SET n = n + 1", "", {"log": 1}),
    ("UPDATE log SET n = 1", "UPDATE log SET n = 0", {"log": 0}),
    ("UPDATE log SET at = now()", "", {"log": 0}),
    ("UPDATE parts SET n = n + 1", "", {"part": 1}),
    (PART, "", {"part": 1}),
    (PART, "DELETE FROM parts", {"part": 0}),
]


class Runs:
    def __init__(self, db):
        self.db, self.agent = db, Journaled(db.connect())
        self.holder = self.receipt_id = None

    def first(self, text, level=LEVELS[0]):
        self.receipt_id = self.agent.begin(text, level=level).commit()["id"]
        self.holder = self.db.value(
            "SELECT holder FROM pgguard.journal_transactions WHERE receipt_id = %s",
            [self.receipt_id],
        )
        return self

    def again(self, text, level=LEVELS[0]):
        """The shares by table, from a run that is rolled back."""
        [shares] = self.agent.begin(text, level=level).call(
            "SELECT pgguard.compare_runs($1)", self.holder
        )
        self.agent.rollback()
        name = "SELECT %s::oid::regclass::text"
        return shares and {self.db.value(name, [oid]): share for oid, share in shares.items()}


@pytest.fixture
def runs(db):
    db.execute(SCHEMA)
    watch(db)
    return Runs(db)


@pytest.mark.parametrize("level", LEVELS)
def test_only_rows_that_are_taken_further_or_inserted_again_compound(db, runs, level):
    tables = "users, jobs, events, orders, lines, log, parts"
    filling = SCHEMA[SCHEMA.index("INSERT") :]
    found = []
    for text, meanwhile, _ in CASES:
        runs.first(text, level)
        db.execute(meanwhile)
        found.append((text, meanwhile, runs.again(text, level)))
        db.execute("ALTER TABLE users ADD IF NOT EXISTS active boolean DEFAULT true")
        db.execute(";".join(f"DELETE FROM {name}" for name in tables.split(", ")[::-1]))
        db.execute(filling)
    assert [each for each in found if each not in CASES] == []


def test_a_run_does_not_count_once_its_login_has_changed_the_rows_by_other_work(db, runs):
    work = f"{PAY}; {EVENT}"
    other = "UPDATE users SET credit = credit - 5; UPDATE events SET cost = cost + 1"
    runs.first(work)
    Journaled(db.connect("postgres")).commit(other)
    runs.agent.commit("UPDATE users SET credit = credit")
    assert runs.again(work) == {"users": 1, "events": 1}
    receipt = runs.agent.commit(other)
    assert runs.again(work) == {"users": 0, "events": 0}
    undo(db, receipt["id"])
    assert runs.again(work) == {"users": 1, "events": 1}


def test_time_stamps_move_with_the_time_between_the_runs(db, runs):
    work = "UPDATE users SET seen = {0}; INSERT INTO events (at) VALUES ({0})"
    runs.first(work.format("now() - interval '1 hour'"))
    assert runs.again(work.format("now()")) == {"users": 1, "events": 0}
    db.execute("""
        UPDATE pgguard.journal_rows SET began = began - interval '1 hour';
        UPDATE pgguard.journal_transactions
        SET began = began - interval '1 hour', recorded_at = recorded_at - interval '1 hour'
    """)
    assert runs.again(work.format("now()")) == {"users": 0, "events": 1}


def test_an_undone_run_counts_for_nothing_and_a_pruned_one_is_unknown(db, runs):
    undo(db, runs.first(PAY).receipt_id)
    assert runs.again(PAY) == {"users": 0}
    runs.first(PAY)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="another role's"):
        db.connect(db.create_role()).execute("SELECT pgguard.compare_runs(%s)", [runs.holder])
    prune_rows(db.connect("postgres"), 0)
    assert runs.again(PAY) is None
    runs.holder = "nonsense"
    assert runs.again(PAY) is None


def test_a_tenants_own_rows_are_compared_under_row_security(db, runs):
    db.execute("""
        ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON users USING (id = 1);
        ALTER TABLE events ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON events USING (true)
    """)
    for text, shares in [(PAY, {"users": 1}), (DISABLE, {"users": 0}), (EVENT, {"events": 1})]:
        assert runs.first(text).again(text) == shares
    assert runs.first(WORK_A_JOB).again(WORK_A_JOB) == {"jobs": 0, "events": 0}


def test_a_row_that_the_caller_cannot_read_is_taken_to_be_there(db, runs):
    db.execute("REVOKE SELECT ON events FROM agent")
    assert runs.first(WORK_A_JOB).again(WORK_A_JOB) == {"jobs": 0, "events": 0}
    runs.first(EVENT)
    db.execute("DELETE FROM events")
    assert runs.again(EVENT) == {"events": 1}
    [[table]] = runs.agent.begin(EVENT).call("SELECT pgguard.journal_compare($1)", runs.holder)
    assert table["twins"] is None


@pytest.mark.parametrize(
    "restriction",
    [
        "REVOKE SELECT ON users FROM agent",
        "REVOKE SELECT ON users FROM agent; GRANT SELECT (id, credit) ON users TO agent",
        "REVOKE SELECT ON users FROM agent; ALTER TABLE users DROP CONSTRAINT users_pkey",
        "ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY w ON users FOR UPDATE"
        " USING (true); CREATE POLICY r ON users FOR SELECT USING (id = 2)",
    ],
)
def test_a_right_guess_at_a_hidden_value_looks_like_a_wrong_one(db, runs, restriction):
    db.execute(restriction)
    watch(db)
    runs.first("UPDATE users SET credit = 1")
    told = []
    for guess in (73915, 1):
        runs.agent.begin(f"UPDATE users SET pin = {guess}")
        told.append(runs.agent.call("SELECT pgguard.journal_compare($1)", runs.holder))
        runs.agent.rollback()
    assert told[0] == told[1]
    assert told[0][0][0]["changed"] == 2
