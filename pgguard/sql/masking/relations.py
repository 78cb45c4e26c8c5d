"""One use of a table in a statement, and the SQL that stands for its masked columns."""

from dataclasses import dataclass

from pgguard.sql.masking.tables import (
    FIND,
    LATEST,
    Column,
    MaskedError,
    Style,
    Table,
    literal,
    quote,
)
from pgguard.sql.masking.text import Part


@dataclass(eq=False)
class Relation:
    table: Table
    written: str  # its name as the statement gives it, as a constant for regclass
    qualifier: tuple[str, ...]  # what goes before a column's name
    names: dict[str, str]  # each column's name here, which an alias may change
    # Its rows are locked or written, so they can be newer than the statement's snapshot.
    is_locked: bool = False
    reads_latest: bool = False
    is_optional: bool = False  # on the nullable side of an outer join

    @property
    def prefix(self) -> str:
        return ".".join(map(quote, self.qualifier))

    def column(self, name: str) -> str:
        return f"{self.prefix}.{quote(self.names[name])}"

    def helper(self, name: str) -> str:
        return f"{quote(self.table.functions)}.{quote(name)}"

    def value(self, column: Column) -> str:
        """What the agent reads."""
        mask = column.mask
        if column.obstacle:
            raise MaskedError(column.obstacle, self.table)
        if mask is None:
            return self.column(column.name)
        if mask.style is Style.TOKEN:
            return f"CAST({self.call(column, self.reads_latest)} AS {column.type})"
        if mask.style is Style.NULL:
            return f"CAST(NULL AS {column.type})"
        exists = f"{self.call(column, self.reads_latest)} IS NOT NULL" if mask.function else None
        fixed = f"CAST({literal(mask.fixed)} AS {column.type})"
        return f"CASE WHEN {exists or self._exists()} THEN {fixed} END"

    def call(self, column: Column, latest: bool) -> str:
        assert column.mask is not None
        function = self.helper(column.mask.function + LATEST * latest)
        return f"{function}({self.written}, {self._key()})"

    def _key(self) -> str:
        return ", ".join(map(self.column, self.table.key))

    def _exists(self) -> str:
        if not self.is_optional:
            return "true"
        if self.table.kind == "v":
            raise MaskedError(
                f"The view {self.table} has masked columns, which an outer join cannot show.",
                self.table,
            )
        return (
            f"{self.column(self.table.key[0])} IS NOT NULL" if self.table.key else self._has_row()
        )

    def _has_row(self) -> str:
        return f"{self.prefix}.tableoid IS NOT NULL"

    def every_column(self) -> list[str]:
        """What `*` stands for. It fails to parse once the table has more or fewer columns."""
        columns = self.table.columns
        values = [self.value(each) for each in columns]
        first = next(index for index, each in enumerate(columns) if each.mask)
        row = f"CAST(ROW({', '.join(['NULL'] * len(columns))}) AS {self.table.sql})"
        values[first] = f"CASE WHEN false AND {row} IS NULL THEN NULL ELSE {values[first]} END"
        return [
            f"{value} AS {quote(self.names[each.name])}" if each.mask else value
            for value, each in zip(values, columns, strict=True)
        ]

    def whole_row(self) -> str:
        columns = self.table.columns
        if any(name != alias for name, alias in self.names.items()):
            raise MaskedError(
                f"A whole row of {self.table} cannot be masked under other column names.",
                self.table,
            )
        if all(each.mask is None or each.mask.fits for each in columns):
            row = f"CAST(ROW({', '.join(map(self.value, columns))}) AS {self.table.sql})"
        else:
            row = f"(SELECT pgguard_row FROM (SELECT {', '.join(self.every_column())}) pgguard_row)"
        return f"CASE WHEN {self._exists()} THEN {row} END"

    def search(self, column: Column, array: list[Part]) -> list[Part]:
        """True where the real value is in the array. Elsewhere it may be false for NULL."""
        assert column.mask is not None
        find = self.helper(column.mask.function + FIND)
        # Postgres tests a row again after waiting for its lock, and the value may have changed.
        same = f" AND {self.call(column, True)} = {self.call(column, False)}" * self.is_locked
        opening = f" (({self._key()}) IN (SELECT * FROM {find}({self.written}, "
        return [opening, *array, f")){same}) "]
