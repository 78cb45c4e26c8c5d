"""One walk over a statement's tree, which finds what it names, changes and calls at any depth."""

from functools import lru_cache
from typing import Any, Final

from pgguard.sql import settings
from pgguard.sql.conditions import is_constant
from pgguard.sql.facts import Name, SetConfig, Setting, Setval, Sweep
from pgguard.sql.functions import Effect, effect_of, is_builtin, is_namesake
from pgguard.sql.keys import KEY_SETTING, MISPLACED_KEY
from pgguard.sql.limits import MAX_DEPTH, too_deep
from pgguard.sql.parser import Node, relation_name, words
from pgguard.sql.sequences import SETVAL, setval_call

DML: Final = {
    "InsertStmt": "INSERT",
    "UpdateStmt": "UPDATE",
    "DeleteStmt": "DELETE",
    "MergeStmt": "MERGE",
}
# The arms of a UNION are queries with no wrapper.
_QUERIES: Final = frozenset(("SelectStmt", "larg", "rarg", *DML))
_LEAVES: Final = frozenset(("A_Const", "String", "ParamRef", "alias", "withClause"))
# Syntax since Postgres 16 or 17. To an older server each is a call of an ordinary function.
_NEW_SYNTAX: Final = {
    "JsonArrayAgg": "json_arrayagg",
    "JsonArrayConstructor": "json_array",
    "JsonScalarExpr": "json_scalar",
    "JsonSerializeExpr": "json_serialize",
    "MergeSupportFunc": "merge_action",
}
_FIXED_VALUES: Final = ("A_Const", "ParamRef", "SQLValueFunction", "SetToDefault")
_NAME: Final = lru_cache(maxsize=256)(Name)  # new SQL is mostly about the same tables
_DANGERS: Final = (Effect.LASTING, Effect.LOCKS, Effect.RUNS_SQL, Effect.READS_TABLES)
_WORSE_THAN_UNKNOWN: Final = (Effect.LASTING, Effect.RUNS_SQL, Effect.READS_TABLES)
_NOTABLE: Final = frozenset(
    (
        *_QUERIES,
        *_LEAVES,
        *_NEW_SYNTAX,
        "A_Expr",
        "A_Indirection",
        "ColumnRef",
        "FuncCall",
        "JsonFuncExpr",
        "LockingClause",
        "RangeFunction",
        "RangeVar",
        "VariableSetStmt",
        "funccall",
        "intoClause",
        "setstmt",
    )
)


class Scope:
    """The CTEs that a part of a query can see: the first `visible` of one WITH, and outer ones."""

    def __init__(self, order: dict[str, int], visible: int, outer: "Scope | None") -> None:
        self.order = order
        self.visible = visible
        self.outer = outer


def _is_cte(name: str, scope: Scope | None) -> bool:
    while scope is not None:
        if scope.order.get(name, scope.visible) < scope.visible:
            return True
        scope = scope.outer
    return False


def _in_text_order(found: dict[tuple[str, str], int]) -> tuple[Name, ...]:
    if not len(found):
        return ()
    order = sorted(found, key=found.__getitem__) if len(found) > 1 else list(found)
    return tuple([_NAME(schema, name) for schema, name in order])


def _note(found: dict[tuple[str, str], int], schema: str, name: str, node: Node) -> None:
    location: int = node.get("location", 0)
    key = (schema, name)
    if location < found.setdefault(key, location):
        found[key] = location


def _accumulates(update: Node) -> bool:
    for each in update.get("targetList", []):
        value: Node = each["ResTarget"]["val"]
        value = value["TypeCast"]["arg"] if "TypeCast" in value else value
        is_clock = "FuncCall" in value and "args" not in value["FuncCall"]
        is_excluded = "ColumnRef" in value and words(value["ColumnRef"]["fields"])[:1] == [
            "excluded"
        ]
        if not (is_clock or is_excluded or any(form in value for form in _FIXED_VALUES)):
            return True
    return False


