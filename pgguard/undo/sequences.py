"""Moves sequences past the values that an undo restores, which they would otherwise give again."""

import re
from dataclasses import dataclass
from typing import Final

from pgguard.undo.model import Conflict, Conflicts, Connection
from pgguard.undo.tables import Row, Table, query

# The sequences that feed a table's columns: as their defaults, or owned by them here or in a
# partition's parent. One that cycles is meant to give values again.
FEEDING: Final = r"""
    WITH feeds (name, sequence) AS (
        SELECT attname, refobjid
        FROM pg_attrdef AS d
        JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
        JOIN pg_depend ON (classid, objid, refclassid) = (d.tableoid, d.oid, 'pg_class'::regclass)
        WHERE adrelid = $1::oid
            AND pg_get_expr(adbin, adrelid) ~ '^\(*nextval\(.*::regclass\)(\)::\w+)?$'
        UNION
        SELECT attname, objid
        FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
        WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
            AND refobjid IN (SELECT $1::oid UNION SELECT relid FROM pg_partition_ancestors($1::oid))
            AND NOT atthasdef
    )
    SELECT name, seqrelid, seqrelid::regclass::text, seqincrement, seqmin, seqmax,
        has_sequence_privilege(seqrelid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE'),
        has_sequence_privilege(seqrelid, 'USAGE'), has_sequence_privilege(seqrelid, 'UPDATE')
    FROM feeds JOIN pg_sequence ON seqrelid = sequence JOIN pg_class AS c ON c.oid = seqrelid
    WHERE NOT seqcycle
"""
WHOLE_NUMBER: Final = re.compile(r"-?\d{1,19}")
# setval() would rewind a sequence that others had just taken further. They cannot take it this far
# in the moment since it was read, and up to here it is moved by nextval().
MAX_STEPS: Final = 100_000


@dataclass(frozen=True)
class Sequence:
    oid: int
    name: str
    increment: int
    least: int
    most: int
    readable: bool
    usable: bool
    settable: bool


class Sequences:
    """No rollback takes a move back, so a plan only checks, and an undo advances last of all."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._feeding: dict[int, list[tuple[str, Sequence]]] = {}
        self._furthest: dict[Sequence, int] = {}

    def note(self, table: Table, restored: list[Row]) -> None:
        if table.oid not in self._feeding:
            found = query(self._connection, FEEDING, str(table.oid))
            self._feeding[table.oid] = [(column, Sequence(*rest)) for column, *rest in found]
        for column, sequence in self._feeding[table.oid]:
            texts = [row.get(column) or "" for row in restored]
            values = [int(text) for text in texts if WHOLE_NUMBER.fullmatch(text)]
            # To pass a value at its very end would use the sequence up.
            reach = range(sequence.least, sequence.most + 1)
            values = [v for v in values if v in reach and v + sequence.increment in reach]
            if sequence in self._furthest:
                values.append(self._furthest[sequence])
            if values:
                self._furthest[sequence] = max(values) if sequence.increment > 0 else min(values)

    def check(self) -> None:
        conflicts = []
        for sequence, value in self._furthest.items():
            steps = self._steps(sequence, value)
            if steps is None:
                problem = f"checking that it is past the restored value {value} needs SELECT on it"
            elif steps and not (sequence.settable or (sequence.usable and steps <= MAX_STEPS)):
                problem = f"it is behind the restored value {value}; moving it needs UPDATE on it"
            else:
                continue
            conflicts.append(Conflict("sequence", sequence.name, problem))
        if conflicts:
            raise Conflicts(conflicts)

    def advance(self) -> None:
        query(self._connection, "DISCARD SEQUENCES")  # or nextval() would give cached values
        for sequence, value in self._furthest.items():
            steps = self._steps(sequence, value) or 0
            if steps > MAX_STEPS:
                query(self._connection, "SELECT setval($1::oid, $2)", sequence.oid, value)
            elif steps:
                stepping = "SELECT count(nextval($1::oid)) FROM generate_series(1, $2::int)"
                query(self._connection, stepping, sequence.oid, steps)

    def _steps(self, sequence: Sequence, value: int) -> int | None:
        """How many values it must give before it is past `value`. None if that cannot be read."""
        source = sequence.name
        if not sequence.readable:
            source = f"pgguard.journal_sequence_state({sequence.oid})"
        state = query(self._connection, f"SELECT last_value, is_called FROM {source}").fetchone()
        if state is None and sequence.usable:
            last_given = "SELECT pg_sequence_last_value($1::oid), true"
            state = query(self._connection, last_given, sequence.oid).fetchone()
        if state is None or state[0] is None:
            return None
        upcoming: int = state[0] + sequence.increment * state[1]
        return max(0, (value - upcoming) // sequence.increment + 1)
