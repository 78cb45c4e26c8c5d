"""Whether the journal would record what a role can change."""

from collections.abc import Iterator
from typing import Final

from pgguard.doctor.findings import (
    REACH,
    RELATIONS,
    USER_SCHEMA,
    WRITABLE,
    Ailment,
    Connection,
    Finding,
    Grade,
    column,
)
from pgguard.doctor.side_writes import SideWrite, side_writes
from pgguard.policy.file.model import Profile
from pgguard.schema import readers
from pgguard.schema.watching import State, list_tables

JOURNAL_MISSING = Ailment(
    Grade.CRITICAL,
    "journal_missing",
    "The profile has journal = true, but the database's ledger has no journal, so its writes will "
    "be refused.",
    "Run `pgguard ledger install --dsn DSN`, then `pgguard journal watch --dsn DSN PATTERN`.",
)
UNWATCHED = Ailment(
    Grade.WARNING,
    "unwatched_tables",
    "The role can change these tables, directly or by a cascade, but they are not watched. Work "
    "that changes one cannot be undone, and to update or delete there counts as irreversible.",
    "Run `pgguard journal watch --dsn DSN PATTERN` as their owner.",
)
UNWATCHED_BY_TRIGGER = Ailment(
    Grade.WARNING,
    "unwatched_trigger_tables",
    "Triggers or rules of tables that the role can change write to these tables, which are not "
    "watched. Work that fires one cannot be undone.",
    "For a log or an audit trail, run `pgguard journal ignore --dsn DSN TABLE`. For other data, "
    "run `pgguard journal watch --dsn DSN TABLE`.",
)
WATCHED_TRAIL = Ailment(
    Grade.NOTE,
    "watched_audit_tables",
    "Triggers or rules only add rows to these watched tables, as to an audit trail. An undo "
    "removes those rows too.",
    "If they must stay, run `pgguard journal ignore --dsn DSN TABLE`.",
)
BROKEN = Ailment(
    Grade.WARNING,
    "journal_trigger_broken",
    "The journal's trigger on these tables is not ENABLE ALWAYS, has been altered, or was made for "
    "another primary key, so they count as unwatched.",
    "Run `pgguard journal watch --dsn DSN PATTERN` again.",
)
EXPOSED = Ailment(
    Grade.CRITICAL,
    "ledger_exposes_tables",
    "A role can read the ledger but not all of these watched tables. It can see what the journal "
    "holds of them, and journaled changes to them will be refused.",
    "Run `pgguard ledger install --dsn DSN` again.",
)
HAS_TRIGGER: Final = (State.WATCHED, State.BROKEN)
INSTALLED: Final = """
    SELECT has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(oid, 'EXECUTE')
    FROM pg_proc WHERE pronamespace = to_regnamespace('pgguard') AND proname = 'journal_intent'
"""
CHANGEABLE: Final = f"""
    {REACH}, edges (parent, child) AS (
        SELECT inhparent, inhrelid FROM pg_inherits
        UNION ALL
        SELECT confrelid, conrelid FROM pg_constraint
        WHERE contype = 'f' AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))
    ), changeable (oid) AS (
        SELECT c.oid FROM {RELATIONS} WHERE {USER_SCHEMA} AND c.relkind IN ('r', 'p') AND {WRITABLE}
        UNION
        SELECT child FROM changeable JOIN edges ON parent = changeable.oid
    )
    SELECT oid FROM changeable
"""
# A partition's rows can also be read through its parent, which is the table that is listed.
SUMMABLE: Final = """
    SELECT pgguard.journal_base_type(atttypid)
            = ANY ('{int2,int4,int8,numeric,float4,float8,money}'::regtype[]),
        has_column_privilege(c.oid, attnum, 'SELECT') AND NOT row_security_active(c.oid),
        attgenerated = 'v'
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    LEFT JOIN pg_attribute ON attrelid = c.oid AND attname = %s::name AND NOT attisdropped
    WHERE n.nspname || '.' || c.relname = %s AND c.relkind IN ('r', 'p')
"""


def examine_journal(
    connection: Connection, role: str, database: str, journaled: bool | None
) -> list[Finding]:
    """`journaled` is the profile's setting. With no profile, a watched table shows the intent."""
    if journaled is False:
        return []
    if not any(column(connection, INSTALLED)):
        return JOURNAL_MISSING.among([database] if journaled else [], role)
    tables = [table for table in list_tables(connection) if not table.is_partitioned]
    if not journaled and not any(table.state in HAS_TRIGGER for table in tables):
        return []
    changeable = set(column(connection, CHANGEABLE))
    unwatched = [t.name for t in tables if t.state is State.UNWATCHED and t.oid in changeable]
    broken = [table.name for table in tables if table.state is State.BROKEN]
    watched = {table.oid: table.name for table in tables if table.state in HAS_TRIGGER}
    exposed = [watched[oid] for oid in readers.exposed(connection, watched)]
    written = list(side_writes(connection, tables, changeable))
    return [
        *UNWATCHED.among(unwatched, role),
        *UNWATCHED_BY_TRIGGER.among(
            [str(each) for each in written if each.table.state is State.UNWATCHED], role
        ),
        *WATCHED_TRAIL.among(map(str, _trails(written)), role),
        *BROKEN.among(broken, role),
        *EXPOSED.among(exposed, role),
    ]


def _trails(written: list[SideWrite]) -> list[SideWrite]:
    """Writes to the watched tables to which triggers only ever add."""
    changed = {each.table.oid for each in written if not each.is_insert}
    return [w for w in written if w.table.state is State.WATCHED and w.table.oid not in changed]


def unsummable(connection: Connection, profile: Profile) -> Iterator[str]:
    """What would stop each `conserves` check. A missing table or journal has its own finding."""
    checks = [check for check in profile.checks if check.conserves]
    if not checks or not any(column(connection, INSTALLED)):
        return
    unwatched = [
        table
        for table in list_tables(connection)
        if table.state is not State.WATCHED and not table.is_partitioned
    ]
    for check in checks:
        for name in check.tables:
            found = connection.execute(SUMMABLE, [check.conserves, name])
            for is_number, is_readable, is_virtual in found:
                if not is_number:
                    yield f"{check.name}: {name} has no numeric column {check.conserves}"
                elif is_virtual:
                    yield f"{check.name}: {check.conserves} is a virtual column of {name}"
                elif not is_readable:
                    yield f"{check.name}: {name} hides {check.conserves} in some or all rows"
            for table in unwatched:
                if name in map(".".join, table.lineage):
                    yield f"{check.name}: {table.name} is not watched"
