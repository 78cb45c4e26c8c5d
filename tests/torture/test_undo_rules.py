"""Undos among generated triggers, rules, row security and later writes. TORTURE_UNDOS scales it."""

from collections import Counter
from contextlib import suppress
from random import Random

import psycopg
import pytest
from torture import scale

from pgguard.schema import watching
from pgguard.undo import history, runner
from support.journal import Proxied, add_approver

CASES_PER_SCHEMA = 5
TABLES = """
    DROP SCHEMA IF EXISTS s CASCADE; CREATE SCHEMA s; SET search_path = s;
    CREATE TABLE accounts (id int PRIMARY KEY, total int NOT NULL DEFAULT 0, note int);
    CREATE TABLE items (
        id int PRIMARY KEY, account int NOT NULL REFERENCES accounts, amount int NOT NULL,
        sent boolean NOT NULL, seat int, note int
    ) {partitioning};
    CREATE FUNCTION worth(item items) RETURNS int LANGUAGE sql
        AS 'SELECT coalesce(item.amount * item.sent::int, 0)';
    CREATE FUNCTION recount() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE accounts AS a SET total = sum
        FROM (SELECT id, (SELECT coalesce(sum(worth(i)), 0) FROM items AS i WHERE account = b.id)
            AS sum FROM accounts AS b) AS now
        WHERE a.id = now.id AND a.total <> sum;
        RETURN NULL;
    END $$;
    CREATE FUNCTION adjust() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE accounts SET total = total - OLD.amount WHERE id = OLD.account AND OLD.sent;
        UPDATE accounts SET total = total + NEW.amount WHERE id = NEW.account AND NEW.sent;
        RETURN NULL;
    END $$;
    CREATE FUNCTION once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF (SELECT count(*) FROM items WHERE seat = NEW.seat) > 1 THEN RAISE 'taken'; END IF;
        RETURN NULL;
    END $$;
    INSERT INTO accounts SELECT generate_series(1, 3)
"""
PARTITIONS = """PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (6);
    CREATE TABLE high PARTITION OF items DEFAULT"""
ON_ITEMS = "AFTER INSERT OR UPDATE OR DELETE ON items"
TAKE = "UPDATE accounts SET total = total - OLD.amount WHERE id = OLD.account AND OLD.sent"
GIVE = "UPDATE accounts SET total = total + NEW.amount WHERE id = NEW.account AND NEW.sent"
DERIVATIONS = [
    f"CREATE TRIGGER derive {ON_ITEMS} FOR EACH ROW EXECUTE FUNCTION adjust()",
    f"CREATE TRIGGER then_derive {ON_ITEMS} FOR EACH ROW EXECUTE FUNCTION adjust()",
    f"CREATE TRIGGER derive {ON_ITEMS} FOR EACH ROW EXECUTE FUNCTION recount()",
    f"CREATE TRIGGER derive {ON_ITEMS} EXECUTE FUNCTION recount()",
    f"CREATE CONSTRAINT TRIGGER derive {ON_ITEMS} INITIALLY DEFERRED"
    " FOR EACH ROW EXECUTE FUNCTION adjust()",
    f"CREATE RULE added AS ON INSERT TO items DO ALSO {GIVE};"
    f"CREATE RULE removed AS ON DELETE TO items DO ALSO {TAKE};"
    f"CREATE RULE changed AS ON UPDATE TO items DO ALSO ({TAKE}; {GIVE})",
]
ONCE = "TRIGGER once AFTER INSERT OR UPDATE ON items"
CHECKS = [
    f"CREATE CONSTRAINT {ONCE} FOR EACH ROW EXECUTE FUNCTION once()",
    f"CREATE CONSTRAINT {ONCE} INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION once()",
    f"CREATE {ONCE} FOR EACH ROW EXECUTE FUNCTION once()",
]
SECURITY = """
    ALTER TABLE {0} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY app ON {0} USING (current_setting('app.role', true) = 'clerk')
"""
BROKEN = """
    SELECT 'total', id FROM s.accounts AS a WHERE total
        <> (SELECT coalesce(sum(amount), 0) FROM s.items WHERE sent AND account = a.id)
    UNION ALL SELECT 'seat', seat FROM s.items GROUP BY seat HAVING count(seat) > 1
"""
CONTENTS = "SELECT a::text FROM s.accounts AS a UNION SELECT i::text FROM s.items AS i ORDER BY 1"
SESSION = "SET search_path = s; SET app.role = clerk; SET synchronous_commit = off"


def insert(random, item):
    values = item, random.randint(1, 3), random.randint(0, 3), random.random() < 0.5
    return f"INSERT INTO items VALUES {(*values, random.randint(1, 12))}"


