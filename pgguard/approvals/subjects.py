"""The stop switch for one token's subject. Each proxy asks the ledger, in every transaction."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from psycopg import Connection

from pgguard.approvals.requests import in_ledger
from pgguard.schema.admin import LedgerError


@dataclass(frozen=True)
class Pause:
    subject: str
    paused_by: str
    paused_at: datetime
    note: str | None


def paused(connection: Connection[Any]) -> list[Pause]:
    query = "SELECT subject, done_by, done_at, note FROM pgguard.paused_subjects()"
    with in_ledger(connection):
        return [Pause(*row) for row in connection.execute(query)]


def pause(connection: Connection[Any], subject: str, note: str | None = None) -> None:
    _switch(connection, subject, True, note)


def resume(connection: Connection[Any], subject: str, note: str | None = None) -> None:
    if not _switch(connection, subject, False, note):
        raise LedgerError(f'the subject "{subject}" is not paused in this database')


def _switch(connection: Connection[Any], subject: str, is_paused: bool, note: str | None) -> bool:
    with in_ledger(connection):
        call = "SELECT pgguard.pause_subject(%s, %s, %s)"
        [(changed,)] = connection.execute(call, [subject, is_paused, note])
        return bool(changed)
