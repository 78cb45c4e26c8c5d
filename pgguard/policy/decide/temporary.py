"""temporary_objects: what a statement comes to, once the session's own objects are set aside."""

from typing import Final

from pgguard.sql.copying import replace
from pgguard.sql.facts import Kind, Name, Statement
from pgguard.sql.temporary import TEMPORARY_SCHEMA

# On a temporary relation, these leave nothing behind in any other schema.
_UPKEEP: Final = frozenset(
    (
        "ALTER TABLE",
        "ANALYZE",
        "CREATE INDEX",
        "DROP INDEX",
        "DROP SEQUENCE",
        "DROP TABLE",
        "DROP VIEW",
        "TRUNCATE",
    )
)


def is_temporary(name: Name) -> bool:
    return name.schema == TEMPORARY_SCHEMA


def as_judged(statement: Statement, temporary_names: frozenset[str]) -> Statement:
    """With pg_temp spelled out, and DDL on temporary objects as a write.

    Only what it changes is taken for one of `temporary_names`, since a guard can then ask the
    server whether that is still so.
    """
    temporary = statement.temporary
    if temporary is not None:
        is_read = statement.command.startswith("CREATE") and temporary.body is not None
        return replace(
            statement,
            kind=Kind.WRITE,
            tables=temporary.tables,
            targets=temporary.targets,
            hides_sql=""
            if is_read and statement.hides_sql == statement.command
            else statement.hides_sql,
        )
    if statement.standalone or not statement.targets:
        return statement
    own = {
        each: Name(TEMPORARY_SCHEMA, each.name)
        for each in statement.targets
        if not each.schema and each.name in temporary_names
    }
    if own:
        statement = replace(
            statement,
            tables=tuple([own.get(each, each) for each in statement.tables]),
            targets=tuple([own.get(each, each) for each in statement.targets]),
        )
    is_upkeep = statement.kind is Kind.DDL and statement.command in _UPKEEP
    if is_upkeep and all(is_temporary(each) for each in statement.tables):
        return replace(statement, kind=Kind.WRITE)
    return statement
