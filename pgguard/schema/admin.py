"""Installs and prunes the ledger, over a connection in autocommit.

The SQL is in these folders, a file for each subject:

    migrations/N_*.sql  what format N adds. It runs once, and waits only briefly for agents' locks.
    functions/          renewed by every install, which then drops those that no file has made.
    grants/             run after every grant has been taken back.
    prune/              one statement that deletes up to %(batch)s rows older than %(cutoff)s. It is
                        repeated, a transaction at a time, until it deletes none.

Whatever tables those leave in the schema are then protected, and opened to backups, all alike.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Final, cast

from psycopg import Connection, errors, sql

from pgguard.evidence import probes
from pgguard.schema import calls, protection, publications, readers
from pgguard.schema.errors import LedgerError as LedgerError

VERSION: Final = calls.FORMAT
HERE: Final = Path(__file__).parent
# A function in SQL needs those that it calls to be there. The other files follow in order of name.
FIRST_FUNCTIONS: Final = (
    "principal",
    "shared",
    "journal_images",
    "journal_recording",
    "journal_tables",
    "journal_netting",
    "journal_commit",
    "journal_repeats",
    "restore_restoring",
    "approvals_shared",
    "approvals_statements",
    "approvals_requests",
)
INSTALL_LOCK: Final = int.from_bytes(b"pgguard")
PRUNE_BATCH: Final = 5000
# Agents queue behind a wait for a table's lock, so there are several short ones.
LOCK_TIMEOUT: Final = "250ms"
LOCK_TRIES: Final = 8
NO_LEDGER: Final = "this database has no ledger: `pgguard ledger install` creates one"

# The schema and everything in it, each with its owner if that is neither we nor a superuser.
CONTENTS: Final = """
    WITH objects (classid, objid) AS (
        SELECT tableoid, oid FROM pg_namespace WHERE nspname = 'pgguard'
        UNION ALL
        SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = to_regnamespace('pgguard')
            AND classid::regclass::text NOT IN ('pg_default_acl', 'pg_publication_namespace')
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
        SELECT ctid FROM pgguard.{table} WHERE recorded_at < %(cutoff)s
        ORDER BY recorded_at LIMIT %(batch)s FOR UPDATE SKIP LOCKED
    ))
""")


class TablesBusyError(LedgerError):
    """The install is done, but for some tables that were there before and are in use."""

    def __init__(self, found: int, tables: Collection[str]) -> None:
        super().__init__(
            f"open transactions are using {', '.join(tables)}, whose triggers and row security are"
            " therefore as they were. Run `pgguard ledger install` again"
        )
        self.found = found


def install(
    connection: Connection[Any],
    *,
    publish: bool = False,
    backup_roles: Collection[str] = (),
    private: bool = False,
    tell: Callable[[str], object] = lambda notice: None,
) -> int:
    """Create the ledger or bring it up to date. Returns the format that it had, or 0 for none.

    It is safe while agents work. `tell` hears of any dump that the ledger stops, before it commits.
    """
    with _installing(connection):
        contents = _trusted_contents(connection)
        found = _version(connection, contents)
        was_published, had_access = publications.published(connection), readers.current(connection)
        old_tables = protection.tables(connection)
        if not contents:
            connection.execute("CREATE SCHEMA pgguard")
        for script in _scripts(found):
            connection.execute(script)
        if not publish:
            publications.refuse_additions(was_published, publications.published(connection))
        access = readers.choose(connection, had_access, backup_roles, private)
        readers.grant(connection, access)
        pending = protection.pending(connection, access)
        for table in pending.keys() - old_tables:
            connection.execute(";".join(pending.pop(table)))
        if found < VERSION:
            connection.execute("DELETE FROM pgguard.ledger_version")
            connection.execute("INSERT INTO pgguard.ledger_version VALUES (%s)", [VERSION])
        for notice in access.notices:
            tell(notice)
    if busy := _alter_in_turn(connection, pending):
        raise TablesBusyError(found, busy)
    return found


def _alter_in_turn(connection: Connection[Any], pending: dict[str, list[str]]) -> list[str]:
    """One table at a time, so that no agent can deadlock with us. Returns those still in use."""
    busy = list(pending)
    for _ in range(LOCK_TRIES):
        for table in busy.copy():
            with suppress(errors.LockNotAvailable):
                with _installing(connection):
                    connection.execute(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'")
                    connection.execute(";".join(pending[table]))
                busy.remove(table)
    return busy


@contextmanager
def _installing(connection: Connection[Any]) -> Iterator[None]:
    with transaction(connection):
        connection.execute("SET LOCAL quote_all_identifiers = off; SET LOCAL jit = off")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [INSTALL_LOCK])
        yield


def prune(connection: Connection[Any], age: float, batch: int = PRUNE_BATCH) -> dict[str, int]:
    """Delete what is older than `age` seconds. Returns the counts of keys, digests and each part.

    Each batch commits by itself, so that no agent waits long and an interrupted run is not lost.
    """
    cutoff = begin_pruning(connection, age)

    def empty(statement: sql.Composed | bytes) -> int:
        return repeat(connection, statement, {"cutoff": cutoff, "batch": batch})

    def empty_table(table: str) -> int:
        return empty(DELETE_BATCH.format(table=sql.Identifier(table)))

    empty_table("latest_digests")  # first, so that none points at a marker that is gone
    counts = {"keys": empty_table("markers"), "digests": empty_table("digest_markers")}
    counts |= {each.stem: empty(each.read_bytes()) for each in _files("prune/*.sql")}
    return counts


def begin_pruning(connection: Connection[Any], age: float) -> datetime:
    """The time `age` seconds ago, if this role can prune."""
    with transaction(connection):
        _trusted_contents(connection)
        require_current(connection)
        if not is_owner(connection):
            raise LedgerError("this role cannot remove markers: connect as the ledger's owner")
        [(cutoff,)] = connection.execute("SELECT now() - make_interval(secs => %s)", [age])
    return cast(datetime, cutoff)


def is_owner(connection: Connection[Any]) -> bool:
    """Whether this role has the privileges of the ledger's owner, as a superuser does."""
    [(owner,)] = connection.execute(
        "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class"
        " WHERE oid = 'pgguard.markers'::regclass"
    )
    return bool(owner)


