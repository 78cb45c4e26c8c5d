"""What comes back: receipts, refusals, requests for approval and rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import psycopg

from pgguard.policy.decide.refusal import Rule

Fields = Mapping[str, Any]  # a JSON object, with whatever a newer proxy adds to it


class Outcome(StrEnum):
    COMMITTED = "committed"
    ROLLED_BACK = "rolled_back"
    ALREADY_APPLIED = "already_applied"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Receipt:
    fields: Fields

    @staticmethod
    def of(value: object) -> "Receipt | None":
        """A role can store any JSON under its own keys, by calling the ledger directly."""
        return Receipt(value) if isinstance(value, dict) else None

    @property
    def id(self) -> str:
        return str(self.fields.get("id") or "")

    @property
    def original(self) -> "Receipt | None":
        """That of the transaction which did the work, if this one repeated it."""
        return Receipt.of(self.fields.get("original"))

    def is_from(self, session: str) -> bool:
        return self.id.startswith(f"{session}-")


@dataclass(frozen=True)
class Failure:
    """An error from Postgres, a refusal by pgguard, or a lost connection."""

    message: str
    sqlstate: str | None = None
    rule: str | None = None  # set for a refusal
    detail: str | None = None
    hint: str | None = None
    statement: int | None = None  # its index in the job
    position: int | None = None  # in that statement, in characters from 1

    @staticmethod
    def of(error: psycopg.Error, statement: int | None = None) -> "Failure":
        diag = error.diag
        message = diag.message_primary or str(error).strip()
        position = diag.statement_position
        return Failure(
            message,
            error.sqlstate,
            diag.constraint_name if message.startswith("pgguard[") else None,
            diag.message_detail,
            diag.message_hint,
            statement,
            int(position) if position and statement is not None else None,
        )

    def is_by(self, *rules: Rule) -> bool:
        return any(self.rule == rule.value for rule in rules)

    @property
    def facts(self) -> Fields:
        """A refusal's DETAIL, where that is a JSON object."""
        try:
            facts = json.loads(self.detail or "") if self.rule else None
        except ValueError:
            return {}
        return facts if isinstance(facts, dict) else {}


@dataclass(frozen=True)
class Request:
    """A request for approval."""

    id: str
    status: str  # pending, approved, denied, applied, failed, withdrawn or expired
    note: str | None = None  # the approver's, or why applying failed
    fields: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class KeyStatus:
    """What the ledger knows of a key. Only an asker in the work's scope gets the receipt."""

    status: str  # committed, in_progress, not_found or key_reused
    receipt: Receipt | None


@dataclass(frozen=True)
class Column:
    name: str
    type_oid: int


@dataclass
class Rows:
    """One statement's result, with its values in Postgres's text form."""

    tag: str = ""
    columns: tuple[Column, ...] = ()
    rows: list[tuple[str | None, ...]] = field(default_factory=list)
    is_cut: bool = False


@dataclass(frozen=True)
class Answer:
    outcome: Outcome
    receipt: Receipt | None = None  # None if the job only read, or no receipt could be had
    failure: Failure | None = None
    preview: Failure | None = None  # the proxy gives a preview in the form of a refusal
    results: tuple[Rows, ...] = ()  # one for each statement that finished
    note: str = ""  # how a broken connection was settled

    @property
    def request(self) -> Request | None:
        """The request that holds the job, or that a person denied."""
        failure = self.failure
        if failure is None or not failure.is_by(Rule.APPROVAL_REQUIRED, Rule.APPROVAL_DENIED):
            return None
        facts = failure.facts
        if "id" not in facts:
            return None  # none could be stored
        return Request(str(facts["id"]), str(facts.get("status")), facts.get("note"), facts)

    @property
    def is_held(self) -> bool:
        return self.request is not None and self.request.status != "denied"

    @property
    def is_certain(self) -> bool:
        """False for `already_applied` with no key, where only a like change is known of."""
        return self.failure is None or self.failure.facts.get("certain") is not False
