"""The record of one attempt: a transaction, or a request outside any."""

from datetime import UTC, datetime
from enum import Enum, StrEnum
from functools import lru_cache
from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.policy.decide.refusal import Rule
from pgguard.session.record.usage import Usage
from pgguard.sql.facts import Kind, Statement

# Version 1 had no number. Its markers were made with no regard to scope.
RECEIPT_VERSION: Final = 2
MAX_LISTED_WRITES: Final = 100
MAX_LISTED_STATEMENTS: Final = 20
_FRACTIONS: Final = [f".{each:03}+00:00" for each in range(1000)]
_TAKE_XID: Final = ("txid_current", "pg_current_xact_id")


class Outcome(StrEnum):
    COMMITTED = "committed"
    ROLLED_BACK = "rolled_back"
    ALREADY_APPLIED = "already_applied"
    UNKNOWN = "unknown"


_UNCOMMITTED: Final = {
    Outcome.ROLLED_BACK: "it did not commit",
    Outcome.ALREADY_APPLIED: "it repeated other work, and changed nothing",
    Outcome.UNKNOWN: "it is not known to have committed",
}


class Result(Enum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REFUSED = "refused"
    RECOVERY_FAILED = "recovery_failed"


@mypyc_attr(acyclic=True)
class Write:
    """A write that ran. `rows` is -1 when its command tag does not say how many it changed."""

    def __init__(self, statement: Statement, rows: int) -> None:
        self.statement = statement
        self.rows = rows

    def as_json(self) -> dict[str, object]:
        statement = self.statement
        entry: dict[str, object] = {
            "kind": str(statement.kind),
            "command": statement.command,
            "tables": [str(table) for table in statement.targets],
            "rows": self.rows if self.rows >= 0 else None,
        }
        if statement.kind is Kind.READ:
            entry["functions"] = [str(function) for function in statement.functions]
        return entry


# Shared, and so replaced and never added to.
_NO_STATEMENTS: Final[list[Statement]] = []
_NO_WRITES: Final[list[Write]] = []


@mypyc_attr(acyclic=True)
class Attempt:
    """Times are seconds on the session's clock, which counts from the Unix epoch."""

    def __init__(self, session_id: str, number: int) -> None:
        self.session_id = session_id
        self.number = number
        self.place = 0  # in its agent's history
        self.scope: dict[str, int] | None = None  # see `ClientScope`
        self.started = 0.0
        self.ended = 0.0
        self.outcome = Outcome.UNKNOWN
        self.result = Result.SUCCEEDED
        self.rule: Rule | None = None  # in observe mode, the first that would have refused it
        self.sqlstate = ""
        self.failed_command = ""
        self.key = ""
        self.statements = _NO_STATEMENTS
        self.statement_count = 0
        self._latest: Statement | None = None
        self.writing = False  # it held or attempted a write, so it has a receipt
        self.has_read = False
        # Where there are autocommit_tables: whether it had statements on those, and on others.
        self.has_exempt_work = False
        self.has_own_work = False
        self.fenced = False  # it came after its transaction had already been rolled back
        self.may_have_committed = False  # it ran something that can commit by itself
        self.writes = _NO_WRITES
        self.write_count = 0
        self.tagged_rows = 0
        # By table, triggers and cascades included, where the journal or the server was asked.
        self.changed_rows: dict[str, int] | None = None
        self.transaction_id = ""  # the server's, where a guard came to know it
        self.why_not: str | None = "the profile has no journal"  # None if a commit can be undone
        self.losses: list[dict[str, object]] | None = None  # of data, and what brings each back
        self.unwatched = ""  # a table that it wrote to, and that the journal does not watch
        self.checks: dict[str, bool] | None = None
        self.usage: Usage | None = None
        self.audit_settings: dict[str, str] | None = None  # the last values that were seen
        self.original: object = None  # the stored receipt, when the work was already applied
        self.approval = ""  # the request that held it, or whose approval it used
        self.new_request = ""  # what the work would do, if this attempt made that request

    @property
    def id(self) -> str:
        return f"{self.session_id}-{self.number}"

    def add_statement(self, statement: Statement, now: float, fenced: bool) -> None:
        if self.statement_count == 0:
            self.started = now
            self.fenced = fenced
            self.statements = [statement]
        elif self.statement_count < MAX_LISTED_STATEMENTS:
            self.statements.append(statement)
        self.statement_count += 1
        self._latest = statement

    def use(self) -> Usage:
        if self.usage is None:
            self.usage = Usage()
        return self.usage

    def drop_usage(self) -> None:
        self.usage = None

    def all_statements(self) -> list[Statement]:
        """Those listed, and then each other that its usage has kept."""
        return [*self.statements, *self.use().later.values()]

    def has_listed(self, statement: Statement) -> bool:
        return statement is self._latest or any(each is statement for each in self.statements)

    def may_have_asked_for_xid(self) -> bool:
        if self.statement_count > len(self.statements):
            return True
        return any(
            each.name in _TAKE_XID for listed in self.statements for each in listed.functions
        )

    def note_writing(self) -> None:
        self.writing = True

    def note_key(self, key: str) -> None:
        self.key = key

    def note_read(self) -> None:
        self.has_read = True

    def note_subject(self, is_exempt: bool) -> None:
        if is_exempt:
            self.has_exempt_work = True
        else:
            self.has_own_work = True

    def is_exempt(self) -> bool:
        return self.has_exempt_work and not self.has_own_work

    def note_possible_commit(self) -> None:
        self.may_have_committed = True

    def add_write(self, statement: Statement, rows: int) -> None:
        if self.write_count == 0:
            self.writes = [Write(statement, rows)]
        elif self.write_count < MAX_LISTED_WRITES:
            self.writes.append(Write(statement, rows))
        self.write_count += 1
        if rows > 0:
            self.tagged_rows += rows

    def runs(self) -> list[tuple[Statement, int]]:
        return [(write.statement, write.rows) for write in self.writes]

    def keep_writes(self, count: int, tagged_rows: int) -> None:
        """Forget the writes that ROLLBACK TO undid."""
        del self.writes[count:]
        self.write_count = count
        self.tagged_rows = tagged_rows

    def wrote_nothing(self) -> None:
        """The server says that the functions which might have written did not."""
        self.writing = False
        self.keep_writes(0, 0)

    def note_changes(self, rows_by_table: dict[str, int]) -> None:
        self.writing = self.writing or bool(rows_by_table)
        if self.writing:
            self.changed_rows = rows_by_table

    def note_transaction_id(self, transaction_id: str) -> None:
        self.transaction_id = transaction_id or self.transaction_id

    def note_undoable(self, why_not: str | None) -> None:
        self.why_not = why_not

    def note_losses(self, losses: list[dict[str, object]]) -> None:
        self.losses = losses

    def note_unwatched(self, table: str) -> None:
        self.unwatched = table

    def note_check(self, name: str, passed: bool) -> None:
        self.checks = {**(self.checks or {}), name: passed}

    def forget_check(self, name: str) -> None:
        if self.checks is not None:
            self.checks.pop(name, None)

    def note_original(self, receipt: object) -> None:
        self.original = receipt

    def note_approval(self, request: str, headline_if_new: str = "") -> None:
        self.approval = request
        self.new_request = headline_if_new

    def set_result(self, result: Result) -> None:
        self.result = result

    def blame_rule(self, rule: Rule) -> None:
        self.rule = rule

    def blame(self, sqlstate: str, statement: Statement | None) -> None:
        self.sqlstate = sqlstate
        if statement is not None:
            self.failed_command = statement.command

    def split_off(self) -> "Attempt":
        """An attempt for one failed read, which this transaction outlives."""
        read = Attempt(self.session_id, self.number)
        read.result = Result.FAILED
        self.result = Result.SUCCEEDED
        self.number += 1
        return read

    def end(self, outcome: Outcome, now: float) -> None:
        if self.original is not None and self.rule is Rule.ALREADY_APPLIED:
            outcome = Outcome.ALREADY_APPLIED
        elif outcome is Outcome.ROLLED_BACK and self.may_have_committed:
            outcome = Outcome.UNKNOWN
        self.outcome = outcome
        self.ended = now
        if self.statement_count == 0:
            self.started = now

    def take_scope(self, scope: dict[str, int] | None) -> None:
        self.scope = scope

    def take_place(self, place: int) -> None:
        self.place = place

    def rows_changed(self) -> int:
        return self.tagged_rows if self.changed_rows is None else sum(self.changed_rows.values())

    def receipt(self) -> dict[str, object]:
        """Holds names and counts, and of the client's values only the key."""
        return self._receipt(self.outcome, self.ended)

    def receipt_once_committed(self, now: float) -> dict[str, object]:
        """What the ledger stores, in the transaction itself."""
        return self._receipt(Outcome.COMMITTED, now)

    def _receipt(self, outcome: Outcome, ended: float) -> dict[str, object]:
        why_not = self.why_not if outcome is Outcome.COMMITTED else _UNCOMMITTED[outcome]
        receipt: dict[str, object] = {
            "version": RECEIPT_VERSION,
            "id": self.id,
            "outcome": str(outcome),
            "key": self.key or None,
            "transaction_id": self.transaction_id or None,
            "undoable": why_not is None,
            "why_not": why_not,
            "restorable": False,
            "started_at": timestamp(self.started),
            "ended_at": timestamp(ended),
            "writes": [write.as_json() for write in self.writes],
            "checks": [{"name": name, "passed": ok} for name, ok in (self.checks or {}).items()],
        }
        if self.write_count > len(self.writes):
            receipt["writes_omitted"] = self.write_count - len(self.writes)
        if self.changed_rows is not None:
            receipt["rows_changed"] = self.rows_changed()
            receipt["rows_changed_by_table"] = self.changed_rows
        if self.losses is not None and outcome is Outcome.COMMITTED:
            receipt["restorable"] = any(each["back_by"] == "restore" for each in self.losses)
            receipt["losses"] = self.losses[:MAX_LISTED_WRITES]
            if len(self.losses) > MAX_LISTED_WRITES:
                receipt["losses_omitted"] = len(self.losses) - MAX_LISTED_WRITES
        if self.approval:
            receipt["approval"] = self.approval
        if self.original is not None:
            receipt["original"] = self.original
        return receipt

    def audited(self) -> dict[str, str]:
        if self.audit_settings is None:
            self.audit_settings = {}
        return self.audit_settings

    def summary(self) -> dict[str, object]:
        """The attempt as history and the audit log show it."""
        return {
            "id": self.id,
            "started_at": timestamp(self.started),
            "ended_at": timestamp(self.ended),
            "result": self.result.value,
            "outcome": self.outcome.value,
            "rule": None if self.rule is None else self.rule.value,
            "sqlstate": self.sqlstate or None,
            "sql": [statement.redacted for statement in self.statements],
            "statements": self.statement_count,
            "receipt": self.receipt() if self.writing else None,
        }


def timestamp(seconds: float) -> str:
    whole, milliseconds = divmod(int(seconds * 1000), 1000)
    return _to_the_second(whole) + _FRACTIONS[milliseconds]


@lru_cache(maxsize=16)
def _to_the_second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")
