"""What follows a failure: roll back, tell the client, and fence it if its unit is not over.

Reporting "idle" after a rollback would make drivers commit the rest of the failed unit. So the
server is cleaned up at once, and the client stays in its transaction until it ends it itself.
"""

from typing import Final

from pgguard.policy.decide.refusal import SQLSTATES, Refusal, Rule
from pgguard.policy.decide.standing import Move, Phase, Wrapper
from pgguard.session import progress, truth
from pgguard.session.failures import CONFIRM_SECONDS
from pgguard.session.record.attempt import Attempt, Outcome, Result
from pgguard.session.record.events import Recovery
from pgguard.session.state import Closing, Failure, State, Steps
from pgguard.session.upstream import drain, send_own, send_sync
from pgguard.wire import tags

SET_GUARD: Final = b'SAVEPOINT "pgguard.guard"'
RELEASE_GUARD: Final = b'RELEASE SAVEPOINT "pgguard.guard"'
_ROLLBACK_TO_GUARD: Final = b'ROLLBACK TO SAVEPOINT "pgguard.guard"'
_REPORT_COST: Final = 16


def recovery_failed() -> Closing:
    refusal = Refusal(
        Rule.RECOVERY_FAILED,
        f"A rollback or cancel failed, or was not confirmed within {CONFIRM_SECONDS:g}s, "
        "so the connection is closed.",
        "Reconnect, and send the whole unit again from its BEGIN.",
    )
    return Closing("recovery failed", refusal)


def _quiet_server(s: State) -> Steps:
    """Wait for the server to finish, and to listen again if an error has made it stop."""
    yield from drain(s)
    if s.skipping:
        send_sync(s)
        yield from drain(s)


def _restore(s: State, commands: list[bytes], status: int) -> Steps:
    s.confirm_by = s.now + CONFIRM_SECONDS
    yield from _quiet_server(s)
    # ROLLBACK goes ahead of the Sync, which would commit an implicit transaction.
    if s.unsynced or s.server_status != status:
        sent = [send_own(s, command) for command in commands]
        send_sync(s)
        yield from drain(s)
        if s.server_status != status or any(own.failed for own in sent):
            raise recovery_failed()
    s.confirm_by = 0.0


def roll_back(s: State) -> Steps:
    yield from _restore(s, [b"ROLLBACK"], tags.IDLE)
    s.standing.wrapper = Wrapper.NONE
    s.fence_held = False
    s.portals.remove_all()


def report(s: State, failure: Failure) -> Steps:
    """Tell the client of a failure that pgguard caused, once the rollback is certain."""
    s.turn_left -= _REPORT_COST
    yield from roll_back(s)
    refusal = failure.refusal
    if refusal is not None and failure.fatal:
        raise Closing("timeout", refusal)
    failure.reported = True
    if refusal is not None:
        s.attempt.result = Result.REFUSED
        failure.sqlstate = SQLSTATES[refusal.rule]
        progress.count_refusal(s, refusal.rule, failure.statement)
        error = truth.refusal_error(s, refusal, fenced=_must_fence(s, failure), fatal=False)
        s.to_client.append(error.build())
    elif failure.error is not None:
        s.attempt.result = Result.FAILED
        truth.annotate(s, failure.error, False)
        s.to_client.append(failure.error.build())


def recover(s: State, failure: Failure) -> Steps:
    """Settle the transaction, now that the failed request is over."""
    if not failure.reported:
        yield from report(s, failure)
    yield from _quiet_server(s)
    standing = s.standing
    request = s.request
    aborted = s.server_status == tags.IN_FAILED_TRANSACTION
    if aborted and request.guarded and not request.crowded and not failure.dooms:
        yield from _undo_read(s, failure)
        return
    _note_cause(s, s.attempt, failure)
    if aborted and _is_left_to_client(s, failure):
        if standing.phase is Phase.IDLE:
            standing.move(Move.BEGIN)  # in observe mode, a text that could not be read opened it
        if standing.phase is Phase.OPEN:
            standing.move(Move.FAIL)
            if s.rules.enforcing and s.rules.recovers:
                s.grace_until = s.now + s.rules.savepoint_grace
        return
    in_block = standing.phase is not Phase.IDLE and (aborted or failure.dooms)
    fence = _must_fence(s, failure) and (
        in_block or failure.dooms or standing.phase is Phase.FENCED
    )
    if s.server_status != tags.IDLE and s.rules.enforcing:
        yield from roll_back(s)
    if in_block and standing.phase is not Phase.FENCED:
        progress.count_recovery(s, Recovery.ROLLED_BACK)
    close_failed(s, fence)


def close_failed(s: State, fence: bool) -> None:
    if s.standing.phase is not Phase.FENCED:
        s.fenced_by = s.attempt.rule
    progress.end_attempt(s, Outcome.ROLLED_BACK)
    s.grace_until = 0.0
    if fence:
        s.standing.fence(s.rules.recovers)
        s.fence_status = tags.IN_FAILED_TRANSACTION
    else:
        s.standing.end()


def _note_cause(s: State, attempt: Attempt, failure: Failure) -> None:
    if s.standing.phase is Phase.FAILED and not failure.dooms:
        return  # the first error is the cause; this one only says that the transaction is aborted
    attempt.sqlstate = failure.sqlstate
    statement = failure.statement
    if statement is not None:
        attempt.failed_command = statement.command
        if not attempt.has_listed(statement):
            progress.list_statement(s, statement)


def _undo_read(s: State, failure: Failure) -> Steps:
    yield from _restore(s, [_ROLLBACK_TO_GUARD, RELEASE_GUARD], tags.IN_TRANSACTION)
    progress.count_recovery(s, Recovery.SAVEPOINT)
    # The transaction goes on, so the failed read enters the history as an attempt of its own.
    transaction = s.attempt
    transaction.result = Result.SUCCEEDED
    read = Attempt(transaction.session_id, transaction.number)
    transaction.number += 1
    read.result = Result.FAILED
    read.outcome = Outcome.ROLLED_BACK
    if failure.statement is not None:
        read.add_statement(failure.statement, s.request.started)
    _note_cause(s, read, failure)
    progress.publish(s, read, False)


def _is_left_to_client(s: State, failure: Failure) -> bool:
    if not s.rules.enforcing:
        return True
    phase = s.standing.phase
    if phase is Phase.IDLE or phase is Phase.FENCED:
        return False
    return not s.rules.recovers or (bool(s.savepoints) and _must_fence(s, failure))


def _must_fence(s: State, failure: Failure) -> bool:
    """Whether the client may yet send more of the failed unit."""
    if failure.leaves_open:
        return True
    if failure.at_commit or not failure.in_block:
        return False
    phase = s.standing.phase
    if phase is Phase.FENCED or s.standing.made_lasting_setting:
        return True
    if not failure.holds_commit:
        return phase is not Phase.IDLE  # its ROLLBACK did not run
    return bool(s.savepoints) and s.savepoints[0].request < s.request.number


def end_grace(s: State) -> Steps:
    """The client has not used its savepoint in time."""
    yield from roll_back(s)
    progress.count_recovery(s, Recovery.ROLLED_BACK)
    close_failed(s, True)
