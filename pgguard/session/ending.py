"""The end of a session: what is known of its last transaction, and the client's last message."""

from typing import Final

from pgguard.policy.decide.refusal import SQLSTATES, Refusal, Rule
from pgguard.policy.decide.standing import Phase
from pgguard.session import failures, progress, truth
from pgguard.session.record.attempt import Outcome, Result
from pgguard.session.record.events import Activity, Recovery
from pgguard.session.state import Closing, State
from pgguard.wire import frontend
from pgguard.wire.errors import Error

_TERMINATE: Final = frontend.Terminate.build()
_RECONNECT: Final = "Reconnect, and send the whole unit again from its BEGIN."


def is_at_rest(s: State) -> bool:
    """Whether a draining session can close without costing its client anything."""
    between = s.hungry and not s.request.started and not s.inbox.buffered()
    return between and (s.standing.phase is Phase.IDLE or s.standing.phase is Phase.FENCED)


def can_be_stopped(s: State) -> bool:
    """Until `leave_by`, a session that must leave waits for its client to hear of a commit."""
    owed_nothing = s.queue.head is None
    if s.leave_by <= s.now or (s.hungry and owed_nothing):
        return True
    finishing = s.request.started > 0 and owed_nothing and s.standing.phase is Phase.IDLE
    return not (finishing or s.request.has_committed or failures.commit_in_flight(s))


def shutting_down(s: State) -> Closing:
    text = "pgguard: the proxy is shutting down. Reconnect."
    if not truth.is_between_transactions(s):
        text = f"pgguard: the proxy is shutting down. {truth.now_true(s, None)} {_RECONNECT}"
    return Closing("shutdown", Error.new("57P01", s.encode(text), fatal=True))


def close(s: State, closing: Closing, can_speak: bool) -> None:
    """Closing the server's connection rolls back everything but a commit already on its way."""
    attempt = s.attempt
    farewell = closing.farewell
    committing = failures.commit_in_flight(s)
    if committing and failures.write_in_flight(s):
        attempt.writing = attempt.may_have_committed = True
    in_doubt = attempt.may_have_committed
    if in_doubt and s.rules.enforcing:
        farewell = _outcome_unknown(s, closing.reason)
    unfinished = attempt.statement_count > 0 or s.failure is not None
    if unfinished and attempt.result is Result.SUCCEEDED and (farewell or s.request.started):
        attempt.result = Result.FAILED
    error = _last_words(s, farewell, closing.from_server)
    if error is not None:
        attempt.sqlstate = error.sqlstate
        if can_speak:
            s.to_client.append(error.build())
    progress.end_attempt(s, Outcome.ROLLED_BACK)
    # The server notices a closed socket only when it next uses it, and holds its locks till then.
    s.wants_cancel = s.queue.head is not None and not committing and not closing.from_server
    if not s.mid_message and not s.copying:
        s.to_server.append(_TERMINATE)
    s.vitals.activity = Activity.CLOSED
    s.vitals.transaction_started = 0.0


def _last_words(s: State, farewell: Refusal | Error | None, from_server: bool) -> Error | None:
    if not isinstance(farewell, Refusal):
        if farewell is not None and from_server:
            truth.annotate(s, farewell, False)
        return farewell
    rule = farewell.rule
    progress.count_refusal(s, rule, None)
    s.attempt.sqlstate = SQLSTATES[rule]
    if rule is Rule.RECOVERY_FAILED:
        s.attempt.result = Result.RECOVERY_FAILED
        progress.count_recovery(s, Recovery.FAILED)
    elif rule is Rule.TIMEOUT:
        s.attempt.result = Result.REFUSED
    if not s.rules.enforcing:
        return None
    return truth.refusal_error(s, farewell, fenced=False, fatal=True)


def _outcome_unknown(s: State, reason: str) -> Refusal:
    key = s.attempt.key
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
