"""Holds a transaction to READ ONLY, and to the profile's least isolation level."""

from typing import Final

from pgguard.evidence import probes
from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Wrapper, Writing
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.session.guards import stopping
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Name, Statement
from pgguard.wire.errors import Error

SET_READ_ONLY: Final = b"SET TRANSACTION READ ONLY"
_SHOW_ISOLATION: Final = b"SHOW transaction_isolation"
_OUTCOME: Final = Name("pgguard", "outcome")
_STOP_IF_WRITTEN: Final = stopping.stop_if(
    b"pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"
)
_STOP_IF_USED_XID: Final = stopping.stop_if(b"(%b)" % probes.USED_XID)


def set_modes(work: Work, first: Statement) -> Exchange:
    """Ahead of the first statement that takes a snapshot, after which they are fixed."""
    if work.rules.read_only:
        yield [InternalQuery(SET_READ_ONLY, awaited=False)]
    # outcome() needs a fresh snapshot, so it works only at READ COMMITTED.
    if work.rules.isolates and _OUTCOME not in first.functions:
        shown = InternalQuery(_SHOW_ISOLATION)
        yield [shown]
        if not _is_isolated(work, shown):
            level = (work.profile.isolation or "").upper().encode()
            yield [InternalQuery(b"SET TRANSACTION ISOLATION LEVEL " + level, awaited=False)]


def stop_if_written(work: Work) -> list[InternalQuery]:
    """READ ONLY lets some writes through, and a function can lift it."""
    if not (work.rules.read_only or work.block.writing is Writing.BLOCKED):
        return []
    has_asked = work.attempt.may_have_asked_for_xid()
    return [InternalQuery(_STOP_IF_USED_XID if has_asked else _STOP_IF_WRITTEN, awaited=False)]


def ask_isolation(work: Work) -> InternalQuery | None:
    block = work.block
    is_needed = work.rules.isolates and block.has_written()
    return (
        InternalQuery(_SHOW_ISOLATION)
        if is_needed and block.wrapper is not Wrapper.READ_ONLY
        else None
    )


def require_isolation(work: Work, shown: InternalQuery) -> None:
    if not _is_isolated(work, shown):
        raise Refused(
            Refusal(
                Rule.NOT_ALLOWED,
                f"This transaction ran below the {work.profile.isolation} isolation that the "
                "policy requires.",
                "Send the whole unit again, without lowering its isolation level, and ask "
                "pgguard.outcome() in a transaction of its own.",
            )
        )


def explain_error(work: Work, own: InternalQuery, error: Error) -> None:
    if own.sql in (_STOP_IF_WRITTEN, _STOP_IF_USED_XID) and stopping.is_stop(error):
        work.block.reveal_write()
        work.attempt.note_writing()
        raise Refused(wording.hidden_write(work.rules.read_only, work.rules.require_key))


def _is_isolated(work: Work, shown: InternalQuery) -> bool:
    return shown.value() == b"serializable" or shown.value().decode() == work.profile.isolation
