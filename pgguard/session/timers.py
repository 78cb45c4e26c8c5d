"""The session's deadlines, and what happens when one passes."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.standing import Phase, Wrapper
from pgguard.session import failures, progress
from pgguard.session.recovery import recovery_failed
from pgguard.session.state import State
from pgguard.wire.frames import ProtocolError

NEVER: Final = 1e300
MESSAGE_STALL_SECONDS: Final = 60.0


def next_deadline(s: State) -> float:
    deadline = _stall_deadline(s)
    if s.confirm_by:
        deadline = min(deadline, s.confirm_by)
    if s.leave_by:
        deadline = min(deadline, s.leave_by)
    if s.grace_until and s.hungry and not s.request.started:
        deadline = min(deadline, s.grace_until)
    if s.rules.timed:
        deadline = min(min(deadline, _idle_deadline(s)), _busy_deadline(s))
    return deadline


def _stall_deadline(s: State) -> float:
    # libpq sends COPY data in blocks that end mid-message, at whatever pace the data comes.
    if s.copying or s.client_is_paused:
        return NEVER
    waiting = s.mid_message or (s.hungry and (s.inbox.remaining > 0 or s.inbox.buffered() > 0))
    return s.heard_at + MESSAGE_STALL_SECONDS if waiting else NEVER


def _holds_transaction(s: State) -> bool:
    standing = s.standing
    if standing.phase is Phase.FENCED:
        return standing.wrapper is not Wrapper.NONE
    return standing.phase is not Phase.IDLE or s.request.started > 0


def _is_idle(s: State) -> bool:
    return s.hungry and s.queue.head is None


def _can_expire(s: State) -> bool:
    failure = s.failure
    return s.overdue is None and not s.confirm_by and (failure is None or _is_idle(s))


def _idle_deadline(s: State) -> float:
    if s.rules.idle_timeout and _can_expire(s) and _is_idle(s) and _holds_transaction(s):
        return s.heard_at + s.rules.idle_timeout
    return NEVER


def _transaction_deadline(s: State) -> float:
    if s.rules.transaction_timeout and s.attempt.statement_count:
        return s.attempt.started + s.rules.transaction_timeout
    return NEVER


def _busy_deadline(s: State) -> float:
    if not _can_expire(s):
        return NEVER
    if s.rules.statement_timeout and s.queue.head is not None:
        return min(s.busy_since + s.rules.statement_timeout, _transaction_deadline(s))
    return _transaction_deadline(s)


def expire(s: State) -> None:
    if s.confirm_by and s.confirm_by <= s.now:
        raise recovery_failed()
    if _stall_deadline(s) <= s.now:
        raise ProtocolError(f"a message stayed incomplete for {MESSAGE_STALL_SECONDS:g}s")
    if not s.rules.timed:
        return
    refusal = _timeout(s)
    if refusal is None:
        return
    if not s.rules.enforcing:
        s.overdue = refusal
        progress.count_refusal(s, refusal.rule, None)
    elif _is_idle(s):
        failures.doom(s, refusal, None).fatal = True
    elif failures.commit_in_flight(s):
        # Too late to hold the commit back: only the server can say whether the cancel won.
        s.overdue = refusal
        failures.cancel(s)
    else:
        failures.interrupt(s, refusal)


def _timeout(s: State) -> Refusal | None:
    rules = s.rules
    again = "Reconnect and send" if _is_idle(s) else "Send"
    if _idle_deadline(s) <= s.now:
        advice = f"{again} the whole unit again, without pausing between BEGIN and COMMIT."
        return wording.timeout("This transaction sat idle", rules.idle_timeout, advice)
    if _busy_deadline(s) > s.now:
        return None
    if _transaction_deadline(s) <= s.now:
        advice = f"{again} a shorter transaction, without pausing between BEGIN and COMMIT."
        return wording.timeout("This transaction was open", rules.transaction_timeout, advice)
    advice = "Send a cheaper statement (a narrower WHERE, a LIMIT), or wait if it was blocked."
    return wording.timeout("This statement ran", rules.statement_timeout, advice)
