"""Calls the ledger's approval functions over a direct connection, exactly as the proxy does."""

import json
import re

from psycopg import errors

from pgguard.ledger import journal_calls
from pgguard.ledger.approvals import calls, requests
from pgguard.ledger.approvals.work import Work

SCOPE = {"search_path": "public", "role": "agent"}
CHANGES = {"public.t": {"update": 2500}}


def work_of(*statements, scope=SCOPE):
    """Each statement is its text, or its pieces and its parameters."""
    work = Work()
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
        return self.call(calls.ASK, work.digest(), changes, destroyed, wanted, limit, key, "r-1")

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
    ):
        """The id, the status, whether it is new, and the note."""
        self.execute(calls.BEGIN)
        try:
            stored = (work.text(), work.ignored(), reasons, changes, destroyed, sample)
            return self.call(calls.REQUEST, *stored, seconds, key)
        finally:
            self.execute("COMMIT")

    def request(self, *arguments, **options):
        return self.store(*arguments, **options)[0]

    def status(self, request_id):
        return self.execute("SELECT * FROM pgguard.approval(%s)", [request_id]).fetchone()

    def rehearse(self, *statements):
        """The sample of some work, which is then rolled back."""
        self.begin().call(journal_calls.START)
        for statement in statements:
            self.execute(statement)
        (sample,) = self.call(journal_calls.SAMPLE)
        self.execute("ROLLBACK")
        return sample

    def commit(self, receipt_id, *statements):
        """Commits work into the journal."""
        self.begin().call(journal_calls.START)
        for statement in statements:
            self.execute(statement)
        (summary,) = self.call(journal_calls.SUMMARY, receipt_id)
        self.call(journal_calls.SEAL, {"id": receipt_id}, journal_calls.Summary(summary).why_not())
        self.execute("COMMIT")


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

    def approve(self, request, up_to=None):
        requests.decide(self.connection, request, True, up_to=up_to)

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
