"""A table as it is today, locked against changes to its definition."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Final

from psycopg import RawCursor

from pgguard.undo.model import Connection

Row = dict[str, str | None]

TABLE: Final = """
    SELECT (SELECT working FROM pgguard.journal_trigger($1)),
        ARRAY(
            SELECT DISTINCT to_jsonb(ARRAY(
                SELECT attname FROM pg_attribute WHERE attrelid = $1 AND attnum = ANY (confkey)
            ))
            FROM pg_constraint WHERE confrelid = $1
        ),
        EXISTS (SELECT FROM pg_constraint WHERE confrelid = $1 AND confdeltype <> 'a')
"""
# A key column is compared by its index's own operator, which may be in any schema.
COLUMNS: Final = """
    SELECT attname, quote_ident(attname), format_type(atttypid, atttypmod),
        format_type(atttypid, -1), format_type(pgguard.journal_base_type(atttypid), -1),
        attgenerated <> '', attidentity = 'a', array_to_string(attmissingval, ''),
        (
            SELECT coalesce((
                SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
                FROM pg_opclass AS c
                JOIN pg_amop AS m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy)
                    = (c.opcfamily, c.opcintype, c.opcintype, 3)
                JOIN pg_operator AS o ON o.oid = m.amopopr
                WHERE c.oid = k.class
                    AND c.opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree')
            ), '=')
            FROM pg_index, unnest(indkey::int2[], indclass::oid[]) AS k (number, class)
            WHERE indrelid = $1 AND indisprimary AND k.number = attnum AND k.class IS NOT NULL
        )
    FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""


@dataclass(frozen=True)
class Column:
    name: str
    quoted: str
    declared_type: str
    # Without a length, since a cast would cut a value silently where an assignment refuses.
    cast_type: str
    base_type: str  # of a domain
    generated: bool
    always_identity: bool
    filler: str | None  # the value that ADD COLUMN gave to the rows that were there
    equals: str | None  # the operator, if it is in the primary key


@dataclass(frozen=True)
class Table:
    oid: int
    name: str  # qualified, and quoted for SQL
    columns: dict[str, Column]
    watched: bool
    referenced: list[list[str]]  # the keys at which foreign keys point
    cascades: bool  # deleting a row acts on its dependants, even if another takes its key

    @property
    def key(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.equals]

    def image(self, names: list[str], masked: bool = False) -> str:
        """SQL that prints these columns of `t` as the journal would.

        If it is `masked`, those that `x` was not given are blank, and are not read from TOAST.
        """
        fields = [f"t.{self.columns[name].quoted}" for name in names]
        if masked:
            fields = [f"CASE WHEN {given(n)} THEN {each} END" for n, each in enumerate(fields)]
        return f"concat(ROW({', '.join(fields)}))"

    def input(self, parameter: int, names: list[str]) -> str:
        """SQL for `x`, which has `tid`, `mask` and a text column for each name: see `value`."""
        fields = "".join([f", c{place} text" for place in range(len(names))])
        return f"json_to_recordset(${parameter}) AS x (tid text, mask text{fields})"

    def value(self, names: list[str], name: str) -> str:
        return f"x.c{names.index(name)}::{self.columns[name].cast_type}"


def record(tid: str | None, row: Row, names: list[str]) -> Row:
    """One element of the JSON array that `Table.input` reads. The row may lack some names."""
    values = {f"c{place}": row.get(name) for place, name in enumerate(names)}
    return {"tid": tid, "mask": mask(row, names), **values}


def mask(present: Container[str], names: list[str]) -> str:
    return "".join(["1" if name in present else "0" for name in names])


def given(place: int) -> str:
    """SQL for whether `x` has the column at this place."""
    return f"substr(x.mask, {place + 1}, 1) = '1'"


def query(connection: Connection, statement: str, *parameters: object) -> RawCursor:
    """With $1 for a parameter, so that a name may hold a percent sign."""
    return RawCursor(connection).execute(statement, parameters or None, prepare=False)


def lock_table(connection: Connection, oid: int) -> Table | None:
    """None if it was dropped or renamed while we waited."""
    naming = "SELECT oid::regclass::text FROM pg_class WHERE oid = $1"
    [(name,)] = query(connection, naming, oid).fetchall() or [(None,)]
    if name is None:
        return None
    query(connection, f"LOCK TABLE ONLY {name} IN ROW EXCLUSIVE MODE")
    if query(connection, naming, oid).fetchall() != [(name,)]:
        return None
    columns = {row[0]: Column(*row) for row in query(connection, COLUMNS, str(oid))}
    [(watched, referenced, cascades)] = query(connection, TABLE, str(oid))
    return Table(oid, name, columns, watched, referenced, cascades)
