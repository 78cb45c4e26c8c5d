"""Names the roles that may decide. Only the ledger's owner can change the list."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from psycopg import Connection

from pgguard.approvals.requests import in_ledger
from pgguard.schema.admin import LedgerError, is_owner


@dataclass(frozen=True)
class Approver:
    name: str
    added_by: str
    added_at: datetime


def add(connection: Connection[Any], role: str) -> bool:
    """False if it was there already."""
    with in_ledger(connection):
        require_owner(connection)
        if not connection.execute("SELECT FROM pg_roles WHERE rolname::text = %s", [role]).rowcount:
            raise LedgerError(f'there is no role "{role}": write the name as Postgres stores it')
        insert = (
            "INSERT INTO pgguard.approvers VALUES (%s, session_user, now()) ON CONFLICT DO NOTHING"
        )
        return bool(connection.execute(insert, [role]).rowcount)


def remove(connection: Connection[Any], role: str) -> None:
    with in_ledger(connection):
        require_owner(connection)
        if not connection.execute("DELETE FROM pgguard.approvers WHERE name = %s", [role]).rowcount:
            raise LedgerError(f'"{role}" is not on the list, which `pgguard approvers list` shows')


def listed(connection: Connection[Any]) -> list[Approver]:
    with in_ledger(connection):
        return [
            Approver(*row) for row in connection.execute("SELECT * FROM pgguard.list_approvers()")
        ]


def is_approver(connection: Connection[Any]) -> bool:
    with in_ledger(connection):
        [(allowed,)] = connection.execute("SELECT pgguard.is_approver()")
        return bool(allowed)


def require_owner(connection: Connection[Any]) -> None:
    if not is_owner(connection):
        raise LedgerError("this role cannot change who approves: connect as the ledger's owner")
