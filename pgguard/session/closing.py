"""The end of a session: what is known of its last transaction, and the client's last message."""

from pgguard.policy.decide.block import Phase
from pgguard.policy.decide.refusal import SQLSTATES, Refusal, Rule
from pgguard.session import errors
from pgguard.session.context import Context
from pgguard.session.record.attempt import Outcome, Result
from pgguard.session.record.events import Activity, Recovery
from pgguard.session.state.flow import RECONNECT, Closing
from pgguard.session.transaction.in_flight import commit_in_flight, write_in_flight
from pgguard.session.transaction.lifecycle import Then, end_transaction
from pgguard.wire.errors import Error


def is_at_rest(s: Context) -> bool:
    """Whether a draining session can close without costing its client anything."""
    between = s.client.awaited and not s.request.started and not s.inbox.buffered()
    return between and (s.block.phase is Phase.IDLE or s.block.phase is Phase.FENCED)


def can_be_stopped(s: Context) -> bool:
    """Until `leave_by`, a session that must leave waits for its client to hear of a commit."""
    owed_nothing = s.server.queue.head is None
    if s.deadlines.leave_by <= s.clock.now or (s.client.awaited and owed_nothing):
        return True
    finishing = s.request.started > 0 and owed_nothing and s.block.phase is Phase.IDLE
    return not (finishing or s.request.has_committed or commit_in_flight(s))


def shutting_down(s: Context) -> Closing:
    text = "pgguard: the proxy is shutting down. Reconnect."
    if not errors.is_between_transactions(s):
        text = f"pgguard: the proxy is shutting down. {errors.now_true(s, None)} {RECONNECT}"
    return Closing("shutdown", Error.new("57P01", s.dialect.encode(text), fatal=True))


def moved(s: Context) -> Closing:
    text = "pgguard: the policy has changed, and gives this login another server."
    now_true = "" if errors.is_between_transactions(s) else f" {errors.now_true(s, None)}"
    words = s.dialect.encode(f"{text}{now_true} Reconnect.")
    return Closing("upstream changed", Error.new("57P01", words, fatal=True))


def dismissed(s: Context) -> Closing:
    reason, why = s.dismissal or ("", "")
    now_true = "" if errors.is_between_transactions(s) else f" {errors.now_true(s, None)}"
    words = s.dialect.encode(f"pgguard: {why}.{now_true} Log in again.")
    return Closing(reason, Error.new("28000", words, fatal=True))


def no_profile(s: Context) -> Closing:
    text = "pgguard: the policy has changed, and no profile matches this login any more."
    if not errors.is_between_transactions(s):
        text = f"{text} {errors.now_true(s, None)}"
    return Closing("no profile matches", Error.new("28000", s.dialect.encode(text), fatal=True))


def path_pinned(s: Context) -> Closing:
    text = (
        "pgguard: the policy has changed, and pins another search_path than this session has set. "
        f"{errors.now_true(s, None)}"
    )
    return Closing("search_path pinned", Error.new("42501", s.dialect.encode(text), fatal=True))


def masks_more(s: Context) -> Closing:
    """Only a login checks that the role cannot read them."""
    happened = "pgguard: the policy has changed, and masks more columns."
    text = f"{happened} {errors.now_true(s, None)} Reconnect."
    return Closing("columns masked", Error.new("42501", s.dialect.encode(text), fatal=True))


def close(s: Context, closing: Closing, can_speak: bool) -> None:
    """Closing the server's connection rolls back everything but a commit already on its way."""
    attempt = s.transaction.attempt
    farewell = closing.farewell
    committing = commit_in_flight(s)
    if committing and write_in_flight(s):
        attempt.note_writing()
        attempt.note_possible_commit()
    in_doubt = attempt.may_have_committed
    if in_doubt and s.rules.enforcing:
        farewell = _outcome_unknown(s, closing.reason)
    unfinished = attempt.statement_count > 0 or s.request.failure is not None
    if unfinished and attempt.result is Result.SUCCEEDED and (farewell or s.request.started):
        attempt.set_result(Result.FAILED)
    error = _last_words(s, farewell, closing.from_server)
    if error is not None:
        attempt.blame(error.sqlstate, None)
        if can_speak:
            s.outbox.send(error.build())
    end_transaction(s, Outcome.ROLLED_BACK, Then.UNCHANGED)
    # The server notices a closed socket only when it next uses it, and holds its locks till then.
    s.server.withdraw_cancel()
    if not committing and not closing.from_server:
        s.server.cancel(False)
    s.server.terminate()
    s.record.vitals.show(Activity.CLOSED, 0.0)


def _last_words(s: Context, farewell: Refusal | Error | None, from_server: bool) -> Error | None:
    if not isinstance(farewell, Refusal):
        if farewell is not None and from_server:
            errors.annotate(s, farewell, False)
        return farewell
    rule = farewell.rule
    attempt = s.transaction.attempt
    s.record.refusal(attempt, farewell, None)
    attempt.blame(SQLSTATES[rule], None)
    if rule is Rule.RECOVERY_FAILED:
        attempt.set_result(Result.RECOVERY_FAILED)
        s.record.recovery(Recovery.FAILED)
    elif rule is Rule.TIMEOUT:
        attempt.set_result(Result.REFUSED)
    if not s.rules.enforcing:
        return None
    return errors.refusal_error(s, farewell, fenced=False, fatal=True)


def _outcome_unknown(s: Context, reason: str) -> Refusal:
    key = s.transaction.attempt.key
    if key:
        literal = key.replace("'", "''")
        advice = (
            f"Reconnect and send SELECT * FROM pgguard.outcome('{literal}'), "
            "or send the whole unit again under that same key."
        )
    else:
        advice = "Do not send it again yet: reconnect and read the data to see whether it applied."
    happened = f"The connection ended after a commit may have reached the server ({reason})."
    return Refusal(Rule.OUTCOME_UNKNOWN, happened, advice)
