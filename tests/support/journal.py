"""Journaled transactions, through the proxy or with the statements that it sends.

watch(db, "accounts")
receipt = Proxied(guard(journal=True).connect()).commit("DELETE FROM accounts")
undo(db, receipt["id"])
"""

import itertools
import json

from psycopg import RawCursor
from psycopg.pq import TransactionStatus

from pgguard.ledger import journal_calls as calls
from pgguard.ledger.journal import watching
from pgguard.policy.file.patterns import QualifiedGlobs
from pgguard.undo import history, runner

numbers = itertools.count(1)


def watch(db, *patterns):
    """Install the ledger, and watch these tables, or else all of them."""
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
        self.call(calls.START)
        for statement in statements:
            self.execute(statement)
        return self

    def commit(self, *statements):
        """Begins if need be, and gives the receipt."""
        if self.receipt_id is None:
            self.begin()
        for statement in statements:
            self.execute(statement)
        summary = self.summary()
        why_not = summary.why_not()
        receipt = {"id": self.receipt_id, "undoable": why_not is None, "why_not": why_not}
        if summary.stored:
            self.call(calls.SEAL, json.dumps(receipt), why_not)
        self.execute("COMMIT")
        self.receipt_id = None
        return receipt

    def rollback(self):
        self.execute("ROLLBACK")
        self.receipt_id = None

    def summary(self):
        self.execute("SET CONSTRAINTS ALL IMMEDIATE")
        [answer] = self.call("SELECT pgguard.journal_summary($1)", self.receipt_id)
        return calls.Summary(json.dumps(answer))

    def tables(self):
        return {table.name: table for table in self.summary().tables}

    def sum_change(self, column, *tables):
        """Whether it is conserved, the change, the problem and its subject."""
        return self.call(calls.SUM_CHANGE, json.dumps(tables), column)

    def sample(self):
        return self.call(calls.SAMPLE)[0]

    def call(self, statement, *parameters):
        return RawCursor(self.connection).execute(statement, parameters).fetchone()
