"""What a name means at each place in a query, by Postgres's rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

from pgguard.sql.masking.relations import Relation
from pgguard.sql.masking.tables import Column, MaskedError, Style, Table

SYSTEM_COLUMNS: Final = ("tableoid", "ctid", "xmin", "xmax", "cmin", "cmax")
_SAME_EQUALITY: Final = {'"pg_catalog"."varchar"': '"pg_catalog"."text"'}


@dataclass(frozen=True)
class Hidden:
    """A value that holds a mask."""

    table: Table
    column: Column
    # Tokens of one family are equal just when their real values are. Empty for all else.
    family: str = ""

    @staticmethod
    def of(table: Table, column: Column) -> Hidden | None:
        if column.mask is None and not column.obstacle:
            return None
        is_token = column.mask is not None and column.mask.style is Style.TOKEN
        return Hidden(table, column, _SAME_EQUALITY.get(column.type, column.type) * is_token)

    def refuse(self, use: str, offset: int = -1) -> MaskedError:
        happened = f"The column {self.table}.{self.column.name} is masked, so it cannot be {use}."
        return MaskedError(self.column.obstacle or happened, self.table, offset)


@dataclass(frozen=True)
class Value:
    """A column of a FROM item, or of a query's result."""

    name: str
    hidden: Hidden | None = None
    sql: str = ""  # how its own query can name it; empty if it cannot
    # While it is still a table's own column.
    relation: Relation | None = None
    column: Column | None = None


# Stands for any number of columns that are not known, such as a function's. None is masked.
UNKNOWN: Final = Value("")


def first_hidden(values: Iterable[Value]) -> Hidden | None:
    return next((each.hidden for each in values if each.hidden), None)


def require_positions(values: list[Value]) -> None:
    """Before columns are taken by their positions."""
    if UNKNOWN in values and (hidden := first_hidden(values)):
        raise hidden.refuse("found by position beside the * of a function; name the columns")


@dataclass
class Item:
    """An entry of a FROM clause: a table, a subquery, a function or a join."""

    name: str
    values: list[Value]
    relation: Relation | None = None
    sides: list[Item] = field(default_factory=list)  # of a join that has no alias
    merges: bool = False  # it is a join with USING or NATURAL

    def named(self) -> Iterator[Item]:
        if self.name:
            yield self
        for side in self.sides:
            yield from side.named()

    def answers_to(self, qualifier: tuple[str, ...]) -> bool:
        if len(qualifier) == 1:
            return self.name == qualifier[0]
        table = self.relation.table if self.relation else None
        return table is not None and (table.schema, self.name) == qualifier[-2:]


@dataclass
class Scope:
    outer: Scope | None = None
    items: list[Item] = field(default_factory=list)
    ctes: dict[str, list[Value]] = field(default_factory=dict)

    def levels(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer

    def cte(self, name: str) -> list[Value] | None:
        return next((level.ctes[name] for level in self.levels() if name in level.ctes), None)

    def item(self, qualifier: tuple[str, ...]) -> Item | None:
        named = (each for level in self.levels() for item in level.items for each in item.named())
        return next((each for each in named if each.answers_to(qualifier)), None)

    def values(self) -> list[Value]:
        return [value for item in self.items for value in item.values]

    def reaches(self, relation: Relation) -> bool:
        """Whether its columns can be named from here."""
        item = self.item(relation.qualifier)
        return item is not None and item.relation is relation
