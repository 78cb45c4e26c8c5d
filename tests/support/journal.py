"""Journaled transactions, through the proxy or with the statements that it sends.

watch(db, "accounts")
receipt = Proxied(guard(journal=True).connect()).commit("DELETE FROM accounts")
undo(db, receipt["id"])
"""

import itertools
import json

from psycopg import RawCursor
from psycopg.pq import TransactionStatus

from pgguard.evidence import probes
from pgguard.evidence.counters import read_tally
from pgguard.evidence.from_server import Account
from pgguard.policy.commit.undoing import why_not_undoable
from pgguard.policy.file.patterns import QualifiedGlobs
from pgguard.schema import calls, watching
from pgguard.session.guards.journal import counts_by_oid
from pgguard.undo import history, records, runner

numbers = itertools.count(1)


def watch(db, *patterns, installs=True):
    """Install the ledger, and watch these tables, or else all of them."""
    if installs:
        db.install_ledger()
    globs = QualifiedGlobs(patterns or ["*"])
    with db.server.connect(db.name) as connection:
        for table in watching.status(connection)[0]:
            if any(globs.surely(*name) for name in table.lineage):
                problem = watching.change(connection, table.to_watch())
                assert problem is None, problem


def add_approver(db, role):
    db.execute("INSERT INTO pgguard.approvers VALUES (%s, current_user, now())", [role])


def undo(db, *receipt_ids, user="postgres", **options):
    with db.connect(user) as connection:
        work = [history.find(connection, each) for each in receipt_ids]
        return runner.apply(connection, work, **options)


def changes_of(connection, work):
    """All its rows, as that connection is shown them."""
    (record,) = records.of(connection, [work])
    tables = record.tables.values()
    return [each for table in tables for each in records.changes(connection, record, table)]


class Proxied:
    """A client of a proxy that has journal = true."""

    def __init__(self, connection):
        connection.prepare_threshold = None
        self.connection = connection
        self.execute = connection.execute

    def begin(self, *statements, level="READ COMMITTED"):
        for statement in (f"BEGIN ISOLATION LEVEL {level}", *statements):
            self.execute(statement)
        return self

    def commit(self, *statements):
        """Begins if need be, and gives the receipt."""
        if self.connection.info.transaction_status is TransactionStatus.IDLE:
            self.begin()
        for statement in (*statements, "COMMIT"):
            self.execute(statement)
        return json.loads(self.execute("SHOW pgguard.receipt").fetchone()[0])

    def rollback(self):
        self.execute("ROLLBACK")


class Journaled:
    """A client that calls the ledger's functions itself, for tests of what they answer."""

    def __init__(self, connection):
        connection.prepare_threshold = None
        self.connection = connection
        self.execute = connection.execute
        self.receipt_id = None

    def begin(self, *statements, level="READ COMMITTED"):
        self.receipt_id = f"test-{next(numbers)}"
        self.execute(f"BEGIN ISOLATION LEVEL {level}")
        self.call(b"SELECT " + calls.START_RECORDING)
        self._before = self.baseline()
        for statement in statements:
            self.execute(statement)
        return self

    def commit(self, *statements):
        """Begins if need be, and gives the receipt."""
        if self.receipt_id is None:
            self.begin()
        for statement in statements:
            self.execute(statement)
        evidence = self.evidence()
        why_not = why_not_undoable(evidence)
        receipt = {"id": self.receipt_id, "undoable": why_not is None, "why_not": why_not}
        if evidence.tables:
            counts = counts_by_oid(evidence).decode()
            rows = evidence.journal_rows
            self.call(calls.SEAL, None, None, json.dumps(receipt), counts, rows, None)
        self.execute("COMMIT")
        self.receipt_id = None
        return receipt

    def rollback(self):
        self.execute("ROLLBACK")
        self.receipt_id = None

    def baseline(self):
        [counters] = self.call(probes.RUN, probes.COUNTERS.decode(), "", None)
        return read_tally(counters.encode())

    def gather(self):
        """The account, and whether every row was recorded."""
        self.execute("SET CONSTRAINTS ALL IMMEDIATE")
        probe, recorded, is_recording, *_ = self.call(calls.gather(True, False, True))
        account = Account(json.dumps(probe), json.dumps(recorded or []))
        return account, is_recording and not account.silenced

    def evidence(self):
        return self.gather()[0].evidence(self._before, [])

    def tables(self):
        return {table.name: table for table in self.evidence().tables}

    def sum_change(self, column, *tables):
        """Whether it is conserved, the change, the problem and its subject."""
        return self.call(calls.SUM_CHANGE, self._recorded(tables), column)

    def sample(self):
        return self.call(calls.SAMPLE, self._recorded())[0]

    def _recorded(self, names=()):
        tables = [
            t for t in self.evidence().tables if t.is_exact() and t.name in (names or [t.name])
        ]
        return "{" + ",".join(str(table.oid) for table in tables) + "}"

    def call(self, statement, *parameters):
        return RawCursor(self.connection).execute(statement, parameters).fetchone()