def repeat(
    connection: Connection[Any], statement: sql.Composed | bytes, parameters: dict[str, object]
) -> int:
    """Run a statement, a transaction at a time, until it affects no row. Returns the total."""
    total = 0
    while True:
        with transaction(connection):
            affected = connection.execute(statement, parameters).rowcount
        if not affected:
            return total
        total += affected


def require_current(connection: Connection[Any]) -> None:
    """For any role, inside `transaction`: refuse a database without a ledger of this format."""
    [(installed,)] = connection.execute("SELECT to_regclass('pgguard.ledger_version') IS NOT NULL")
    if not installed:
        raise LedgerError(NO_LEDGER)
    version = _known_version(connection)
    if version < VERSION:
        raise LedgerError(
            f"the ledger has format version {version}: `pgguard ledger install` upgrades it"
        )


def _scripts(found: int) -> Iterator[str]:
    """What takes a ledger from the format `found` to today's."""
    # An earlier format's functions would stand in the way of new columns and new result types.
    files = [HERE / "obsolete.sql", HERE / "migrating.sql"] if found < VERSION else []
    for version in range(found + 1, VERSION + 1):
        files += _files(f"migrations/{version}_*.sql")
    first = [HERE / "functions" / f"{name}.sql" for name in FIRST_FUNCTIONS]
    files += dict.fromkeys([*first, *_files("functions/*.sql")])
    files += [HERE / "obsolete.sql", HERE / "privileges.sql", *_files("grants/*.sql")]
    for file in files:
        script = file.read_text(encoding="utf-8")
        yield re.sub(r"\(:(\w+)\)", lambda named: f"({probes.text_of(named[1])})", script)


def _files(pattern: str) -> list[Path]:
    return sorted(HERE.glob(pattern))


@contextmanager
def transaction(connection: Connection[Any]) -> Iterator[None]:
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


def _version(connection: Connection[Any], contents: list[str]) -> int:
    if len(contents) <= 1:  # at most an empty schema
        return 0
    [(versioned,)] = connection.execute("SELECT to_regclass('pgguard.ledger_version') IS NOT NULL")
    if not versioned:
        raise LedgerError(f"the schema pgguard is not a ledger: it holds {contents[1]}")
    return _known_version(connection)


def _known_version(connection: Connection[Any]) -> int:
    [(version,)] = connection.execute("SELECT max(version) FROM pgguard.ledger_version")
    if version not in range(1, VERSION + 1):
        raise LedgerError(
            f"the ledger has format version {version}, and this pgguard knows only versions up to"
            f" {VERSION}: use a newer pgguard"
        )
    return int(version)
