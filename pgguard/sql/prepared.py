"""The facts of statements that run something prepared earlier."""

from dataclasses import replace
from typing import Final

from pgguard.sql.facts import Kind, Name, Naming, Setting, Statement
from pgguard.sql.functions import is_harmless
from pgguard.sql.keys import with_key

EXPLAIN: Final = "EXPLAIN"
EXPLAIN_ANALYZE: Final = "EXPLAIN ANALYZE"

UNKNOWN_PREPARED: Final = Statement(
    Kind.WRITE, "EXECUTE", "EXECUTE", hides_sql="EXECUTE of an unknown statement"
)
UNKNOWN_PORTAL: Final = Statement(Kind.READ, "FETCH", "FETCH", plain=True)
FUNCTION_CALL: Final = Statement(
    Kind.WRITE, "FUNCTION CALL", "FUNCTION CALL", hides_sql="a fast-path function call"
)

_QUERY_KINDS: Final = (Kind.READ, Kind.WRITE, Kind.DDL)


def only_planned(statement: Statement) -> Statement:
    """EXPLAIN without ANALYZE. The planner may call a function that claims not to be volatile."""
    harmless = not statement.hides_sql and all(is_harmless(each) for each in statement.functions)
    return Statement(
        Kind.READ,
        EXPLAIN,
        statement.redacted,
        plain=harmless,
        may_write=not harmless,
        hides_sql=statement.hides_sql,
        tables=statement.tables,
        functions=statement.functions,
        fields=statement.fields,
    )


def resolve(outer: Statement, prepared: Statement | None) -> Statement:
    """What an EXECUTE or FETCH does, given what its name holds (None when that is not known)."""
    inner = _what_runs(outer, prepared)
    creates_table = outer.kind is Kind.DDL
    kind = Kind.DDL if creates_table else inner.kind
    # Only a bare EXECUTE is answered with the tag of what it runs.
    bare = outer.command == "EXECUTE"
    merged = replace(
        inner,
        kind=kind,
        command=inner.command if bare else outer.command,
        redacted=outer.redacted,
        plain=inner.plain and outer.plain,
        may_write=kind is Kind.READ and (inner.may_write or outer.may_write),
        inert=inner.inert and bare and not outer.functions,
        counts_rows=inner.counts_rows and bare,
        shows=inner.shows if bare else "",
        hides_sql=inner.hides_sql or outer.hides_sql,
        escapes_read_only=inner.escapes_read_only or outer.escapes_read_only,
        setting=inner.setting if outer.setting is Setting.NONE else _longer(outer, inner),
        changes_dialect=inner.changes_dialect or outer.changes_dialect,
        tables=_union(outer.tables, inner.tables),
        targets=_union(outer.targets, inner.targets),
        functions=_union(outer.functions, inner.functions),
        fields=outer.fields + inner.fields,
        routine=inner.routine if bare and outer.plain else None,
    )
    return with_key(merged, outer.key, outer.digest, outer.key_problem)


def _what_runs(outer: Statement, prepared: Statement | None) -> Statement:
    if prepared is None:
        prepared = UNKNOWN_PORTAL if outer.naming is Naming.FETCH else UNKNOWN_PREPARED
    elif prepared.naming is Naming.EXECUTE:
        prepared = UNKNOWN_PREPARED
    elif outer.command != "EXECUTE" and (
        prepared.kind not in _QUERY_KINDS or prepared.naming is not Naming.NONE
    ):
        # Under FETCH or EXPLAIN a prepared COMMIT does not commit, so it must not be taken for one.
        prepared = UNKNOWN_PREPARED
    return only_planned(prepared) if outer.command == EXPLAIN else prepared


def _longer(outer: Statement, inner: Statement) -> Setting:
    return Setting.LASTING if inner.setting is Setting.LASTING else outer.setting


def _union(first: tuple[Name, ...], second: tuple[Name, ...]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(first + second)) if first else second
