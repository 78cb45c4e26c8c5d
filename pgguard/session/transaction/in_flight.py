"""What the server has been sent, and has not yet answered."""

from pgguard.policy.decide.block import commits, could_write, ends_transaction
from pgguard.session.context import Context
from pgguard.session.state.queue import Ready, Run
from pgguard.sql.facts import Statement


def commit_in_flight(s: Context) -> bool:
    """Whether the server has been sent anything that could commit, with no outcome on record."""
    autocommit = s.block.is_autocommit()
    failure = s.request.failure
    if failure is not None and failure.sqlstate:
        return False
    if autocommit and s.transaction.attempt.writing and failure is None and s.server.is_synced():
        return True  # also once ReadyForQuery has come, until the session has recorded the commit
    for expected in s.server.queue.waiting():
        if isinstance(expected, Run):
            due = expected.statements[expected.index :]
            if any(commits(each) or each.standalone for each in due):
                return True
            if any(ends_transaction(each) for each in due[:-1]):
                return True
            if autocommit and (expected.portal is None or any(each.may_commit for each in due)):
                return True
        elif autocommit and isinstance(expected, Ready) and failure is None:
            return True
    return False


def write_in_flight(s: Context) -> bool:
    return s.transaction.attempt.writing or any(could_write(each) for each in running(s))


def running(s: Context) -> list[Statement]:
    """The client's statements that have been sent and have not completed."""
    runs = [each for each in s.server.queue.waiting() if isinstance(each, Run)]
    return [statement for run in runs for statement in run.statements[run.index :]]
