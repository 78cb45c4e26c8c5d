"""Tells the client what is now true in the database: in refusals, and after Postgres's errors."""

from typing import Final

from pgguard.policy.decide.refusal import SQLSTATES, Refusal, Rule
from pgguard.policy.decide.standing import Phase
from pgguard.session.record.attempt import Attempt, Write
from pgguard.session.record.events import Next
from pgguard.session.state import State
from pgguard.sql.facts import Kind
from pgguard.wire import errors
from pgguard.wire.errors import Error

RECENT_SECONDS: Final = 300.0
MAX_WRITES_NAMED: Final = 3
MAX_MESSAGE_CHARACTERS: Final = 2000

_INSPECT: Final = ("40003", "08007", "58", "XX")
_RETRY: Final = ("40", "53", "57", "55P03", "55006", "08000", "08001", "08003", "08006", "72000")
_STOP: Final = ("42501", "28", "0L", "0P")

_NOTHING_KEPT: Final = "nothing in this transaction was kept"
_UNKNOWN: Final = "some or all of its changes may have been applied"


def next_step(sqlstate: str, in_doubt: bool) -> Next:
    if in_doubt or sqlstate.startswith(_INSPECT):
        return Next.INSPECT
    if sqlstate.startswith(_STOP):
        return Next.STOP
    return Next.RETRY if sqlstate.startswith(_RETRY) and sqlstate != "40002" else Next.FIX


def annotate(s: State, error: Error, revivable: bool) -> bool:
    """Count an error from Postgres and give it its suffix. False if it is to stay as it is."""
    in_doubt = s.attempt.may_have_committed
    step = next_step(error.sqlstate, in_doubt)
    if step is Next.RETRY and _request_has_committed(s):
        step = Next.INSPECT  # sending the request again would repeat that commit
    s.totals.errors[step].value += 1
    s.vitals.errors += 1
    if not s.rules.annotates:
        return False
    parts = [f"next={step.value}", _UNKNOWN if in_doubt else _kept(s, revivable)]
    earlier = _still_committed(s)
    if earlier:
        parts.append(f"still committed from earlier: {earlier}")
    error.append(s.encode(f" [pgguard: {'; '.join(parts)}]"))
    return True


def _kept(s: State, revivable: bool) -> str:
    if is_between_transactions(s):
        return "no transaction was open"
    if revivable and s.request.guarded and not s.request.crowded:
        return "this read failed, and earlier work in this transaction is not committed yet"
    if revivable and s.savepoints:
        return "nothing in this transaction is committed; send ROLLBACK TO SAVEPOINT or ROLLBACK"
    return _NOTHING_KEPT


def refusal_error(s: State, refusal: Refusal, *, fenced: bool, fatal: bool) -> Error:
    advice = refusal.advice
    if s.fenced_by is Rule.ALREADY_APPLIED and _follows_from_fence(s, refusal):
        advice = "An earlier run has already committed this work, so do not send it again."
    if fatal and is_between_transactions(s):
        advice = "Reconnect."
    if fenced:
        advice = f"Send ROLLBACK first. {advice}"
    happened = refusal.happened[:MAX_MESSAGE_CHARACTERS]
    text = f"pgguard[{refusal.rule.value}]: {happened} {now_true(s, refusal.rule)} {advice}"
    error = Error.new(SQLSTATES[refusal.rule], s.encode(text), fatal=fatal)
    error.fields[errors.CONSTRAINT] = refusal.rule.value.encode()
    if refusal.detail:
        error.fields[errors.DETAIL] = s.encode(refusal.detail)
    if refusal.position:
        error.fields[errors.POSITION] = b"%d" % refusal.position
    return error


def _follows_from_fence(s: State, refusal: Refusal) -> bool:
    follows = refusal.rule is Rule.TRANSACTION_FAILED or refusal.rule is Rule.NOTHING_COMMITTED
    return follows and s.standing.phase is Phase.FENCED


def is_between_transactions(s: State) -> bool:
    idle = s.standing.phase is Phase.IDLE and s.attempt.statement_count == 0
    return idle and s.failure is None


def _request_has_committed(s: State) -> bool:
    return s.request.has_committed and s.request.started > 0


def now_true(s: State, rule: Rule | None) -> str:
    if rule is Rule.ALREADY_APPLIED:
        return "That run stays committed, and this repeat changed nothing."
    if s.attempt.may_have_committed:
        sentence = "Its outcome is unknown: " + _UNKNOWN + "."
    elif is_between_transactions(s):
        sentence = "No transaction was open."
    else:
        sentence = _NOTHING_KEPT.capitalize() + "."
    if _request_has_committed(s):
        sentence += " An earlier transaction of this request committed: do not send that again."
    earlier = _still_committed(s)
    return f"{sentence} Still committed from earlier: {earlier}." if earlier else sentence


def _still_committed(s: State) -> str:
    if not s.standing.has_written() and not s.request.has_committed:
        return ""
    recent = [attempt for attempt in s.agent.commits if s.now - attempt.ended <= RECENT_SECONDS]
    return ", ".join([_describe_commit(attempt, s.now) for attempt in reversed(recent)])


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


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
