"""Runs a request's stored statements again, through a proxy, and says how that went."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Final

import msgspec
import psycopg

from pgguard.client.answers import Answer, Failure, Outcome
from pgguard.client.client import Client
from pgguard.client.connection import Connection, pause
from pgguard.client.job import Job, Parameter, Statement
from pgguard.evidence.headlines import effects_of, headline
from pgguard.policy.decide.refusal import Rule
from pgguard.schema.circumstances import SETTINGS, Circumstances

CONFLICT_TRIES: Final = 3
CONFLICT_PAUSE: Final = 0.5
# A serialization failure, a deadlock and a lock that was not to be had.
_CONFLICTS: Final = ("40001", "40P01", "55P03")
_LEVELS: Final = ("read committed", "repeatable read", "serializable")
# Stored work leaves these out where they have these values, which need not be the login's.
_DEFAULT_SCOPE: Final = {"role": "none", "search_path": '"$user", public'}


class UnreplayableError(Exception):
    """Its message follows "because"."""


class Asker(msgspec.Struct, frozen=True):
    """The principal that the proxy proved when it stored the request."""

    subject: str | None = None
    pinned: dict[str, str] = {}


class StoredRequest(msgspec.Struct, frozen=True):
    """What `pgguard.approved_work()` gives."""

    status: str
    is_open: bool  # neither expired nor replaced
    receipt_id: str | None
    batch_receipt_id: str | None
    why_not_replayable: str | None
    principal: Asker | None
    application: str
    reason: str | None
    circumstances: Any
    changes: dict[str, dict[str, int]]
    destroyed: list[str]
    work: str
    ignored: str

    @property
    def receipt(self) -> str | None:
        """That of the commit of the work that the request shows, if there has been one."""
        return self.batch_receipt_id or self.receipt_id

    def headline(self) -> str:
        return headline(effects_of(self.changes), self.destroyed)

    def asked_under(self) -> Circumstances:
        try:
            return msgspec.convert(self.circumstances, Circumstances)
        except msgspec.ValidationError:
            raise UnreplayableError("it was stored without its settings") from None


@dataclass(frozen=True)
class Try:
    """With no `cause`, the work has committed."""

    answer: Answer
    cause: str = ""  # for the ledger
    code: str = ""  # the rule or the SQLSTATE, which unlike a message holds no data
    may_pass: bool = False  # a connection broke, or the role must wait: nothing is settled


def read_request(connection: Connection, request: str, claim: str = "") -> StoredRequest | None:
    """None unless this login made it, or holds its claim."""
    with connection.reading():
        [(text,)] = connection.fetch("SELECT pgguard.approved_work($1, $2)", request, claim)
    return None if text is None else msgspec.convert(json.loads(text), StoredRequest)


def finish(connection: Connection, request: str, cause: str, claim: str = "") -> str | None:
    """Records how a try went. Gives the status, which is `applied` if a resend got there first."""
    with connection.writing():
        query = "SELECT pgguard.finish_applying($1, $2, $3)"
        [(status,)] = connection.fetch(query, request, claim, cause.replace("\0", ""))
    return status


def job_of(request: str, stored: StoredRequest) -> Job:
    """Raises UnreplayableError. An agent with a direct login can store anything."""
    if stored.why_not_replayable:
        raise UnreplayableError(stored.why_not_replayable)
    under = stored.asked_under()
    deferring = (Statement("SET CONSTRAINTS ALL DEFERRED"),) if under.defers else ()
    try:
        return Job(
            (*deferring, *_statements(json.loads(stored.work), iter(json.loads(stored.ignored)))),
            key=under.key,
            digest=under.identity,
            reason=stored.reason or "",
            scope={name: value for name, value in under.settings.items() if name in SETTINGS},
            modes=f"ISOLATION LEVEL {under.isolation}" if under.isolation in _LEVELS else "",
            applies=request,
        )
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, RecursionError):
        raise UnreplayableError("its stored statements cannot be read") from None


def _statements(items: list[Any], ignored: Iterator[Any]) -> list[Statement]:
    """From the form that `schema.stored_work` describes."""

    def filled(each: Any) -> Any:
        return next(ignored) if isinstance(each, dict) and "ignored" in each else each

    statements: list[Statement] = []
    latest: dict[str, Any] = {}
    for item in items:
        if "copy" in item:
            statements[-1] = replace(statements[-1], copy_data=_encoded(item["copy"]))
            continue
        latest |= item
        sql = "".join([filled(piece) for piece in latest["sql"]])
        parameters = tuple([_parameter(filled(each)) for each in item["parameters"]])
        scope = _DEFAULT_SCOPE | msgspec.convert(latest["scope"], dict[str, str])
        if sql[:8].upper() == "PREPARE ":  # each EXECUTE is stored behind its definition
            statements.append(Statement("DEALLOCATE ALL", scope=scope))
        statements.append(Statement(sql, parameters, scope=scope))
    return statements


def _parameter(value: dict[str, Any] | None) -> Parameter:
    if value is None:
        return Parameter(None)
    if "hex" in value:
        return Parameter(bytes.fromhex(value["hex"]), int(value["type"]), is_binary=True)
    return Parameter(_encoded(value["text"]), int(value["type"]))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def run(client: Client, job: Job) -> Try:
    """Raises UnguardedError."""
    answer = client.commit(job)
    for _ in range(CONFLICT_TRIES - 1):
        if answer.failure is None or answer.failure.sqlstate not in _CONFLICTS:
            break
        if pause(CONFLICT_PAUSE, client.limit(client.timeout)):
            answer = client.commit(job)
    if answer.outcome is Outcome.COMMITTED:
        return Try(answer)
    if answer.request is not None and answer.is_held:
        cause = f"Its effect is no longer what was approved. It waits as {answer.request.id}."
        return Try(answer, cause, Rule.APPROVAL_REQUIRED.value)
    failure = answer.failure or Failure(answer.note or "The transaction was rolled back.")
    cause = failure.message.replace(" Send ROLLBACK first.", "")
    may_pass = answer.outcome is Outcome.UNKNOWN or _may_pass(failure)
    return Try(answer, cause, failure.rule or name_of(failure.sqlstate), may_pass)


def _may_pass(failure: Failure) -> bool:
    """An administrator's pg_terminate_backend, which is 57P01, is not tried again by itself."""
    is_lost = failure.sqlstate is None or failure.sqlstate.startswith("08")
    return is_lost or failure.is_by(Rule.BUDGET_EXHAUSTED)


def name_of(sqlstate: str | None) -> str:
    """Such as "23505 UniqueViolation"."""
    if not sqlstate:
        return "connection_lost"
    try:
        return f"{sqlstate} {psycopg.errors.lookup(sqlstate).__name__}"
    except KeyError:
        return sqlstate
