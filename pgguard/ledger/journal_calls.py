"""The journal's functions, as a session calls them inside the client's transaction.

All parameters and answers are text. On a ledger that is missing or of format 1, each statement but
START_WITHOUT_SNAPSHOT and IS_INSTALLED fails with one of calls.MISSING_SQLSTATES.
"""

from collections.abc import Container
from typing import Any, Final

import msgspec

_DECODE: Final = msgspec.json.Decoder().decode

# Turns recording on until the transaction ends, or a ROLLBACK TO undoes it. It writes nothing and
# assigns no id, so it also works read-only and on a standby. Like any query, it takes the snapshot.
START: Final = b"SELECT pgguard.journal_start()"
# The same inside a transaction block, but SET TRANSACTION can still follow it.
START_WITHOUT_SNAPSHOT: Final = b"SET LOCAL pgguard.journal = on"
IS_INSTALLED: Final = b"""
    SELECT pg_catalog.has_schema_privilege(pronamespace, 'USAGE') FROM pg_catalog.pg_proc
    WHERE proname OPERATOR(pg_catalog.=) 'journal_finish'
        AND pronamespace OPERATOR(pg_catalog.=)
            pg_catalog.to_regnamespace('pgguard')::pg_catalog.oid"""

_IF_WRITTEN: Final = b" WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"

# After SET CONSTRAINTS ALL IMMEDIATE. $1 is the receipt's id. `Summary` reads the answer,
# which has no row if nothing here was written.
SUMMARY: Final = b"SELECT pgguard.journal_summary($1::pg_catalog.text)" + _IF_WRITTEN

# $1 is a JSON array of "schema.table", unquoted, and $2 a column. The sum is conserved if `change`
# is zero. Otherwise `change` is a numeric, or it is null and `problem` is a key of SUM_PROBLEMS.
SUM_CHANGE: Final = (
    b"SELECT change OPERATOR(pg_catalog.=) 0::pg_catalog.numeric, change, problem, subject"
    b" FROM pgguard.journal_sum_change($1::pg_catalog.json, $2::pg_catalog.text)"
)
SUM_PROBLEMS: Final = {
    "missing": "{subject} is not a table",
    "unwatched": "{subject} is not watched",
    "unrecorded": "not every change to {subject} was recorded",
    "no_column": "{subject} has no such column",
    "not_a_number": "that column of {subject} is not a number",
    "virtual": "that column of {subject} is virtual, so the journal never sees its values",
    "unreadable": "this role cannot read that column in every row of {subject}",
}

# Last, and only if the summary is `stored`. $1 is the receipt, and $2 is null or why the work
# cannot be undone. Work that commits without it cannot be undone.
SEAL: Final = b"SELECT pgguard.journal_seal($1::pg_catalog.jsonb, $2::pg_catalog.text)"

# SUMMARY and SEAL in one, for when nothing must be judged between them: COMMIT can follow in the
# same batch. The parameters are SEAL's, and the receipt has an "id". `Summary` reads this answer
# too, which may have no `columns`. An unwatched table spoils the undo if it is `counted`.
# It fails if recording was switched off.
FINISH: Final = (
    b"SELECT pgguard.journal_finish($1::pg_catalog.jsonb, $2::pg_catalog.text)" + _IF_WRITTEN
)
SWITCHED_OFF_SQLSTATE: Final = "PGG01"
# Either fails if the transaction wrote and then turned read-only, so that nothing can be stored.
READ_ONLY_SQLSTATE: Final = "PGG02"

# A JSON array: for each watched table that changed, {"table", "columns", "key", "hidden", "rows"}.
# Each of up to 20 rows is {"action": "insert" | "update" | "delete", "before", "after"}, and each
# image is null or maps the columns that the role may read to text, cut at 200 characters, or null.
# An update has its key and the columns that changed, and may lack the others.
SAMPLE: Final = b"SELECT pgguard.journal_sample()"

# The field of a marker's receipt that holds {"receipt", "by", "at"} while its work is undone.
UNDONE: Final = "undone"


class TableSummary:
    """A table that the transaction locked for writing. Counts are inserted, updated, deleted."""

    def __init__(self, oid: int, name: str, net: list[int]) -> None:
        """As it is in the usual transaction."""
        self.oid = oid
        self.name = name  # qualified, and quoted where SQL needs it
        self.watched = True
        self.altered = False  # locked strongly enough to alter or truncate
        self.recorded = True  # the counts are exact; if not, the server's counters must stand in
        # False only if surely no row changed: the counters also hold earlier transactions.
        self.counted = True
        self.gross = net
        # Without a primary key, or where that changed, an update nets to an insert and a delete.
        self.net = net
        self.columns: list[str] = []  # that the net updates changed
        # If the role cannot read all of the table, `net` is `gross`, and `columns` is empty.
        self.netted = False


def _read_table(fields: dict[str, Any]) -> TableSummary:
    table = TableSummary(fields["oid"], fields["name"], fields["net"])
    table.watched = fields["watched"]
    table.altered = fields["altered"]
    table.recorded = table.watched and not (table.altered or fields["silenced"])
    table.counted = fields["counted"]
    table.gross = fields["gross"]
    table.columns = fields["columns"]
    table.netted = fields["netted"]
    return table


class Summary:
    def __init__(self, answer: str) -> None:
        fields: dict[str, Any] = _DECODE(answer)
        usual: dict[str, Any] | None = fields.get("usual")
        # It is on, and no row of a watched table has changed while it was off.
        self.recording: bool = usual is not None or fields["recording"]
        # None if nothing here was written. A foreign table may have been.
        self.xid: str | None = fields["xid"]
        self.stored: bool = usual is not None or fields["stored"]  # a record waits for SEAL
        self._why_not: str | None = fields.get("why_not")
        if usual is None:
            self.tables = [_read_table(each) for each in fields["tables"]]
        else:
            self.tables = [TableSummary(int(oid), t["name"], t["net"]) for oid, t in usual.items()]

    def why_not(self, changed: Container[int] | None = None) -> str | None:
        """Why the work cannot be undone, to follow "because". None if it can.

        `changed` holds the oids of the tables that a survey saw change, if there was one.
        """
        if self._why_not is not None:
            return self._why_not
        for table in self.tables:
            if not table.watched and (table.counted if changed is None else table.oid in changed):
                return f"{table.name} is not watched"
        return None
