"""Installs and prunes the ledger, over a connection in autocommit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from psycopg import Connection, sql

VERSION: Final = 1
INSTALL_LOCK: Final = int.from_bytes(b"pgguard")
PRUNE_BATCH: Final = 5000

# The schema and everything in it, each with its owner if that is neither we nor a superuser.
CONTENTS: Final = """
    WITH objects (classid, objid) AS (
        SELECT tableoid, oid FROM pg_namespace WHERE nspname = 'pgguard'
        UNION ALL
        SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = to_regnamespace('pgguard')
            AND classid <> 'pg_default_acl'::regclass
    )
    SELECT pg_describe_object(classid, objid, 0), (
        SELECT rolname FROM pg_shdepend AS s JOIN pg_roles AS r ON r.oid = s.refobjid
        WHERE (s.classid, s.objid, s.deptype) = (o.classid, o.objid, 'o')
            AND s.dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND NOT rolsuper AND rolname <> current_user
    )
    FROM objects AS o
"""

DELETE_BATCH: Final = sql.SQL("""
    DELETE FROM pgguard.{table} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.{table} WHERE recorded_at < %s
        ORDER BY recorded_at LIMIT %s FOR UPDATE SKIP LOCKED
    ))
""")


class LedgerError(Exception):
    """The database is in a state that pgguard must not change. The message is for the user."""


def install(connection: Connection[Any]) -> bool:
    """Create the ledger, or renew its functions and privileges. True if it was created.

    Renewing locks no table, so it is safe while agents work.
    """
    with _transaction(connection):
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [INSTALL_LOCK])
        contents = _trusted_contents(connection)
        created = not _is_installed(connection, contents)
        if not contents:
            connection.execute("CREATE SCHEMA pgguard")
        scripts = ["tables.sql"] if created else []
        for name in [*scripts, "functions.sql", "privileges.sql"]:
            connection.execute(Path(__file__).with_name(name).read_text(encoding="utf-8"))
    return created


def prune(connection: Connection[Any], age: float, batch: int = PRUNE_BATCH) -> tuple[int, int]:
    """Delete markers older than `age` seconds. Returns how many were for keys and for digests.

    Each batch commits by itself, so that no agent waits long and an interrupted run is not lost.
    """
    with _transaction(connection):
        if not _is_installed(connection, _trusted_contents(connection)):
            raise LedgerError("this database has no ledger: `pgguard ledger install` creates one")
        [(hidden,)] = connection.execute("SELECT row_security_active('pgguard.markers')")
        if hidden:
            raise LedgerError("this role cannot see the markers: connect as the ledger's owner")
        [(cutoff,)] = connection.execute("SELECT now() - make_interval(secs => %s)", [age])

    def empty(table: str) -> int:
        statement = DELETE_BATCH.format(table=sql.Identifier(table))
        total = 0
        while True:
            with _transaction(connection):
                deleted = connection.execute(statement, [cutoff, batch]).rowcount
            total += deleted
            if deleted < batch:
                return total

    empty("latest_digests")  # first, so that none points at a marker that is gone
    return empty("markers"), empty("digest_markers")


@contextmanager
def _transaction(connection: Connection[Any]) -> Iterator[None]:
    """Whatever defaults the role or the database's owner has set."""
    with connection.transaction():
        connection.execute(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
            "SET LOCAL search_path = pg_catalog, pg_temp;"
            "SET LOCAL lock_timeout = '30s';"
            "SET LOCAL DateStyle = ISO"
        )
        yield


def _trusted_contents(connection: Connection[Any]) -> list[str]:
    """Whoever owns part of the schema could forge markers, or have us run code of theirs."""
    contents = connection.execute(CONTENTS).fetchall()
    for description, stranger in contents:
        if stranger is not None:
            raise LedgerError(
                f'{description} belongs to the role "{stranger}", which could forge or delete'
                " markers. If that role is meant to own the ledger, connect as it; if not, drop"
                " the schema pgguard and install again"
            )
    return [description for description, _ in contents]


def _is_installed(connection: Connection[Any], contents: list[str]) -> bool:
    if len(contents) <= 1:  # at most an empty schema
        return False
    [(versioned,)] = connection.execute("SELECT to_regclass('pgguard.ledger_version') IS NOT NULL")
    if not versioned:
        raise LedgerError(f"the schema pgguard is not a ledger: it holds {contents[1]}")
    [(version,)] = connection.execute("SELECT max(version) FROM pgguard.ledger_version")
    if version != VERSION:
        raise LedgerError(
            f"the ledger has format version {version}, and this pgguard knows only version"
            f" {VERSION}: use a newer pgguard"
        )
    return True
