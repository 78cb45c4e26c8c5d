"""Calls the ledger's approval functions over a direct connection, exactly as the proxy does."""

import json
import re

from psycopg import errors

from pgguard.approvals import requests
from pgguard.schema import approval_calls as calls
from pgguard.schema.calls import BEGIN_AFRESH
from pgguard.schema.stored_work import StoredWork
from support.journal import Journaled

SCOPE = {"search_path": "public", "role": "agent"}
CHANGES = {"public.t": {"update": 2500}}
NO_REPLAY = (None, None, "agent", None)  # the cells, reason, applier and circumstances


def work_of(*statements, scope=SCOPE):
    """Each statement is its text, or its pieces and its parameters."""
    work = StoredWork()
    for each in statements:
        work.add_write(*(([each], []) if isinstance(each, str) else each), scope)
    return work


def sample_of(table, *changes):
    """Each change is a row before and after. The first column is the key."""
    columns = list(changes[0][0] or changes[0][1])
    rows = [{"before": before, "after": after} for before, after in changes]
    return {"table": table, "columns": columns, "key": columns[:1], "hidden": [], "rows": rows}


WORK = work_of("UPDATE t SET id = -id")


class Asker:
    def __init__(self, connection):
        self.connection = connection
        self.execute = connection.execute

    def call(self, statement, *parameters):
        def text(value):
            if isinstance(value, bytes | None):
                return value
            return (value if isinstance(value, str) else json.dumps(value)).encode()

        result = self.connection.pgconn.exec_params(statement, [text(each) for each in parameters])
        if result.error_message:
            raise errors.error_from_result(result)
        row = [result.get_value(0, column) for column in range(result.nfields)]
        return tuple(None if each is None else each.decode() for each in row)

    def begin(self, level="READ COMMITTED"):
        self.execute(f"BEGIN ISOLATION LEVEL {level}")
        return self

    def ask(self, work=WORK, changes=CHANGES, *, destroyed=(), wanted=True, limit=None, key=False):
        """The answer, the id and the detail."""
        rows = sum(count for actions in changes.values() for count in actions.values())
        facts = (work.digest(), changes, destroyed, wanted, limit, rows, key, "r-1")
        return self.call(calls.ASK, *facts, None, None)[:3]

    def store(
        self,
        work=WORK,
        changes=CHANGES,
        *,
        reasons=("It changes more than 100 rows.",),
        destroyed=(),
        sample=None,
        seconds=86400,
        key=False,
        losses=(),
        effect=None,
    ):
        """The id, the status, whether it is new, and the note."""
        self.execute(BEGIN_AFRESH)
        try:
            stored = (work.text(), work.ignored(), reasons, changes, destroyed, sample)
            return self.call(calls.REQUEST, *stored, seconds, key, losses, effect, *NO_REPLAY)[:4]
        finally:
            self.execute("COMMIT")

    def request(self, *arguments, **options):
        return self.store(*arguments, **options)[0]

    def status(self, request_id):
        return self.execute("SELECT * FROM pgguard.approval(%s)", [request_id]).fetchone()

    def rehearse(self, *statements):
        """The sample of some work, which is then rolled back."""
        journaled = Journaled(self.connection).begin(*statements)
        sample = json.dumps(journaled.sample())
        journaled.rollback()
        return sample

    def commit(self, receipt_id, *statements):
        """Commits work into the journal."""
        journaled = Journaled(self.connection).begin(*statements)
        journaled.receipt_id = receipt_id
        journaled.commit()


def request_in(message):
    """The id in an `approval_required` message."""
    assert "pgguard[approval_required]" in message, message
    return re.search(r"the request (apr_\w+) is waiting", message, re.IGNORECASE)[1]


class Desk:
    """An approver, who is the superuser, at a database whose table `items` has so many rows."""

    def __init__(self, db, rows=0):
        db.install_ledger()
        db.execute(f"""
            CREATE TABLE items (id int PRIMARY KEY, n int, note text, at timestamptz);
            INSERT INTO items SELECT generate_series(1, {rows}), 0;
            ALTER TABLE items OWNER TO agent
        """)
        self.db = db
        self.connection = db.server.connect(db.name)
        db.cleanup.callback(self.connection.close)

    def approve(self, request, **loosening):
        requests.decide(self.connection, request, True, **loosening)

    def deny(self, request, note):
        requests.decide(self.connection, request, False, note)

    def find(self, request):
        return requests.find(self.connection, request)

    def all(self):
        return requests.search(self.connection, limit=1000)

    def contents(self, request):
        return requests.contents(self.connection, self.find(request))

    def total(self):
        return self.db.value("SELECT sum(n) FROM items")
