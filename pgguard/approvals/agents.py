"""The stop switch. It runs with the approver's own privileges, and the ledger keeps the record.

Pausing is ALTER ROLE ... NOLOGIN, so Postgres itself keeps the role out, whatever route it takes.
"""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final

from psycopg import Connection, errors, sql
from psycopg.rows import class_row

from pgguard.approvals.requests import in_ledger
from pgguard.schema.admin import LedgerError

SESSIONS: Final = """
    SELECT pid, usename AS login, application_name AS application, host(client_addr) AS address,
        state, backend_start AS connected_at, xact_start AS transaction_at,
        state_change AS state_at, CASE WHEN state IS NOT NULL THEN query END AS query,
        CASE WHEN state IS NULL OR wait_event_type = 'Lock' THEN pg_blocking_pids(pid) ELSE '{}' END
            AS blocked_by
    FROM pg_stat_activity
    WHERE datname = current_database() AND usename IS NOT NULL AND pid <> pg_backend_pid()
        AND coalesce(backend_type, 'client backend') = 'client backend'
    ORDER BY usename, xact_start, pid
"""
PAUSED: Final = """
    SELECT login, done_by, done_at, note
    FROM (
        SELECT DISTINCT ON (login) * FROM pgguard.list_agent_actions()
        WHERE action <> 'kill' ORDER BY login, done_at DESC
    ) AS latest
    JOIN pg_roles ON rolname = login
    WHERE action = 'pause' AND NOT rolcanlogin
"""
HISTORY: Final = """
    SELECT login, action, done_by, done_at, note FROM pgguard.list_agent_actions()
    ORDER BY done_at DESC LIMIT 20
"""
ROLE: Final = """
    SELECT rolcanlogin, rolsuper, rolname = session_user FROM pg_roles WHERE rolname::text = %s
"""
TERMINATE: Final = """
    WITH chosen AS MATERIALIZED (
        SELECT pid FROM pg_stat_activity
        WHERE usename::text = %(login)s AND pid <> pg_backend_pid()
            AND coalesce(backend_type, 'client backend') = 'client backend'
            AND (%(everywhere)s OR datname = current_database())
            AND pid = coalesce(%(pid)s, pid)
    )
    SELECT pid FROM chosen WHERE pg_terminate_backend(pid)
"""
ROUND_SECONDS: Final = 0.1
MAX_ROUNDS: Final = 100


@dataclass(frozen=True)
class Session:
    """Postgres hides the state, the times and the query from a role without pg_read_all_stats."""

    pid: int
    login: str
    application: str
    address: str | None
    state: str | None
    connected_at: datetime | None
    transaction_at: datetime | None
    state_at: datetime | None
    query: str | None
    blocked_by: list[int]


@dataclass(frozen=True)
class Pause:
    login: str
    paused_by: str
    paused_at: datetime
    note: str | None


@dataclass(frozen=True)
class Action:
    login: str
    action: str  # kill, pause or resume
    done_by: str
    done_at: datetime
    note: str | None

    @property
    def verb(self) -> str:
        """To go between the person and the role."""
        return "killed sessions of" if self.action == "kill" else f"{self.action}d"


def history(connection: Connection[Any]) -> list[Action]:
    """The latest uses of the stop switch, newest first."""
    with in_ledger(connection):
        return [Action(*row) for row in connection.execute(HISTORY)]


def sessions(connection: Connection[Any]) -> list[Session]:
    """Every other client of this database: Postgres can't tell an agent's from the rest."""
    with in_ledger(connection), connection.cursor(row_factory=class_row(Session)) as cursor:
        return cursor.execute(SESSIONS).fetchall()


def paused(connection: Connection[Any]) -> list[Pause]:
    with in_ledger(connection):
        return [Pause(*row) for row in connection.execute(PAUSED)]


def kill(
    connection: Connection[Any], login: str, pid: int | None = None, note: str | None = None
) -> int:
    """End one of a role's sessions in this database, or all. Returns how many there were."""
    with in_ledger(connection):
        _role(connection, login)
        _record(connection, login, "kill", note)
        ended = _terminate(connection, login, pid, everywhere=False)
        if pid is not None and not ended:
            raise LedgerError(f'"{login}" has no session {pid} here: it may have ended already')
    return len(ended)


