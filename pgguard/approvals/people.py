"""Names the people who may decide in the console with no role of their own."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, Literal

from psycopg import Connection

from pgguard.approvals.approvers import require_owner
from pgguard.approvals.requests import in_ledger
from pgguard.schema.admin import LedgerError

MAX_NAME_LENGTH: Final = 320
Kind = Literal["email", "group"]


@dataclass(frozen=True)
class Entry:
    kind: Kind
    name: str
    added_by: str
    added_at: datetime


def add(connection: Connection[Any], kind: Kind, name: str) -> bool:
    """False if it was there already."""
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise LedgerError(f"a name has 1 to {MAX_NAME_LENGTH} characters, and no space at its ends")
    if kind == "email" and not re.fullmatch(r"[^\s@*,<>]+@[^\s@*,<>]+", name):
        raise LedgerError(f'"{name}" is not one address, such as ann@example.com')
    with in_ledger(connection):
        require_owner(connection)
        insert = (
            "INSERT INTO pgguard.approver_people VALUES (%s, %s, session_user, now())"
            " ON CONFLICT DO NOTHING"
        )
        return bool(connection.execute(insert, [kind, _as_stored(kind, name)]).rowcount)


def remove(connection: Connection[Any], kind: Kind, name: str) -> None:
    with in_ledger(connection):
        require_owner(connection)
        delete = "DELETE FROM pgguard.approver_people WHERE (kind, name) = (%s, %s)"
        if not connection.execute(delete, [kind, _as_stored(kind, name)]).rowcount:
            raise LedgerError(f'"{name}" is not on the list, which `pgguard approvers list` shows')


def listed(connection: Connection[Any]) -> list[Entry]:
    with in_ledger(connection):
        return [
            Entry(*row)
            for row in connection.execute("SELECT * FROM pgguard.list_approver_people()")
        ]


def is_approver(connection: Connection[Any]) -> bool:
    """Of the person whom this connection has named."""
    with in_ledger(connection):
        [(allowed,)] = connection.execute("SELECT pgguard.person_is_approver()")
        return bool(allowed)


def _as_stored(kind: Kind, name: str) -> str:
    return name.encode().lower().decode() if kind == "email" else name
