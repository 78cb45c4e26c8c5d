"""Tells the client what is now true in the database: in refusals, and after Postgres's errors."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Phase
from pgguard.policy.decide.refusal import SQLSTATES, Refusal, Rule
from pgguard.policy.decide.rules import Autocommit, keys_that_hold_commits
from pgguard.policy.decide.verdicts import is_routine
from pgguard.policy.decide.wording import count_of
from pgguard.schema.calls import UNDONE
from pgguard.session.advice import advise
from pgguard.session.context import Context
from pgguard.session.record.attempt import Attempt, Write
from pgguard.session.record.events import Next
from pgguard.sql.facts import Kind
from pgguard.wire import errors
from pgguard.wire.errors import Error

RECENT_SECONDS: Final = 300.0
MAX_WRITES_NAMED: Final = 3
MAX_MESSAGE_CHARACTERS: Final = 2000
MAX_CAUSE_CHARACTERS: Final = 500

_INVALID_TERMINATION: Final = "2D000"
_NOTHING_KEPT: Final = "nothing in this transaction was kept"
_UNKNOWN: Final = "some or all of its changes may have been applied"


def annotate(s: Context, error: Error, revivable: bool) -> bool:
    """Count an error from Postgres and give it its suffix. False if it is to stay as it is."""
    in_doubt = s.transaction.attempt.may_have_committed
    step, remedy = advise(error, s.outbox.parameters, s.request.cancelled)
    # Sending the request again would repeat a commit that it has made.
    invites_resend = step is Next.RETRY or (step is Next.FIX and bool(remedy))
    if in_doubt or (invites_resend and _request_has_committed(s)):
        step, remedy = Next.INSPECT, ""
    if error.sqlstate == _INVALID_TERMINATION and (keys := _keys_behind_wrapper(s)):
        step, remedy = Next.STOP, wording.commits_in_wrapper(keys)
    _note_failure(s, error.sqlstate, s.dialect.decode(error.message))
    s.record.error(step)
    if not s.rules.annotates:
        return False
    parts = [f"next={step.value}", _UNKNOWN if in_doubt else _kept(s, revivable)]
    if remedy:
        parts.append(remedy)
    earlier = _still_committed(s)
    if earlier:
        parts.append(f"still committed from earlier: {earlier}")
    error.append(s.dialect.encode(f" [pgguard: {'; '.join(parts)}]"))
    return True


def _keys_behind_wrapper(s: Context) -> list[str]:
    """Why a lone DO or CALL was run in a transaction of pgguard's; empty if it was not."""
    attempt = s.transaction.attempt
    if s.block.phase is not Phase.IDLE or attempt.may_have_committed or not s.rules.enforcing:
        return []
    if attempt.statement_count != 1 or not attempt.statements[0].may_commit:
        return []
    statement = attempt.statements[0]
    keys = keys_that_hold_commits(s.rules.profile)
    if s.rules.autocommit is not Autocommit.ALLOW:
        keys.append("autocommit_writes")
    if is_routine(s.rules, statement):
        keys.append("routines")
    return [*keys, "its idempotency key"] if statement.key else keys


def _kept(s: Context, revivable: bool) -> str:
    if is_between_transactions(s):
        return "no transaction was open"
    if revivable and s.request.can_undo_read():
        return "this read failed, and earlier work in this transaction is not committed yet"
    if revivable and s.transaction.savepoints:
        return "nothing in this transaction is committed; send ROLLBACK TO SAVEPOINT or ROLLBACK"
    return _NOTHING_KEPT


