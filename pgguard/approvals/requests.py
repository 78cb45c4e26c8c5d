"""Lists, reads and decides requests, as the approver whose connection it is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final

from psycopg import Connection
from psycopg.rows import class_row

from pgguard.approvals.principals import on_whose_behalf
from pgguard.approvals.reading import Write, read_work
from pgguard.approvals.samples import Sample
from pgguard.evidence.headlines import Effect, at_stake, effects_of, headline, summary
from pgguard.schema import admin

STATUSES: Final = ("pending", "approved", "denied", "applied", "failed", "withdrawn", "expired")
MAX_UP_TO: Final = 10**15


@dataclass(frozen=True)
class Request:
    id: str
    status: str
    login: str
    application: str
    created_at: datetime
    expires_at: datetime
    reasons: list[str]
    changes: dict[str, dict[str, int]]  # rows, by table and action
    destroyed: list[str]
    approved: bool | None
    decided_by: str | None
    decided_at: datetime | None
    note: str | None
    up_to: int | None
    applied_at: datetime | None
    receipt_id: str | None
    replaced_by: str | None
    # Each has `what`, `count` (or None), `unit`, `exact`, and either `back_by` or `why_not`.
    losses: list[dict[str, Any]]
    unbound: list[str]  # tables that only their counts bind, and hidden columns of the others
    may_differ: list[str]  # as table.column: new keys, references to them, defaults and ignores
    replayable: bool  # its stored statements would do the same work again
    why_not_replayable: str | None  # to follow "because"; None also if that was never judged
    follows: str | None  # the unused approval that this work went beyond
    differences: list[str]  # how, in sentences
    any_values: bool
    batches_up_to: int | None
    batch_rows: int  # that have committed in batches so far
    reason: str | None  # the agent's own words, which nobody has checked
    applier: str  # who runs it once it is approved: "pgguard", or the "agent" by sending it again
    withdrawn_at: datetime | None
    failed_at: datetime | None
    failure: str | None  # why applying it failed, while its status is failed
    principal: dict[str, Any] | None  # as pgguard.principal_on_record() gives it
    undone_at: datetime | None  # if it was applied, and then undone
    undone_by: str | None
    is_partly_undone: bool

    @property
    def state(self) -> str:
        """Its status, as a person is told it."""
        if self.undone_at is None:
            return self.status
        return "partly undone" if self.is_partly_undone else "undone"

    @property
    def behalf(self) -> str:
        return on_whose_behalf(self.principal)

    @property
    def rows(self) -> int:
        return sum(sum(actions.values()) for actions in self.changes.values())

    def effects(self) -> list[Effect]:
        return effects_of(self.changes)

    def headline(self) -> str:
        return headline(self.effects(), self.destroyed, self.losses)

    def at_stake(self) -> str:
        return at_stake(self.losses)

    def summary(self) -> str:
        return summary(self.effects(), self.destroyed, self.losses)


@dataclass(frozen=True)
class Contents:
    writes: list[Write] | None  # None if the proxy can't have stored it, so no resend can match
    samples: list[Sample]


@contextmanager
def in_ledger(connection: Connection[Any]) -> Iterator[None]:
    with admin.transaction(connection):
        admin.require_current(connection)
        yield


def search(
    connection: Connection[Any],
    statuses: Sequence[str] = (),
    *,
    login: str | None = None,
    before: str | None = None,
    limit: int,
) -> list[Request]:
    """Newest first. `before` is the id that ended the previous page."""
    return _select(connection, [None, list(statuses) or None, login, before, limit])


def find(connection: Connection[Any], request_id: str) -> Request | None:
    return next(iter(_select(connection, [request_id, None, None, None, 1])), None)


def _select(connection: Connection[Any], arguments: list[object]) -> list[Request]:
    with in_ledger(connection), connection.cursor(row_factory=class_row(Request)) as cursor:
        query = "SELECT * FROM pgguard.list_approvals(%s, %s, %s, %s, %s)"
        return cursor.execute(query, arguments).fetchall()


def contents(connection: Connection[Any], request: Request) -> Contents:
    with in_ledger(connection):
        query = "SELECT * FROM pgguard.read_approval(%s)"
        row = connection.execute(query, [request.id]).fetchone()
        if row is None:
            raise admin.LedgerError(f"the request {request.id} has just been pruned")
        work, ignored, samples = row
        return Contents(read_work(connection, work, ignored), list(map(Sample.of, samples)))


def decide(
    connection: Connection[Any],
    request_id: str,
    approve: bool,
    note: str | None = None,
    up_to: int | None = None,
    *,
    any_values: bool = False,
    batches_up_to: int | None = None,
) -> None:
    """An approval may be loosened in one of the three ways."""
    with in_ledger(connection):
        query = "SELECT pgguard.decide_approval(%s, %s, %s, %s, %s, %s)"
        connection.execute(query, [request_id, approve, note, up_to, any_values, batches_up_to])


def retry(connection: Connection[Any], request_id: str) -> None:
    """Makes a failed request an approved one again."""
    with in_ledger(connection):
        connection.execute("SELECT pgguard.retry_approval(%s)", [request_id])


def count_waiting(connection: Connection[Any]) -> int:
    with in_ledger(connection):
        [(waiting,)] = connection.execute("SELECT requests FROM pgguard.approvals_waiting()")
        return int(waiting)
