"""`Evidence`, the one account of a transaction. Rules judge it; receipts and requests print it."""

from enum import Enum
from typing import Final

from pgguard.sql.facts import Name, Statement

Counts = tuple[int, int, int]  # rows inserted, updated and deleted

NO_ROWS: Final[Counts] = (0, 0, 0)
_NO_NAMES: Final[frozenset[Name]] = frozenset()


class Precision(Enum):
    EXACT = "exact"  # the journal's, and net
    COUNTED = "counted"  # the server's, which also hold rows undone in an EXCEPTION block
    REPORTED = "reported"  # by the statements' own tags, which leave out triggers and cascades
    UNKNOWN = "unknown"


class TableEffect:
    """What happened to one lasting table."""

    def __init__(self, oid: int, name: str, counts: Counts, precision: Precision) -> None:
        self.oid = oid
        self.name = name  # qualified, and quoted where SQL needs it
        self.inserted, self.updated, self.deleted = counts
        self.rows = counts[0] + counts[1] + counts[2]
        self.precision = precision
        self.columns: list[str] = []  # that its updates changed, where that was asked and is known
        # Its own names and its ancestors', before and after. Only rules that name tables get them.
        self.family = _NO_NAMES
        self.filled = 0  # updates that set only columns which the transaction added
        self.is_new = False
        self.is_foreign = False
        self.is_watched = False
        self.is_ignored = False  # by `pgguard journal ignore`: no loss, and no bar to an undo
        self.undo_obstacle = ""  # a constraint or a publication that might refuse an undo
        self.is_written = True  # it has other rows, or rows were written, even to the same values
        self.is_redefined = False  # it has another name, other columns or other parents
        self.emptied = False  # truncated or rewritten, so that no count of its rows exists
        self.dropped = False
        self.statement: Statement | None = None  # in an estimate, the first that names it

    def is_exact(self) -> bool:
        return self.precision is Precision.EXACT

    def changes_rows(self) -> bool:
        """False for rows that were written, and are in the end as they were."""
        uncounted = self.precision is Precision.UNKNOWN and self.is_written
        return self.rows > 0 or self.emptied or self.dropped or uncounted

    def by_action(self) -> dict[str, int]:
        counts = {"insert": self.inserted, "update": self.updated, "delete": self.deleted}
        return {action: rows for action, rows in counts.items() if rows}


class Loss:
    """Something that was there before the transaction, and that it destroyed."""

    def __init__(self, words: str, oid: int = 0, is_truncation: bool = False) -> None:
        self.words = words  # such as "drop table public.old"
        self.oid = oid  # of the table that it reshaped
        self.is_truncation = is_truncation
        self.swept: list[TableEffect] = []  # for a statement with no WHERE, the tables it changed
        # The rest is for data that DDL destroyed.
        self.subject = ""  # such as "the rows of public.old"
        self.table = ""
        self.column = 0  # its number, if the values of one column were lost
        # Each statement that took part, by its number in `catalog.Hints`, with a column or 0.
        self.events: list[tuple[int, int]] = []
        self.count = -1  # of rows, or of values that were not null, if it is known
        self.is_exact = False
        self.why_lost = ""  # to follow "because". Empty if there is a copy
        self.is_journaled = False  # the copy is in the journal, as deleted rows
        # In an estimate: where the text shows it, and whether the text can be wrong as a rule.
        self.statement: Statement | None = None
        self.is_doubtful = False


class Evidence:
    def __init__(self, tables: list[TableEffect], losses: list[Loss]) -> None:
        self.tables = tables  # in order of name
        self.losses = losses
        self.transaction_id = ""
        self.is_counted = True  # false if the server keeps no counts
        self.has_unknown_drop = False  # it dropped a relation that cannot be named
        self.large_objects: Loss | None = None  # if it overwrote or removed any
        self.wrote_requests = False  # into the ledger, by itself
        # Why the journal does not hold all that it did, to follow "because". Empty if it does.
        self.unrecorded = ""
        self.journal_rows = 0

    def rows(self) -> int:
        return sum([table.rows for table in self.tables])

    def changed(self) -> list[TableEffect]:
        """The tables whose rows a commit would leave different."""
        return [table for table in self.tables if table.changes_rows()]

    def has_foreign_table(self) -> bool:
        return any(table.is_foreign for table in self.tables)

    def note_unrecorded(self, reason: str) -> None:
        self.unrecorded = reason

    def tables_among(self, names: tuple[str, ...]) -> list[TableEffect]:
        """Those written that have one of these names, or descend from a table that has."""
        written = [table for table in self.tables if table.is_written]
        return [table for table in written if any(str(each) in names for each in table.family)]

    def written_among(self, names: tuple[str, ...]) -> list[str]:
        """A table counts when one of its partitions or children was written."""
        if self.has_unknown_drop:
            return list(names)
        written = {str(name) for table in self.tables if table.is_written for name in table.family}
        return [name for name in names if name in written]
