"""The one check of the ledger's format, and the refusals for a ledger that cannot be used."""

from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.schema import calls
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import InternalQuery
from pgguard.wire.errors import Error

_INSTALL: Final = "Stop, and ask an operator to run: pgguard ledger install --dsn <this database>"


def check(work: Work) -> list[InternalQuery]:
    """Once in a session, or for a profile that needs the ledger, until it is there."""
    rules = work.rules
    if is_current(work) or (is_checked(work) and not (rules.journals or rules.compares_work)):
        return []
    asked = InternalQuery(calls.CHECK_FORMAT, awaited=False)
    work.memory.check_ledger(asked)
    return [asked]


def is_checked(work: Work) -> bool:
    asked = work.memory.ledger_check
    return asked is not None and not asked.due


def is_current(work: Work) -> bool:
    asked = work.memory.ledger_check
    return asked is not None and not asked.due and asked.value() == b"t"


def require_fit_for_writes(work: Work) -> None:
    """Ask once the check has been answered."""
    asked = work.memory.ledger_check
    if not is_current(work):
        if work.rules.journals:
            raise Refused(missing(work))
    elif work.rules.asks and asked is not None and asked.row(2)[1] == b"t":
        raise Refused(can_be_changed())


def explain_error(work: Work, own: InternalQuery, error: Error) -> None:
    if calls.is_call(own.sql) and error.sqlstate in calls.MISSING_SQLSTATES:
        if own.sql == calls.CLAIM_KEY or error.sqlstate != calls.NO_PRIVILEGE:
            work.memory.check_ledger(None)
            raise Refused(missing(work))


def missing(work: Work) -> Refusal:
    happened = f"This database has no usable pgguard ledger of format {calls.FORMAT}"
    if not work.rules.journals:
        needers = "keys, duplicate_window and approvals"
        return Refusal(Rule.LEDGER_MISSING, f"{happened}, which {needers} need.", _INSTALL)
    return Refusal(
        Rule.JOURNAL_MISSING,
        f"{happened}, and the policy has every write recorded in its journal.",
        f"{_INSTALL}, and then: pgguard journal watch --dsn <this database> <tables>",
    )


def can_be_changed() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "This role can change pgguard's ledger, as its owner, a member of its owner or a "
        "superuser. It could name its own approvers, so under a policy that asks for approval it "
        "may not write.",
        "Stop, and ask an operator to give the ledger an owner that no agent can become, or to "
        "give this agent another role.",
    )
