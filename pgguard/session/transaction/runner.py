"""Sends what a guard's step yields, and waits where it must."""

from collections.abc import Generator

from pgguard.schema.calls import BEGIN_AFRESH
from pgguard.session.commit import phases
from pgguard.session.context import Context
from pgguard.session.guards import modes
from pgguard.session.guards.guard_set import GuardSet
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.failure import Failure
from pgguard.session.state.flow import Steps
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.session.transaction import abort, principal
from pgguard.session.transaction.waiting import drain, settle
from pgguard.sql.facts import Statement


def begin_guards(s: Context, first: Statement | None) -> Generator[None, None, GuardSet]:
    transaction = s.transaction
    work = Work(
        s.rules, s.block, transaction.attempt, s.dialect, s.settings, s.server, s.clock,
        transaction.memory, s.record.vitals.login, s.services.approvals,
    )  # fmt: skip
    guards = GuardSet(work)
    transaction.set_guards(guards)
    if first is not None and (s.rules.read_only or s.rules.isolates):
        yield from run(s, modes.set_modes(work, first))
    return guards


def send(s: Context, statements: list[InternalQuery]) -> None:
    for own in statements:
        s.server.send_internal(own)


def play(s: Context, rounds: Exchange) -> Steps:
    """As `run`, but a guard's refusal is the caller's to catch."""
    for batch in rounds:
        waits = not batch
        for own in batch:
            s.server.send_internal(own)
            waits = waits or own.awaited
        if waits:
            yield from settle(s)


def run(s: Context, rounds: Exchange) -> Steps:
    refused: Refused | None = None
    try:
        yield from play(s, rounds)
    except Refused as raised:
        refused = raised.with_traceback(None)
    if refused is not None:
        yield from abort.refuse(s, refused.refusal, None, refused.afterwards)


def follow_up(s: Context, failure: Failure) -> Steps:
    """After the rollback, let a guard explain its statement's error, or act on its refusal."""
    transaction = s.transaction
    guards, own, error = transaction.guards, failure.own, failure.error
    rounds = failure.afterwards
    if guards is not None and own is not None and error is not None and failure.refusal is None:
        rounds = phases.explain_error(guards, transaction.commit, own, error)
    if rounds is None:
        return
    try:
        for batch in rounds:
            for statement in batch:
                s.server.send_internal(statement)
                if statement.sql == BEGIN_AFRESH and s.rules.pins_principal:
                    principal.pin_again(s)
            s.server.send_sync()
            yield from drain(s)
    except Refused as refused:
        preview = transaction.preview
        failure.refuse(refused.refusal if preview is None else preview.answer(refused.refusal))
