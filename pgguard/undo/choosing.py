"""Turns the patterns of `Options` into the tables and columns that pgguard.undo() is to leave."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Final

from pgguard.undo.model import Connection, Options, UndoError, Work

# Each table's name and those of its ancestors, its columns, and its triggers and rules.
TABLES: Final = """
    SELECT relation, array_agg(ancestor::regclass::text),
        ARRAY(
            SELECT attname::text FROM pg_attribute
            WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
        ),
        ARRAY(
            SELECT tgname::text FROM pg_trigger WHERE tgrelid = ANY (array_agg(ancestor))
            UNION SELECT rulename FROM pg_rewrite WHERE ev_class = ANY (array_agg(ancestor))
        )
    FROM unnest(%s::oid[]) AS relation, unnest(pgguard.undo_lineage(relation)) AS ancestor
    GROUP BY relation
"""


@dataclass(frozen=True)
class Held:
    work: Work
    tables: dict[str, dict[str, Any]]  # as pgguard.journal_hold() gives them


@dataclass(frozen=True)
class _Table:
    names: list[str]
    columns: list[str]
    triggers: list[str]


def relations(pending: list[Held]) -> list[int]:
    found = {layout["relation"] for held in pending for layout in held.tables.values()}
    return sorted(found - {None})


def choose(connection: Connection, pending: list[Held], options: Options) -> dict[str, Any]:
    """A pattern that matches nothing is an error: a misspelt one would undo what it should not."""
    today = {oid: _Table(*rest) for oid, *rest in connection.execute(TABLES, [relations(pending)])}
    kept: set[str] = set()
    chosen: set[str] = set()
    choices: dict[str, Any] = {}
    for held in pending:
        choice = choices[held.work.id] = {"keep": {}, "others": []}
        for recorded, layout in held.tables.items():
            table = today.get(layout["relation"], _Table([], [], []))
            names = [layout["name"], *table.names]
            patterns = _matching(options.tables, names)
            chosen |= patterns
            if options.tables and not patterns:
                choice["others"].append(recorded)
            key = [layout["now"][place - 1] for place in layout["key"]]
            for column in dict.fromkeys([*table.columns, *layout["columns"]]):
                if patterns := _matching(options.keep, [f"{name}.{column}" for name in names]):
                    if column in key:
                        problem = f"{column} is in the primary key of {layout['name']}"
                        raise UndoError("bad_keep", f"{problem}: it cannot be kept")
                    kept |= patterns
                    choice["keep"].setdefault(recorded, []).append(column)

    triggers = {name for table in today.values() for name in table.triggers}
    for kind, given, found, problem in [
        ("bad_keep", options.keep, kept, "no table of this work has a column {} to keep"),
        ("bad_table", options.tables, chosen, "this work changed no table {}"),
        ("bad_trigger", options.despite, triggers, "no table of this work has a trigger {}"),
    ]:
        if missing := [each for each in given if each not in found]:
            raise UndoError(kind, problem.format(missing[0]))
    return choices


def pattern_for(table: str, column: str) -> str:
    """What `keep` takes for just this column."""
    return re.sub(r"[*?[]", r"[\g<0>]", f"{table}.{column}".replace('"', ""))


def _matching(patterns: Sequence[str], names: list[str]) -> set[str]:
    return {
        pattern
        for pattern in patterns
        for name in names
        if fnmatchcase(f".{name}".replace('"', ""), f"*.{pattern}".replace('"', ""))
    }
