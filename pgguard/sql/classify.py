"""From one statement's parse tree to its facts."""

import re
from typing import Final

from pgguard.sql.commands import describe_session, describe_transaction
from pgguard.sql.contents import DML, Contents
from pgguard.sql.copying import replace
from pgguard.sql.definitions import describe_definition
from pgguard.sql.destruction import may_truncate, recomputes, restructures
from pgguard.sql.facts import NEWEST_VERSION, Kind, Name, Naming, Setting, Statement, copy_of
from pgguard.sql.functions import is_harmless
from pgguard.sql.lexer import REDACTED_LENGTH
from pgguard.sql.parser import Node, is_on, options, qualified, relation_name, unwrap, words
from pgguard.sql.prepared import EXPLAIN, EXPLAIN_ANALYZE, only_planned, with_set_configs
from pgguard.sql.sequences import setvals_in
from pgguard.sql.statement_types import kind_and_command
from pgguard.sql.temporary import describe_temporary

_BLANK: Final = Statement(Kind.READ, "")
_ACCESS_SHARE: Final = 1
_CURSOR_OPT_HOLD: Final = 0x20
_BARE_SELECT: Final = frozenset(("targetList", "fromClause", "limitOption", "op"))
# Elsewhere, as in a function's body, $1 is not the Bind's first value.
_TAKE_PARAMETERS: Final = frozenset(("SelectStmt", "CallStmt", "DeclareCursorStmt", *DML))
_ONLY_DEFINE: Final = ("CreateFunctionStmt", "RuleStmt")
_SHOWN: Final = {f"pgguard.{name}": name for name in ("receipt", "history", "preview")}
_COMMITTING_WORD: Final = re.compile(r"\b(?:commit|rollback|call)\b")
_SETTING_VALUE: Final = re.compile(r"(\bSET\b.*?(?:=|\bTO\b)).*", re.IGNORECASE)


def classify(wrapped: Node, redacted: str, version: int = NEWEST_VERSION) -> Statement:
    node_type, node = unwrap(wrapped)
    if node_type == "ExplainStmt":
        return _describe_explain(classify(node["query"], redacted, version), node)
    if node_type == "PrepareStmt":
        return _describe_prepare(classify(node["query"], redacted, version), node)
    found = Contents(wrapped, version)
    if found.assigns_setting:
        redacted = _SETTING_VALUE.sub(r"\1 ?", redacted)[:REDACTED_LENGTH]
    statement = _from_contents(node_type, node, found, redacted)
    if found.set_configs:
        statement = with_set_configs(statement, found.set_configs, node_type in _TAKE_PARAMETERS)
    if statement.kind is Kind.DDL:
        temporary = describe_temporary(node_type, node, version, classify)
        statement = statement if temporary is None else replace(statement, temporary=temporary)
    if node_type == "SelectStmt" or node_type in DML:
        return statement
    if node_type == "TransactionStmt":
        return describe_transaction(statement, node)
    if statement.kind is Kind.SESSION:
        return describe_session(statement, node_type, node)
    if node_type == "CopyStmt":
        return _describe_copy(statement, node)
    if node_type == "CreateTableAsStmt" and "ExecuteStmt" in node["query"]:
        name = node["query"]["ExecuteStmt"]["name"]
        statement = replace(statement, naming=Naming.EXECUTE, name=name)
    return _describe_utility(statement, node_type, node)


def _from_contents(node_type: str, node: Node, found: Contents, redacted: str) -> Statement:
    kind, command = kind_and_command(node_type, node)
    if kind is Kind.READ and found.changes:
        kind = Kind.WRITE
        if node_type == "SelectStmt":  # a receipt should name the change, not the SELECT around it
            command = found.changes[0]
    if found.creates_table and kind in (Kind.READ, Kind.WRITE):
        kind, command = Kind.DDL, "SELECT INTO"
    tables = found.tables()
    only_calls = found.notable_calls == 1 and not tables
    made = copy_of(_BLANK)
    made.kind = kind
    made.command = command
    made.redacted = redacted
    made.plain = found.notable_calls == 0 and (kind is Kind.READ or kind is Kind.WRITE)
    # An EXECUTE may turn out to be a read, and its arguments are evaluated either way.
    made.may_write = found.may_write and (kind is Kind.READ or node_type == "ExecuteStmt")
    made.counts_rows = len(found.changes) == 1 and node_type in DML
    if made.counts_rows and node_type == "UpdateStmt":
        made.assigns = found.assigns
    made.accumulates = found.accumulates
    made.locks_rows = found.locks_rows
    made.missing_where = len(found.sweeps) > 0
    if made.missing_where and node_type not in _ONLY_DEFINE:
        made.sweeps = tuple(found.sweeps)
    if len(found.setvals) and (kind is Kind.READ or kind is Kind.WRITE):
        made.setvals = tuple(found.setvals)
    made.hides_sql = found.hides_sql
    made.escapes_read_only = found.escapes_read_only
    made.setting = found.setting
    made.tables = tables
    made.targets = found.targets()
    made.functions = found.functions()
    made.namesakes = _in_order(found.namesakes)
    made.fields = _in_order(found.fields)
    made.routine = _routine(node_type, node, found) if only_calls else None
    made.key_problem = found.key_problem
    return made