def pause(connection: Connection[Any], login: str, note: str | None = None) -> int:
    """Keep a role out of every database, and end its sessions. Returns how many there were."""
    ended: set[int] = set()
    try:
        _bar(connection, login, note)
    except errors.LockNotAvailable:  # it holds its own row of pg_authid, by changing its password
        with in_ledger(connection):
            ended |= _terminate(connection, login, None, everywhere=True)
        _bar(connection, login, note)

    # The first look can miss a session that was logging in, so it never counts as the last.
    for number in range(MAX_ROUNDS):
        try:
            with in_ledger(connection):
                found = _terminate(connection, login, None, everywhere=True)
        except LedgerError as error:
            raise LedgerError(f'"{login}" can no longer log in, but {error}') from None
        if number and not found:
            return len(ended)
        ended |= found
        time.sleep(ROUND_SECONDS)
    raise LedgerError(
        f'"{login}" can no longer log in, but some of its sessions have not ended yet'
    )


def resume(connection: Connection[Any], login: str, note: str | None = None) -> None:
    with in_ledger(connection):
        _role(connection, login)
        if not _is_paused(connection, login):
            raise LedgerError(f'"{login}" was not paused from this database')
        _record(connection, login, "resume", note)
        _alter(connection, login, "LOGIN")


def _bar(connection: Connection[Any], login: str, note: str | None) -> None:
    with in_ledger(connection):
        can_login, _, myself = _role(connection, login)
        if myself:
            raise LedgerError("pausing your own role would leave you unable to resume it")
        if can_login:
            connection.execute("SET LOCAL lock_timeout = '2s'")
            _record(connection, login, "pause", note)
            _alter(connection, login, "NOLOGIN")
        elif not _is_paused(connection, login):
            raise LedgerError(
                f'"{login}" already cannot log in, and was not paused from this database. If it is'
                " a group, pause the members that agents log in as"
            )


def _is_paused(connection: Connection[Any], login: str) -> bool:
    return any(row[0] == login for row in connection.execute(PAUSED))


def _role(connection: Connection[Any], login: str) -> tuple[bool, bool, bool]:
    role: tuple[bool, bool, bool] | None = connection.execute(ROLE, [login]).fetchone()
    if role is None:
        raise LedgerError(f'there is no role "{login}": write the name as Postgres stores it')
    return role


def _record(connection: Connection[Any], login: str, action: str, note: str | None) -> None:
    connection.execute("SELECT pgguard.record_agent_action(%s, %s, %s)", [login, action, note])


def _alter(connection: Connection[Any], login: str, option: str) -> None:
    _, superuser, _ = _role(connection, login)
    try:
        connection.execute(
            sql.SQL("ALTER ROLE {} {}").format(sql.Identifier(login), sql.SQL(option))
        )
    except errors.InsufficientPrivilege:
        me, agent = (sql.Identifier(name).as_string() for name in (connection.info.user, login))
        needs = f"CREATEROLE. A superuser can run: ALTER ROLE {me} CREATEROLE"
        if superuser:
            needs = "a superuser, since it is one"
        elif connection.info.server_version >= 160000:
            needs = (
                f"CREATEROLE, and ADMIN OPTION on that role. A superuser can run: ALTER ROLE {me}"
                f" CREATEROLE; GRANT {agent} TO {me} WITH ADMIN TRUE, INHERIT FALSE, SET FALSE"
            )
        raise LedgerError(f"pausing or resuming {agent} needs {needs}") from None


def _terminate(
    connection: Connection[Any], login: str, pid: int | None, *, everywhere: bool
) -> set[int]:
    _, superuser, _ = _role(connection, login)
    try:
        chosen = {"login": login, "pid": pid, "everywhere": everywhere}
        return {row[0] for row in connection.execute(TERMINATE, chosen)}
    except errors.InsufficientPrivilege:
        me = sql.Identifier(connection.info.user).as_string()
        needs = f"pg_signal_backend. A superuser can run: GRANT pg_signal_backend TO {me}"
        if superuser:
            needs = "a superuser, since it is one"
        raise LedgerError(f'ending the sessions of "{login}" needs {needs}') from None
