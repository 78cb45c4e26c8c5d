"""The session's deadlines, and what happens when one passes."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Phase, Wrapper
from pgguard.policy.decide.refusal import Refusal
from pgguard.session.context import Context
from pgguard.session.state.deadlines import CONFIRM_SECONDS
from pgguard.session.state.flow import Closing
from pgguard.session.transaction import abort
from pgguard.session.transaction.in_flight import commit_in_flight, write_in_flight
from pgguard.session.transaction.recovery import recovery_failed
from pgguard.wire.frames import ProtocolError

NEVER: Final = 1e300
MESSAGE_STALL_SECONDS: Final = 60.0


def next_deadline(s: Context) -> float:
    deadline = _stall_deadline(s)
    if s.deadlines.confirm_by:
        deadline = min(deadline, s.deadlines.confirm_by)
    if s.deadlines.leave_by:
        deadline = min(deadline, s.deadlines.leave_by)
    if s.deadlines.grace_until and s.client.awaited and not s.request.started:
        deadline = min(deadline, s.deadlines.grace_until)
    if s.deadlines.give_up_at:
        deadline = min(deadline, s.deadlines.give_up_at)
    if s.rules.timed:
        deadline = min(min(deadline, _idle_deadline(s)), _busy_deadline(s))
    return deadline


def _stall_deadline(s: Context) -> float:
    # libpq sends COPY data in blocks that end mid-message, at whatever pace the data comes.
    if s.server.copying or s.client.paused:
        return NEVER
    waiting = s.server.mid_message or (
        s.client.awaited and (s.inbox.remaining > 0 or s.inbox.buffered() > 0)
    )
    return s.client.heard_at + MESSAGE_STALL_SECONDS if waiting else NEVER


def _holds_transaction(s: Context) -> bool:
    block = s.block
    if block.phase is Phase.FENCED:
        return block.wrapper is not Wrapper.NONE
    return block.phase is not Phase.IDLE or s.request.started > 0


def _is_idle(s: Context) -> bool:
    return s.client.awaited and s.server.queue.head is None


def _can_expire(s: Context) -> bool:
    failure = s.request.failure
    return (
        s.deadlines.overdue is None
        and not s.deadlines.confirm_by
        and (failure is None or _is_idle(s))
    )


def _idle_deadline(s: Context) -> float:
    if s.rules.idle_timeout and _can_expire(s) and _is_idle(s) and _holds_transaction(s):
        return NEVER if s.client.awaits_room() else s.client.heard_at + s.rules.idle_timeout
    return NEVER


def _transaction_deadline(s: Context) -> float:
    if s.rules.transaction_timeout and s.transaction.attempt.statement_count:
        return s.transaction.attempt.started + s.rules.transaction_timeout
    return NEVER


def _busy_deadline(s: Context) -> float:
    if not _can_expire(s):
        return NEVER
    if s.rules.statement_timeout and s.server.queue.head is not None:
        return min(s.server.busy_since + s.rules.statement_timeout, _transaction_deadline(s))
    return _transaction_deadline(s)


def expire(s: Context) -> None:
    if s.deadlines.confirm_by and s.deadlines.confirm_by <= s.clock.now:
        raise recovery_failed()
    if s.deadlines.give_up_at and s.deadlines.give_up_at <= s.clock.now:
        raise Closing(f"it was still waiting {CONFIRM_SECONDS:g}s after its timeout")
    if _stall_deadline(s) <= s.clock.now:
        raise ProtocolError(f"a message stayed incomplete for {MESSAGE_STALL_SECONDS:g}s")
    if not s.rules.timed:
        return
    refusal = _timeout(s)
    if refusal is None:
        return
    if abort.observe(s, refusal, None):
        s.deadlines.note_overdue(refusal)
    elif _is_idle(s):
        abort.end_idle(s, refusal)
    elif commit_in_flight(s):
        _outwait_commit(s, refusal)
    else:
        abort.interrupt(s, refusal)


def _outwait_commit(s: Context, refusal: Refusal) -> None:
    """Too late to hold the commit back: only the server can say how it ends."""
    s.deadlines.note_overdue(refusal)
    if write_in_flight(s) and not s.transaction.attempt.may_have_committed:
        # It may be waiting for a standby. A cancel would end that wait, and be called success.
        s.deadlines.give_up_soon(s.clock.now)
    else:
        abort.cancel(s, True)


def _timeout(s: Context) -> Refusal | None:
    rules = s.rules
    again = "Reconnect and send" if _is_idle(s) else "Send"
    if _idle_deadline(s) <= s.clock.now:
        advice = f"{again} the whole unit again, without pausing between BEGIN and COMMIT."
        return wording.timeout("This transaction sat idle", rules.idle_timeout, advice)
    if _busy_deadline(s) > s.clock.now:
        return None
    if _transaction_deadline(s) <= s.clock.now:
        advice = f"{again} a shorter transaction, without pausing between BEGIN and COMMIT."
        return wording.timeout("This transaction was open", rules.transaction_timeout, advice)
    advice = "Send a cheaper statement (a narrower WHERE, a LIMIT), or wait if it was blocked."
    return wording.timeout("This statement ran", rules.statement_timeout, advice)