class Contents:
    def __init__(self, statement: Node, version: int) -> None:
        self._version = version
        self._tables: dict[tuple[str, str], int] = {}
        self._targets: dict[tuple[str, str], int] = {}
        self._functions: dict[tuple[str, str], int] = {}
        self.namesakes: set[str] = set()
        self.fields: set[str] = set()
        self.changes: list[str] = []  # the verb of each INSERT, UPDATE, DELETE and MERGE
        self.creates_table = False  # SELECT INTO
        self.notable_calls = 0  # calls of anything but a harmless built-in
        self.may_write = False
        self.locks_rows = False
        self.sweeps: list[Sweep] = []
        self.assigns: tuple[str, ...] = ()  # by the latest UPDATE
        self.accumulates = False
        self.setvals: list[Setval] = []
        self.hides_sql = ""
        self.escapes_read_only = ""
        self.setting = Setting.NONE
        self.set_configs: list[SetConfig] = []
        self.assigns_setting = False  # holds SET name = value, where a bare word is a constant
        self.key_problem = ""
        self._pending: list[tuple[Node, Scope | None, int]] = [(statement, None, 0)]
        while self._pending:
            node, scope, depth = self._pending.pop()
            self._walk(node, scope, depth)

    def tables(self) -> tuple[Name, ...]:
        return _in_text_order(self._tables)

    def targets(self) -> tuple[Name, ...]:
        return _in_text_order(self._targets)

    def functions(self) -> tuple[Name, ...]:
        return _in_text_order(self._functions)

    def _walk(self, root: Node, scope: Scope | None, depth: int) -> None:
        """Visits all that shares one scope, a level at a time, so that depth needs no stack."""
        level: list[Node] = [root]
        while level:
            if depth > MAX_DEPTH:
                raise too_deep()
            depth += 1
            below: list[Node] = []
            for node in level:
                for field, value in node.items():
                    if isinstance(value, dict):
                        if field not in _NOTABLE or self._visit(field, value, scope, depth):
                            below.append(value)
                    elif isinstance(value, list):
                        below.extend(value)
                    elif field == "relname":
                        _note(self._tables, node.get("schemaname", ""), value, node)
            level = below

    def _visit(self, field: str, node: Node, scope: Scope | None, depth: int) -> bool:
        """Takes note of one node, and says whether the walk should go on into it."""
        if field in _LEAVES:
            return False
        if field == "ColumnRef":
            self._column(node)
            return False
        if field == "RangeVar":  # a DML target has no wrapper, and so is never taken for a CTE
            return "schemaname" in node or not _is_cte(node["relname"], scope)
        if field in _QUERIES:
            if field in DML:
                self._change(DML[field], node)
            if "withClause" in node:
                self._enter_with(node, scope, depth)
                return False
        elif field == "A_Expr":
            operator = node["name"]
            if len(operator) > 1 and words(operator)[-2] != "pg_catalog":
                self.notable_calls += 1
                self.may_write = True
        elif field in ("FuncCall", "funccall"):
            parts = words(node["funcname"])
            self._call(parts[-2] if len(parts) > 1 else "", parts[-1], node)
        elif field == "LockingClause":  # its OF list holds aliases
            self.locks_rows = True
            return False
        else:
            self._visit_rare(field, node)
        return True

    def _visit_rare(self, field: str, node: Node) -> None:
        if field == "A_Indirection":  # (x).f is another way to write f(x)
            for name in words(node["indirection"]):
                self._call("", name, node)
        elif field == "intoClause":
            self.creates_table = True
            self._target(node["rel"])
        elif field == "RangeFunction":
            call = node["functions"][0]["List"]["items"][0].get("FuncCall", {})
            if words(call.get("funcname", [])) == ["pg_catalog", "system_user"]:
                _note(self._tables, "", "system_user", call)  # a table before Postgres 16
        elif field in ("VariableSetStmt", "setstmt"):
            self.assigns_setting |= node["kind"] == "VAR_SET_VALUE"
            if field == "setstmt" and node.get("name", "").lower() == KEY_SETTING:
                self.key_problem = MISPLACED_KEY
        else:
            name = _NEW_SYNTAX.get(field) or node["op"].removesuffix("_OP").lower()
            _note(self._functions, "", name, node)

    def _enter_with(self, query: Node, outer: Scope | None, depth: int) -> None:
        clause = query["withClause"]
        ctes: list[Any] = [cte["CommonTableExpr"] for cte in clause["ctes"]]
        order: dict[str, int] = {}
        for index, cte in enumerate(ctes):
            order.setdefault(cte["ctename"], index)
        whole = Scope(order, len(ctes), outer)
        for index, cte in enumerate(ctes):
            scope = whole if clause.get("recursive") else Scope(order, index, outer)
            self._pending.append((cte, scope, depth + 3))
        self._pending.append((query, whole, depth))

    def _target(self, relation: Node) -> None:
        _note(self._targets, relation.get("schemaname", ""), relation["relname"], relation)

    def _change(self, verb: str, node: Node) -> None:
        self.changes.append(verb)
        self._target(node["relation"])
        if verb == "UPDATE":
            self.assigns = tuple([each["ResTarget"]["name"] for each in node["targetList"]])
        if verb != "DELETE" and not self.accumulates:
            self.accumulates = verb == "MERGE" or _accumulates(node.get("onConflictClause", node))
        if verb == "MERGE":
            actions = {when["MergeWhenClause"]["commandType"] for when in node["mergeWhenClauses"]}
            if "CMD_UPDATE" in actions or "CMD_DELETE" in actions:
                if is_constant(node["joinCondition"]):
                    self.sweeps.append(Sweep("change", relation_name(node["relation"]), ()))
        elif verb != "INSERT" and is_constant(node.get("whereClause")):
            columns = self.assigns if verb == "UPDATE" else ()
            self.sweeps.append(Sweep(verb.lower(), relation_name(node["relation"]), columns))
        if verb == "UPDATE" and node["relation"]["relname"] == "pg_settings":
            _note(self._functions, "pg_catalog", settings.SET_CONFIG, {})
            self.notable_calls += 1
            self.set_configs.append(settings.pg_settings_update(node))
            self.setting = Setting.LASTING

    def _column(self, node: Node) -> None:
        """x.f can call f(x) too. Nearly always it is a column, so only a known danger counts."""
        fields: list[Node] = node["fields"]
        if len(fields) > 1 and "String" in fields[-1]:
            name: str = fields[-1]["String"]["sval"]
            self.fields.add(name)
            if is_builtin(name) and effect_of("", name) in _DANGERS:
                self._call("", name, node)

    def _call(self, schema: str, name: str, node: Node) -> None:
        _note(self._functions, schema, name, node)
        effect = effect_of(schema, name)
        if not schema and self._is_namesake(name, node):
            self.namesakes.add(name)
            if effect not in _WORSE_THAN_UNKNOWN:
                effect = Effect.UNKNOWN
        if effect is Effect.HARMLESS:
            return
        self.notable_calls += 1
        if name == SETVAL:
            self.setvals.append(setval_call(node.get("args", [])))
        if effect is Effect.SETS:
            self._set_config(node.get("args", []))
        if effect is Effect.UNKNOWN or effect in _WORSE_THAN_UNKNOWN:
            self.may_write = True
        if effect in (Effect.RUNS_SQL, Effect.READS_TABLES):
            self.hides_sql = self.hides_sql or name
        if effect in (Effect.LASTING, Effect.LOCKS, Effect.RUNS_SQL):
            self.escapes_read_only = self.escapes_read_only or name

    def _is_namesake(self, name: str, call: Node) -> bool:
        if "funcname" not in call:  # x.f
            return is_namesake(name, 1, False, self._version)
        arguments: list[Node] = call.get("args", [])
        count = len(arguments) + (len(call["agg_order"]) if "agg_within_group" in call else 0)
        string = len(arguments) > 0 and "sval" in arguments[0].get("A_Const", {})
        return is_namesake(name, count, string, self._version)

    def _set_config(self, arguments: list[Node]) -> None:
        self.set_configs.append(settings.set_config_call(arguments))
        if settings.argument(arguments, 2) != "true":
            self.setting = Setting.LASTING
        elif self.setting is Setting.NONE:
            self.setting = Setting.LOCAL
