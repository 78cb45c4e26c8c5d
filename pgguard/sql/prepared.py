"""The facts that come only when a statement runs: what EXECUTE names, and what Bind gives."""

import re
from typing import Final

from pgguard.sql import settings
from pgguard.sql.copying import replace
from pgguard.sql.facts import Kind, Name, Naming, SetConfig, Setting, Statement
from pgguard.sql.functions import is_harmless
from pgguard.sql.keys import KEY_SETTING, MISPLACED_KEY, with_key

EXPLAIN: Final = "EXPLAIN"
EXPLAIN_ANALYZE: Final = "EXPLAIN ANALYZE"

UNKNOWN_PREPARED: Final = Statement(
    Kind.WRITE, "EXECUTE", "EXECUTE", hides_sql="EXECUTE of an unknown statement", restructures=True
)
SEVERAL_IN_PARSE: Final = Statement(
    Kind.WRITE,
    "PARSE",
    "several statements in one Parse",
    hides_sql="a prepared statement of several commands",
    restructures=True,
)
UNKNOWN_PORTAL: Final = Statement(Kind.READ, "FETCH", "FETCH", plain=True)
FUNCTION_CALL: Final = Statement(
    Kind.WRITE, "FUNCTION CALL", "FUNCTION CALL", hides_sql="a fast-path function call"
)

_QUERY_KINDS: Final = (Kind.READ, Kind.WRITE, Kind.DDL)
# What reads the same in every encoding, in both formats, and as any of the string types.
_PLAIN_NAME: Final = re.compile(rb"[\w$.]{1,63}")
_ASCII: Final = re.compile(rb"[ -~]*")
_PLAIN_VALUE: Final = re.compile(rb'[\w$.", -]{1,1000}')


def with_set_configs(statement: Statement, calls: list[SetConfig], bindable: bool) -> Statement:
    """The statement as these calls of set_config, which are all that it makes, leave it."""
    names = settings.set_by(calls)
    parameters = {call.name for call in calls if bindable and isinstance(call.name, int)}
    on_path = [call for call in calls if settings.may_set_search_path(call)]
    for call in on_path:
        if bindable and isinstance(call.name, str) and isinstance(call.value, int):
            parameters.add(call.value)
    escape = (
        "" if statement.escapes_read_only == settings.SET_CONFIG else statement.escapes_read_only
    )
    if not escape and any(settings.may_lift_read_only(call) for call in calls):
        escape = settings.SET_CONFIG
    judged = replace(
        statement,
        escapes_read_only=escape,
        changes_dialect=any(settings.is_dialect(name) for name in names),
        settings=tuple([name for name in names if name != KEY_SETTING]),
        search_paths=tuple([settings.search_path_set_by(call) for call in on_path]),
        set_to=tuple(calls),
        setting_parameters=tuple(sorted(parameters)),
        set_configs=tuple(calls) if parameters else (),
    )
    return with_key(judged, "", "", MISPLACED_KEY) if KEY_SETTING in names else judged


def with_bound_settings(statement: Statement, values: list[bytes | None]) -> Statement:
    """The statement judged on the names that a Bind gives to set_config.

    `values` may stop short. A name that is missing, or is not a plain word, stays unknown.
    """
    if not statement.setting_parameters:
        bound = [SetConfig(c.name, _bound(c.value, values, _ASCII)) for c in statement.set_to]
        return replace(statement, set_to=tuple(bound)) if bound else statement
    calls = [
        SetConfig(_bound(call.name, values, _PLAIN_NAME), _bound(call.value, values, _PLAIN_VALUE))
        for call in statement.set_configs
    ]
    return with_set_configs(statement, calls, False)


def before_binding(statement: Statement) -> Statement:
    """The statement without what only a Bind can tell, so that the rest can be judged."""
    harmless = with_bound_settings(statement, [b"a.b"] * max(statement.setting_parameters))
    return replace(harmless, search_paths=())


def _bound(
    operand: str | int | None, values: list[bytes | None], form: re.Pattern[bytes]
) -> str | None:
    if not isinstance(operand, int):
        return operand
    value = values[operand - 1] if 0 < operand <= len(values) else None
    return value.decode() if value is not None and form.fullmatch(value) else None


def only_planned(statement: Statement) -> Statement:
    """EXPLAIN without ANALYZE. The planner may call a function that claims not to be volatile."""
    harmless = not (statement.hides_sql or statement.namesakes) and all(
        is_harmless(each) for each in statement.functions
    )
    return Statement(
        Kind.READ,
        EXPLAIN,
        statement.redacted,
        plain=harmless,
        may_write=not harmless,
        hides_sql=statement.hides_sql,
        tables=statement.tables,
        functions=statement.functions,
        namesakes=statement.namesakes,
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
        settings=tuple(dict.fromkeys(outer.settings + inner.settings)),
        set_to=outer.set_to + inner.set_to,
        search_paths=outer.search_paths + inner.search_paths,
        # The inner statement's $1 is EXECUTE's argument, which no Bind tells.
        setting_parameters=(),
        set_configs=(),
        tables=_union(outer.tables, inner.tables),
        targets=_union(outer.targets, inner.targets),
        functions=_union(outer.functions, inner.functions),
        namesakes=outer.namesakes + inner.namesakes,
        fields=outer.fields + inner.fields,
        reason=outer.reason or inner.reason,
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
