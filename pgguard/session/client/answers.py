"""Statements that pgguard answers itself: SHOW pgguard.*, and the end of a fenced transaction."""

import json
from typing import Final

from pgguard.policy.decide.block import Wrapper
from pgguard.session.context import Context
from pgguard.session.state.flow import Steps
from pgguard.session.state.internal import InternalQuery
from pgguard.session.transaction import abort, lifecycle
from pgguard.session.transaction.commit import rehearse
from pgguard.session.transaction.recovery import roll_back
from pgguard.session.transaction.waiting import settle
from pgguard.sql.facts import Statement
from pgguard.wire import backend, tags, values
from pgguard.wire.frames import frame

SHOW_TAG: Final = backend.CommandComplete.build(tag=b"SHOW")
_ROLLBACK_TAG: Final = backend.CommandComplete.build(tag=b"ROLLBACK")
_SHOW_COST: Final = 16
_UNKNOWN: Final = (
    "This proxy has no record, which means unknown, not that nothing committed: its memory is "
    "short, per replica, and lost on restart. For keyed work, send "
    "SELECT * FROM pgguard.outcome('<key>'); otherwise read the data."
)


def is_shown(s: Context, statement: Statement | None) -> bool:
    return statement is not None and bool(statement.shows) and s.rules.enforcing


def describe(statement: Statement, format_code: int) -> bytes:
    return backend.text_column(f"pgguard.{statement.shows}".encode(), format_code)


def answer(s: Context, statement: Statement, with_description: bool) -> Steps:
    yield from settle(s)
    if statement.shows == "preview":
        s.clock.charge(_SHOW_COST)
        previewed = yield from rehearse(s)
        yield from abort.refuse(s, previewed, statement)
    if statement.shows:
        s.clock.charge(_SHOW_COST)
        value = _receipt(s) if statement.shows == "receipt" else _history(s)
        if with_description:
            s.outbox.send(describe(statement, 0))
        s.outbox.send(frame(tags.DATA_ROW, values.pack((json.dumps(value).encode(),))))
        s.outbox.send(SHOW_TAG)
        return
    if s.block.wrapper is not Wrapper.NONE:
        yield from roll_back(s)
    lifecycle.start_statement(s, statement)
    lifecycle.complete_statement(s, statement, _ROLLBACK_TAG)
    s.outbox.send(_ROLLBACK_TAG)
    if statement.chain:
        s.server.send_internal(InternalQuery(b"BEGIN " + s.block.modes.encode()))


def _receipt(s: Context) -> dict[str, object]:
    record = s.record
    own = record.last_writing
    is_own = own is not None and record.scope.covers(own.scope)
    attempt = own if is_own else record.agent.last_write(record.scope)
    if attempt is None:
        return {"outcome": "unknown", "note": _UNKNOWN}
    return {**attempt.receipt(), "other_session": not is_own}


def _history(s: Context) -> dict[str, object]:
    attempts = [attempt.summary() for attempt in s.record.agent.history(s.record.scope)]
    return {"attempts": attempts} if attempts else {"attempts": attempts, "note": _UNKNOWN}