def _in_order(names: set[str]) -> tuple[str, ...]:
    return tuple(sorted(names)) if len(names) else ()


def _routine(node_type: str, node: Node, found: Contents) -> Name | None:
    """The routine of CALL f(), SELECT f() or SELECT ... FROM f()."""
    call = None
    if node_type == "CallStmt":
        call = node["funccall"]
    elif node_type == "SelectStmt" and _BARE_SELECT.issuperset(node):
        sources, columns = node.get("fromClause", []), node.get("targetList", [])
        if len(sources) == 1 and "RangeFunction" in sources[0]:
            call = sources[0]["RangeFunction"]["functions"][0]["List"]["items"][0].get("FuncCall")
        elif not sources and len(columns) == 1:
            value = columns[0]["ResTarget"]["val"]
            call = (value["TypeCast"]["arg"] if "TypeCast" in value else value).get("FuncCall")
    if call is None:
        return None
    routine = qualified(words(call["funcname"]))
    return None if is_harmless(routine) and routine.name not in found.namesakes else routine


def _describe_explain(inner: Statement, node: Node) -> Statement:
    if is_on(node.get("options", []), "analyze"):
        # READ ONLY does not stop a table that is created under EXPLAIN ANALYZE.
        escape = EXPLAIN_ANALYZE if inner.kind is Kind.DDL else inner.escapes_read_only
        return replace(
            inner,
            command=EXPLAIN_ANALYZE,
            counts_rows=False,
            holds_cursor=False,
            routine=None,
            escapes_read_only=escape,
        )
    if inner.naming is Naming.EXECUTE:  # whose arguments are evaluated all the same
        return replace(
            inner, kind=Kind.READ, command=EXPLAIN, may_write=not inner.plain, targets=()
        )
    return only_planned(inner)


def _describe_prepare(body: Statement, node: Node) -> Statement:
    return Statement(
        Kind.SESSION,
        "PREPARE",
        body.redacted,
        naming=Naming.PREPARE,
        name=node["name"],
        body=body,
        tables=body.tables,
        functions=body.functions,
        namesakes=body.namesakes,
        fields=body.fields,
    )


def _describe_copy(statement: Statement, node: Node) -> Statement:
    if "is_from" in node:
        statement = replace(
            statement,
            kind=Kind.WRITE,
            may_write=False,
            counts_rows=True,
            copies_in="filename" not in node,
            targets=(relation_name(node["relation"]),),
        )
    if "filename" not in node:
        chosen = node.get("options", [])
        is_framed = is_on(chosen, "header") or options(chosen).get("format") == "binary"
        return replace(statement, frames_rows=True) if is_framed else statement
    program = "is_program" in node
    return replace(
        statement,
        kind=Kind.ADMIN,
        plain=False,
        may_write=False,
        hides_sql="COPY PROGRAM" if program else statement.hides_sql,
        escapes_read_only="COPY PROGRAM" if program else "COPY with a server file",
    )


def _describe_utility(statement: Statement, node_type: str, node: Node) -> Statement:
    if node_type == "VariableShowStmt":
        return replace(statement, inert=True, shows=_SHOWN.get(node["name"].lower(), ""))
    if node_type == "ExecuteStmt":
        return replace(statement, naming=Naming.EXECUTE, name=node["name"])
    if node_type == "DeclareCursorStmt":
        holds = bool(node["options"] & _CURSOR_OPT_HOLD)
        return replace(statement, holds_cursor=holds, name=node["portalname"])
    if node_type == "FetchStmt":
        command = "MOVE" if "ismove" in node else "FETCH"
        return replace(statement, command=command, naming=Naming.FETCH, name=node["portalname"])
    if node_type == "LockStmt":
        escape = "LOCK TABLE" if node["mode"] > _ACCESS_SHARE else ""
        return replace(statement, plain=False, inert=True, escapes_read_only=escape)
    if node_type == "NotifyStmt":
        return replace(statement, plain=False, escapes_read_only="NOTIFY")
    if node_type in ("DoStmt", "CallStmt"):
        return replace(
            statement,
            plain=False,
            may_commit=True,
            likely_commits=node_type == "CallStmt"
            or _COMMITTING_WORD.search(options(node["args"]).get("as", "")) is not None,
            restructures=restructures(node_type, node),
            may_truncate=may_truncate(node_type, node),
            recomputes=recomputes(node_type, node),
            setvals=setvals_in(options(node.get("args", [])).get("as", "")),
            setting=Setting.LOCAL if statement.setting is Setting.NONE else statement.setting,
            hides_sql="DO" if node_type == "DoStmt" else statement.hides_sql,
        )
    return describe_definition(statement, node_type, node)