def refusal_error(s: Context, refusal: Refusal, *, fenced: bool, fatal: bool) -> Error:
    advice = refusal.advice
    is_done = s.fence.cause is Rule.ALREADY_APPLIED and s.block.phase is Phase.FENCED
    if is_done and _follows_failure(s, refusal):
        advice = "An earlier run has already committed this work, so do not send it again."
    if fatal and is_between_transactions(s):
        advice = "Reconnect."
    if fenced:
        advice = f"Send ROLLBACK first. {advice}"
    happened = refusal.happened[:MAX_MESSAGE_CHARACTERS]
    if _follows_failure(s, refusal):
        happened = f"{happened} The first failure was {s.fence.first_failure}"
    else:
        _note_failure(s, refusal.rule.value, happened)
    text = f"pgguard[{refusal.rule.value}]: {happened} {now_true(s, refusal.rule)} {advice}"
    error = Error.new(SQLSTATES[refusal.rule], s.dialect.encode(text), fatal=fatal)
    error.set_field(errors.CONSTRAINT, refusal.rule.value.encode())
    if refusal.detail:
        error.set_field(errors.DETAIL, s.dialect.encode(refusal.detail))
    if refusal.position:
        error.set_field(errors.POSITION, b"%d" % refusal.position)
    return error


def _follows_failure(s: Context, refusal: Refusal) -> bool:
    follows = refusal.rule is Rule.TRANSACTION_FAILED or refusal.rule is Rule.NOTHING_COMMITTED
    return follows and _has_failed(s)


def _has_failed(s: Context) -> bool:
    return s.block.phase is Phase.FENCED or s.block.phase is Phase.FAILED


def _note_failure(s: Context, name: str, message: str) -> None:
    """Many libraries clean up after an error, and show only the last one that they get."""
    if not _has_failed(s):
        s.fence.note_first_failure(f"{name}: {message[:MAX_CAUSE_CHARACTERS].rstrip('.')}.")


def is_between_transactions(s: Context) -> bool:
    idle = s.block.phase is Phase.IDLE and s.transaction.attempt.statement_count == 0
    return idle and s.request.failure is None


def _request_has_committed(s: Context) -> bool:
    return s.request.has_committed and s.request.started > 0


def now_true(s: Context, rule: Rule | None) -> str:
    if rule is Rule.ALREADY_APPLIED:
        original = s.transaction.attempt.original
        if isinstance(original, dict) and original.get(UNDONE):
            return "This repeat changed nothing."
        return "That run stays committed, and this repeat changed nothing."
    if s.transaction.attempt.may_have_committed:
        sentence = "Its outcome is unknown: " + _UNKNOWN + "."
    elif is_between_transactions(s):
        sentence = "No transaction was open."
    else:
        sentence = _NOTHING_KEPT.capitalize() + "."
    if _request_has_committed(s):
        sentence += " An earlier transaction of this request committed: do not send that again."
    # A preview may have come too late, through a tool that commits each call.
    earlier = _recent_commits(s) if rule is Rule.PREVIEW else _still_committed(s)
    return f"{sentence} Still committed from earlier: {earlier}." if earlier else sentence


def _still_committed(s: Context) -> str:
    return _recent_commits(s) if s.block.has_written() or s.request.has_committed else ""


def _recent_commits(s: Context) -> str:
    recent = [
        attempt
        for attempt in s.record.agent.commits
        if s.clock.now - attempt.ended <= RECENT_SECONDS and s.record.scope.covers(attempt.scope)
    ]
    return ", ".join([_describe_commit(attempt, s.clock.now) for attempt in reversed(recent)])


def _describe_commit(attempt: Attempt, now: float) -> str:
    age = f"{int(now - attempt.ended)}s ago"
    named = [_describe_write(write, age) for write in attempt.writes[:MAX_WRITES_NAMED]]
    more = attempt.write_count - len(named)
    return ", ".join(named) + (f" and {more} more in the same transaction" if more else "")


def _describe_write(write: Write, age: str) -> str:
    statement = write.statement
    calls = statement.kind is Kind.READ or statement.command == "CALL"
    objects = statement.functions if calls else statement.targets
    subject = " ".join([statement.command, *[str(name) for name in objects[:MAX_WRITES_NAMED]]])
    if write.rows < 0:
        return f"{subject} ({age})"
    return f"{subject} ({count_of(write.rows, 'row')}, {age})"
