"""What follows a failure: roll back, tell the client, and fence it if its unit is not over.

Reporting "idle" after a rollback would make drivers commit the rest of the failed unit. So the
server is cleaned up at once, and the client stays in its transaction until it ends it itself.
"""

from typing import Final

from pgguard.policy.decide.block import Phase, Wrapper
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.session import errors
from pgguard.session.context import Context
from pgguard.session.record.attempt import Outcome, Result
from pgguard.session.record.events import Recovery
from pgguard.session.state.deadlines import CONFIRM_SECONDS
from pgguard.session.state.failure import Failure
from pgguard.session.state.flow import RECONNECT, Closing, Steps
from pgguard.session.state.internal import InternalQuery
from pgguard.session.state.server import Batch
from pgguard.session.transaction import pins, read_savepoint, runner
from pgguard.session.transaction.lifecycle import Then, end_transaction, list_statement
from pgguard.session.transaction.waiting import drain
from pgguard.wire import tags

_REPORT_COST: Final = 16


def recovery_failed() -> Closing:
    happened = (
        f"A rollback or cancel failed, or was not confirmed within {CONFIRM_SECONDS:g}s, "
        "so the connection is closed."
    )
    return Closing("recovery failed", Refusal(Rule.RECOVERY_FAILED, happened, RECONNECT))


def _quiet_server(s: Context) -> Steps:
    """Wait for the server to finish, and to listen again if an error has made it stop."""
    yield from drain(s)
    if s.server.batch is Batch.SKIPPING:
        s.server.send_sync()
        yield from drain(s)


def _restore(s: Context, commands: list[bytes], status: int) -> Steps:
    server = s.server
    s.deadlines.await_confirmation(s.clock.now)
    yield from _quiet_server(s)
    # ROLLBACK goes ahead of the Sync, which would commit an implicit transaction.
    if not server.is_synced() or server.status != status:
        sent = [server.send_internal(InternalQuery(command)) for command in commands]
        server.send_sync()
        yield from drain(s)
        if server.status != status or any(own.failed for own in sent):
            raise recovery_failed()
    s.transaction.set_pinned(False)
    s.deadlines.confirmed()


def roll_back(s: Context) -> Steps:
    yield from _restore(s, [b"ROLLBACK", *pins.take_back_on_rollback(s)], tags.IDLE)
    s.block.wrap(Wrapper.NONE)
    s.fence.let_go()
    s.portals.forget_all()


def run_deferred(s: Context, statements: list[InternalQuery]) -> Steps:
    """The request has succeeded, and nothing that happens here changes that."""
    s.transaction.memory.run_after_commit(None)
    s.outbox.release_tag()
    for own in statements:
        s.server.send_internal(own)
    s.server.send_sync()
    yield from drain(s)
    yield from roll_back(s)


def report(s: Context, failure: Failure) -> Steps:
    """Tell the client of a failure that pgguard caused, once the rollback is certain."""
    s.clock.charge(_REPORT_COST)
    yield from roll_back(s)
    yield from runner.follow_up(s, failure)
    yield from roll_back(s)
    refusal = failure.refusal
    if refusal is not None and failure.fatal:
        raise Closing("timeout", refusal)
    failure.report()
    attempt = s.transaction.attempt
    if refusal is not None:
        attempt.set_result(Result.REFUSED)
        s.record.refusal(attempt, refusal, failure.statement)
        error = errors.refusal_error(s, refusal, fenced=_must_fence(s, failure), fatal=False)
        s.outbox.send(error.build())
    elif failure.error is not None:
        attempt.set_result(Result.FAILED)
        errors.annotate(s, failure.error, False)
        s.outbox.send(failure.error.build())


def recover(s: Context, failure: Failure) -> Steps:
    """Settle the transaction, now that the failed request is over."""
    if not failure.reported:
        yield from report(s, failure)
    yield from _quiet_server(s)
    block = s.block
    request = s.request
    aborted = s.server.status == tags.IN_FAILED_TRANSACTION
    if aborted and request.can_undo_read() and not failure.dooms:
        yield from _undo_read(s, failure)
        return
    _note_cause(s, failure)
    if aborted and _is_left_to_client(s, failure):
        block.assume_open()
        if block.phase is Phase.OPEN:
            block.fail()
            if s.rules.enforcing and s.rules.recovers:
                s.deadlines.start_grace(s.clock.now + s.rules.savepoint_grace)
        return
    was_fenced = block.phase is Phase.FENCED
    in_block = block.phase is not Phase.IDLE and (aborted or failure.dooms)
    fence = _must_fence(s, failure) and (in_block or failure.dooms or was_fenced)
    if s.server.status != tags.IDLE and s.rules.enforcing:
        yield from roll_back(s)
    if in_block and not was_fenced:
        s.record.recovery(Recovery.ROLLED_BACK)
    end_transaction(s, Outcome.ROLLED_BACK, Then.FENCED if fence else Then.IDLE)


def _note_cause(s: Context, failure: Failure) -> None:
    if s.block.phase is Phase.FAILED and not failure.dooms:
        return  # the first error is the cause; this one only says that the transaction is aborted
    attempt = s.transaction.attempt
    statement = failure.statement
    attempt.blame(failure.sqlstate, statement)
    if statement is not None and not attempt.has_listed(statement):
        list_statement(s, statement)


def _undo_read(s: Context, failure: Failure) -> Steps:
    commands = [read_savepoint.ROLLBACK_TO, read_savepoint.RELEASE]
    yield from _restore(s, commands, tags.IN_TRANSACTION)
    s.record.recovery(Recovery.SAVEPOINT)
    read = s.transaction.attempt.split_off()
    if failure.statement is not None:
        read.add_statement(failure.statement, s.request.started, False)
    read.blame(failure.sqlstate, failure.statement)
    read.end(Outcome.ROLLED_BACK, s.clock.now)
    s.record.attempt(read, False)


def _is_left_to_client(s: Context, failure: Failure) -> bool:
    if not s.rules.enforcing:
        return True
    phase = s.block.phase
    if phase is Phase.IDLE or phase is Phase.FENCED:
        return False
    if failure.at_commit and phase is Phase.OPEN:
        return False  # a COMMIT that fails ends its transaction
    return not s.rules.recovers or (bool(s.transaction.savepoints) and _must_fence(s, failure))


def _must_fence(s: Context, failure: Failure) -> bool:
    """Whether the client may yet send more of the failed unit."""
    if failure.leaves_open:
        return True
    if failure.at_commit or not failure.in_block:
        return False
    phase = s.block.phase
    if phase is Phase.FENCED or s.block.made_lasting_setting:
        return True
    if not failure.holds_commit:
        return phase is not Phase.IDLE  # its ROLLBACK did not run
    savepoints = s.transaction.savepoints
    return bool(savepoints) and savepoints[0].request < s.request.number


def end_grace(s: Context) -> Steps:
    """The client has not used its savepoint in time."""
    yield from roll_back(s)
    s.record.recovery(Recovery.ROLLED_BACK)
    end_transaction(s, Outcome.ROLLED_BACK, Then.FENCED)
