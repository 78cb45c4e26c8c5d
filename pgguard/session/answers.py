"""Statements that pgguard answers itself: SHOW pgguard.*, and the end of a fenced transaction."""

import json
from typing import Final

from pgguard.policy.decide.standing import Phase, Wrapper, ends_transaction
from pgguard.session import progress
from pgguard.session.recovery import roll_back
from pgguard.session.state import State, Steps
from pgguard.session.upstream import send_own, settle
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


def is_shown(s: State, statement: Statement | None) -> bool:
    return statement is not None and bool(statement.shows) and s.rules.enforcing


def is_answered(s: State, statement: Statement) -> bool:
    fenced = s.standing.phase is Phase.FENCED
    return is_shown(s, statement) or (fenced and ends_transaction(statement))


def describe(statement: Statement, format_code: int) -> bytes:
    return backend.text_column(f"pgguard.{statement.shows}".encode(), format_code)


def answer(s: State, statement: Statement, with_description: bool) -> Steps:
    yield from settle(s)
    if statement.shows:
        s.turn_left -= _SHOW_COST
        value = _receipt(s) if statement.shows == "receipt" else _history(s)
        if with_description:
            s.to_client.append(describe(statement, 0))
        s.to_client.append(frame(tags.DATA_ROW, values.pack((json.dumps(value).encode(),))))
        s.to_client.append(SHOW_TAG)
        return
    if s.standing.wrapper is not Wrapper.NONE:
        yield from roll_back(s)
    progress.start_statement(s, statement)
    progress.complete_statement(s, statement, _ROLLBACK_TAG)
    s.to_client.append(_ROLLBACK_TAG)
    if statement.chain:
        send_own(s, b"BEGIN " + s.standing.modes.encode())


def _receipt(s: State) -> dict[str, object]:
    attempt = s.last_writing or s.agent.last_writing
    if attempt is None:
        return {"outcome": "unknown", "note": _UNKNOWN}
    return {**attempt.receipt(), "other_session": s.last_writing is None}


def _history(s: State) -> dict[str, object]:
    attempts = [attempt.summary() for attempt in s.agent.history()]
    return {"attempts": attempts} if attempts else {"attempts": attempts, "note": _UNKNOWN}
