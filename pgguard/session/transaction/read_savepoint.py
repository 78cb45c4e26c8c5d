"""Under savepoint recovery, a plain read that is alone in its request gets a savepoint."""

from typing import Final

from pgguard.policy.decide.block import Phase
from pgguard.session.context import Context
from pgguard.session.state.internal import InternalQuery
from pgguard.sql.facts import Kind, Statement
from pgguard.sql.prepared import UNKNOWN_PORTAL

_SET: Final = b'SAVEPOINT "pgguard.guard"'
RELEASE: Final = b'RELEASE SAVEPOINT "pgguard.guard"'
ROLLBACK_TO: Final = b'ROLLBACK TO SAVEPOINT "pgguard.guard"'


def before(s: Context, statement: Statement) -> None:
    request = s.request
    if request.crowded:
        release_if_shared(s)
    elif not request.has_read_savepoint and s.block.phase is Phase.OPEN:
        is_read = statement.kind is Kind.READ and statement is not UNKNOWN_PORTAL
        if is_read and statement.plain and not _exports(statement):
            request.set_read_savepoint(True)
            s.server.send_internal(InternalQuery(_SET))


def _exports(statement: Statement) -> bool:
    """Postgres exports no snapshot from inside a savepoint."""
    return any(each.name == "pg_export_snapshot" for each in statement.functions)


def release_if_shared(s: Context) -> None:
    """Before anything else is set up for a second statement, which it must not take with it."""
    if s.request.crowded and s.request.has_read_savepoint:
        s.request.set_read_savepoint(False)
        s.server.send_internal(InternalQuery(RELEASE))
