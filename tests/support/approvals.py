"""Calls the ledger's approval functions over a direct connection, exactly as the proxy does."""

import json

from psycopg import errors

from pgguard.ledger.approvals import calls
from pgguard.ledger.approvals.work import Work

SCOPE = {"search_path": "public", "role": "agent"}
CHANGES = {"public.t": {"update": 2500}}


def work_of(*statements, scope=SCOPE):
    """Each statement is its text, or its pieces and its parameters."""
    work = Work()
    for each in statements:
        work.add_write(*(([each], []) if isinstance(each, str) else each), scope)
    return work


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
