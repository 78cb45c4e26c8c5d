"""Generated schemas and transactions, undone. TORTURE_UNDOS says how many."""

from collections import Counter
from random import Random

import psycopg
import pytest
from torture import scale
from torture.undo_schemas import Schema

from pgguard.policy.commit.undoing import NOTHING_RECORDED
from pgguard.schema import watching
from pgguard.undo import history, runner
from pgguard.undo.model import State
from support.journal import Proxied

CASES_PER_SCHEMA = 4
LEVELS = ["READ COMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
# Each would print, or read, a value in some other way than the journal does.
HABITS = [
    "DateStyle = 'SQL, DMY'",
    "DateStyle = 'German'",
    "TimeZone = 'Asia/Kathmandu'",
    "IntervalStyle = sql_standard",
    "extra_float_digits = -5",
    "bytea_output = escape",
    "quote_all_identifiers = on",
    "xmloption = document",
    "array_nulls = off",
]


def attempt(connection, statements):
    """Those that break a constraint are left out, as a client with savepoints would."""
    for statement in statements:
        try:
            connection.execute(f"SAVEPOINT s; {statement}; RELEASE s")
        except (psycopg.IntegrityError, psycopg.errors.GeneratedAlways):
            connection.execute("ROLLBACK TO s; RELEASE s")


def unrecorded(connection, statements):
    with connection.transaction():
        connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
        attempt(connection, statements)


def merged(before, after, now):
    """What a table should hold: the difference of `before` and `after`, taken out of `now`."""
    if isinstance(now, Counter):
        return now + before - after
    result = {}
    for key in {*before, *after, *now}:
        old, new, current = before.get(key), after.get(key), now.get(key)
        if old and new and current:
            result[key] = {c: old[c] if current[c] == new[c] else current[c] for c in current}
        elif row := (old if current == new else current):
            result[key] = row
    return result


def net_of(before, after):
    """Inserted, updated and deleted."""
    if isinstance(before, Counter):
        return [(after - before).total(), 0, (before - after).total()]
    updated = sum(before[key] != after[key] for key in before.keys() & after.keys())
    return [len(after.keys() - before.keys()), updated, len(before.keys() - after.keys())]


class Trial:
    def __init__(self, db, proxies):
        self.counts = Counter()
        self.connect(db, proxies)

    def reconnect(self, db, proxies):
        """A backend keeps what it compiled for every dropped table, and grows ever slower."""
        for each in (self.admin, self.undoer, *[agent.connection for agent in self.agents]):
            each.close()
        self.connect(db, proxies)

    def connect(self, db, proxies):
        self.admin = db.connect("postgres", options="-c synchronous_commit=off")
        self.undoer = db.connect("postgres", options="-c synchronous_commit=off")
        self.agents = [Proxied(p.connect(options="-c synchronous_commit=off")) for p in proxies]
        self.admin.prepare_threshold = self.undoer.prepare_threshold = None

    def build(self, random):
        self.schema = Schema(random)
        self.admin.execute(self.schema.definition())
        tables = watching.status(self.admin)[0]
        watches = [s for t in tables if t.name.startswith("s.") for s in t.to_watch()]
        assert watching.change(self.admin, watches) is None
        unrecorded(self.admin, self.schema.filling())
        self.counts["schemas"] += 1

    def dump(self):
        return self.schema.dump(self.admin)

    def work(self, random):
        before = self.dump()
        agent = random.choice(self.agents).begin(level=random.choice(LEVELS))
        agent.execute("SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL " + random.choice(HABITS[:-2]))
        attempt(agent, self.schema.statements(random.randint(1, 6)))
        receipt = agent.commit()
        after = self.dump()
        if receipt["why_not"] == NOTHING_RECORDED:
            assert after == before
            return before, after, []
        assert receipt["undoable"], receipt
        work = history.find(self.undoer, receipt["id"])
        recorded = {t.table: [t.inserted, t.updated, t.deleted] for t in work.tables}
        for name in after:
            inserted, updated, deleted = net_of(before[name], after[name])
            # An update of the key, or with none to pair by, may count as one row or as two.
            pairs = range(min(inserted, deleted) + 1)
            counts = [[inserted - n, updated + n, deleted - n] for n in pairs]
            assert recorded.get(name, [0, 0, 0]) in counts, name
            assert receipt["rows_changed_by_table"].get(name, 0) in map(sum, counts), name
        return before, after, [work]

    def run(self, random):
        self.undoer.execute("RESET ALL; SET " + random.choice(HABITS))
        before, after, work = self.work(random)
        disturbed = random.random() < 0.4
        if disturbed:
            unrecorded(self.admin, self.schema.statements(random.randint(1, 2)))
        elif random.random() < 0.3:
            _, after, more = self.work(random)
            work += more
        now = self.dump() if disturbed else after

        result = runner.apply(self.undoer, work)

        outcome = self.dump()
        self.counts[f"{'disturbed' if now != after else 'undisturbed'}, {result.state}"] += 1
        if result.state is State.CONFLICT:
            assert now != after, result.conflicts
            assert outcome == now
            return
        assert outcome == {name: merged(before[name], after[name], now[name]) for name in now}
        self.counts["rows undone"] += sum(
            each.restore + each.revert + each.remove for s in result.steps for each in s.tables
        )
        if result.receipt and random.random() < 0.3:
            redo = runner.apply(self.undoer, [history.find(self.undoer, result.receipt["id"])])
            assert redo.state is State.UNDONE, redo.conflicts
            assert self.dump() == now
            self.counts["undos undone"] += 1


@pytest.mark.timeout(120 + scale.UNDOS)
def test_an_undo_restores_every_table_and_spares_other_work_or_changes_nothing(db, guard, report):
    db.install_ledger()
    # The first seals in one step, and the second in two.
    proxies = [guard(journal=True), guard(journal=True, max_rows_changed=10**6)]
    trial = Trial(db, proxies)
    for number in range(scale.UNDOS // CASES_PER_SCHEMA):
        seed = scale.SEED * 1_000_000 + number
        random = Random(seed)
        try:
            trial.build(random)
            for _ in range(CASES_PER_SCHEMA):
                trial.run(random)
        except Exception as error:
            error.add_note(f"Schema {seed}:\n" + "\n".join(s[:2000] for s in trial.schema.log))
            raise
        if number % 25 == 24:
            db.execute("VACUUM")  # or the catalogs fill with dropped tables
            trial.reconnect(db, proxies)
    if scale.IS_LONG:
        report("Undos", trial.counts)
    for outcome in ("undisturbed, undone", "disturbed, undone", "disturbed, conflict"):
        assert trial.counts[outcome], trial.counts