def statement(random):
    """Each changes one row, since the rules add up no more."""
    item = random.choice([1, 1, 1, 6, 6, random.randint(1, 8)])  # so that writers meet
    change = random.choice(
        [
            "amount = amount + 1",
            "sent = NOT sent",
            f"seat = {random.randint(1, 12)}",
            f"account = {random.randint(1, 3)}",
            f"note = {random.randint(1, 99)}",
            f"id = {random.randint(1, 8)}",
        ]
    )
    return random.choice(
        [
            insert(random, item),
            f"DELETE FROM items WHERE id = {item}",
            f"UPDATE accounts SET note = {random.randint(1, 99)} WHERE id = {item % 3 + 1}",
            *[f"UPDATE items SET {change} WHERE id = {item}"] * 5,
        ]
    )


class Trial:
    def __init__(self, db, proxy):
        self.counts = Counter()
        self.log = []
        approver = db.create_role()
        add_approver(db, approver)
        self.admin, self.app, self.undoer = (
            db.connect("postgres"),
            db.connect(),
            db.connect(approver),
        )
        self.agent = Proxied(proxy.connect())
        for each in (self.admin, self.app, self.undoer, self.agent.connection):
            each.prepare_threshold = None
            each.execute(SESSION)

    def build(self, random):
        self.log = [
            TABLES.format(partitioning=random.choice(["", "", PARTITIONS])),
            random.choice(DERIVATIONS),
            random.choice(CHECKS),
            *[SECURITY.format(table) for table in ("accounts", "items") if random.random() < 0.5],
        ]
        self.app.execute(";".join(self.log))
        tables = [t for t in watching.status(self.admin)[0] if t.name.startswith("s.")]
        assert watching.change(self.admin, [s for t in tables for s in t.to_watch()]) is None
        for item in range(1, 8):
            self.write(insert(random, item))

    def write(self, sql):
        self.log.append(f"app: {sql}")
        with suppress(psycopg.IntegrityError, psycopg.errors.RaiseException):
            self.app.execute(sql)

    def work(self, random):
        while True:
            statements = [statement(random) for _ in range(random.randint(1, 4))]
            try:
                receipt = self.agent.commit(*statements)
            except (psycopg.IntegrityError, psycopg.errors.RaiseException):
                self.agent.rollback()
                continue
            self.log.append(f"agent: {statements}")
            if receipt["rows_changed_by_table"]:
                assert receipt["undoable"], receipt
                return history.find(self.undoer, receipt["id"])

    def undo(self, *work, **options):
        self.log.append(f"undo {[each.receipt_id for each in work]} {options}")
        before = self.contents()
        result = runner.apply(self.undoer, work, **options)
        assert self.admin.execute(BROKEN).fetchall() == [], result
        if not result.receipt:
            assert self.contents() == before
        return result

    def contents(self):
        return self.admin.execute(CONTENTS).fetchall()

    def run(self, random):
        before = self.contents()
        work = [self.work(random)]
        course = random.choice(["at once", "in parts", "after undone work", "later", "later"])
        if course == "later":
            for _ in range(random.randint(1, 3)):
                self.write(statement(random))
            self.write(f"UPDATE items SET sent = NOT sent WHERE id = {random.choice([1, 6])}")
            if random.random() < 0.4:
                work.append(self.work(random))
            state = self.undo(*work, skip_conflicts=random.random() < 0.5).state
        else:
            if course == "after undone work":
                work.append(self.work(random))
                if random.random() < 0.5:
                    self.undo(work.pop())
            elif course == "in parts":
                table = random.choice(work[0].tables).table
                self.undo(*work, **random.choice([{"tables": [table]}, {"keep": ["note"]}]))
            result = self.undo(*work)
            state = result.state
            assert (result.conflicts, self.contents()) == ([], before)
        self.counts[f"{course}, {state}"] += 1


@pytest.mark.timeout(120 + scale.UNDOS)
def test_undoable_work_is_undone_and_derived_data_always_agrees_with_its_source(db, guard, report):
    db.install_ledger()
    trial = Trial(db, guard(journal=True))
    for number in range(scale.UNDOS // 2 // CASES_PER_SCHEMA):
        seed = scale.SEED * 1_000_000 + number
        random = Random(seed)
        try:
            trial.build(random)
            for _ in range(CASES_PER_SCHEMA):
                trial.run(random)
        except Exception as error:
            error.add_note(f"Schema {seed}:\n" + "\n".join(trial.log[1:]))
            raise
    if scale.IS_LONG:
        report("Undos among triggers and rules", trial.counts)
    for outcome in ("at once, undone", "later, undone", "later, conflict"):
        assert trial.counts[outcome], trial.counts
